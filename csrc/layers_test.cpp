// Compares layers.cpp with plain loops, on random shapes and at each vector width. sanitize.sh builds it.
// Each tensor is an allocation of its exact size, so AddressSanitizer sees any access past an end.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "layers.h"

using namespace rondel::layers;

namespace {

using Floats = std::vector<float>;

std::mt19937 generator(0);

long between(long least, long most) { return least + generator() % (most - least + 1); }
long count(const Shape& shape) { return shape[0] * shape[1] * shape[2] * shape[3]; }

// Sums of small whole numbers are exact in any order.
Floats whole_numbers(long length) {
  Floats values(length);
  for (float& value : values) value = between(-3, 3);
  return values;
}

template <class T>
Address address(std::vector<T>& values, bool wanted = true) {
  return wanted ? reinterpret_cast<Address>(values.data()) : 0;
}

struct Layer {
  Shape in, out;
  Window window;
  int lanes;

  // Batches and channels reach past the lanes and the tiles, and leave every kind of remainder.
  Layer(int lanes, bool pooling) : lanes(lanes) {
    auto& [size, stride, padding] = window;
    in[0] = out[0] = between(1, 2 * lanes + 3);
    in[1] = between(1, 7);
    out[1] = pooling ? in[1] : between(1, 15);
    for (int axis : {0, 1}) {
      size[axis] = between(1, 4);
      stride[axis] = between(1, 3);
      padding[axis] = between(0, pooling ? size[axis] / 2 : 3);
      in[2 + axis] = between(std::max(1L, size[axis] - 2 * padding[axis]), 11);
      out[2 + axis] = (in[2 + axis] + 2 * padding[axis] - size[axis]) / stride[axis] + 1;
    }
  }

  // Calls visit(output pixel, input pixel, filter position) for each input pixel in each window of a plane.
  template <class Visit>
  void for_each_pair(Visit visit) const {
    const auto [size, stride, padding] = window;
    for (long pixel = 0; pixel < out[2] * out[3]; ++pixel)
      for (long tap = 0; tap < size[0] * size[1]; ++tap) {
        const long y = pixel / out[3] * stride[0] - padding[0] + tap / size[1];
        const long x = pixel % out[3] * stride[1] - padding[1] + tap % size[1];
        if (y >= 0 && y < in[2] && x >= 0 && x < in[3]) visit(pixel, y * in[3] + x, tap);
      }
  }

  void check(bool right, const char* what) const {
    if (right) return;
    std::fprintf(stderr, "wrong %s at %d lanes: input %ldx%ldx%ldx%ld, output %ldx%ldx%ld, filter %ldx%ld\n", what,
                 lanes, in[0], in[1], in[2], in[3], out[1], out[2], out[3], window[0][0], window[0][1]);
    std::exit(1);
  }
};

void test_convolution(const Layer& layer) {
  const Shape in = layer.in, out = layer.out;
  const long taps = layer.window[0][0] * layer.window[0][1], pixels = in[2] * in[3], outputs = out[2] * out[3];
  const long samples = in[0], in_channels = in[1], out_channels = out[1];
  const bool has_bias = between(0, 1), needs_dx = between(0, 3), needs_dw = between(0, 3);
  Floats x = whole_numbers(count(in)), w = whole_numbers(out_channels * in_channels * taps);
  Floats bias = whole_numbers(out_channels), dy = whole_numbers(count(out));

  Floats want_y(dy.size()), want_dx(x.size()), want_dw(w.size());
  for (long i = 0; has_bias && i < count(out); ++i) want_y[i] = bias[i / outputs % out_channels];
  layer.for_each_pair([&](long output, long pixel, long tap) {
    for (long sample = 0; sample < samples; ++sample)
      for (long to = 0; to < out_channels; ++to)
        for (long from = 0; from < in_channels; ++from) {
          const long i = (sample * in_channels + from) * pixels + pixel, k = (to * in_channels + from) * taps + tap;
          const long j = (sample * out_channels + to) * outputs + output;
          want_y[j] += x[i] * w[k];
          want_dx[i] += dy[j] * w[k];
          want_dw[k] += dy[j] * x[i];
        }
  });

  Floats y(dy.size(), NAN), dx(x.size(), NAN), dw(w.size(), NAN);
  convolve({address(x), address(w), address(bias, has_bias), address(y)}, in, out, layer.window, layer.lanes);
  convolve_backward({address(dy), address(x), address(w), address(dx, needs_dx), address(dw, needs_dw)}, in, out,
                    layer.window, layer.lanes);
  layer.check(y == want_y, "convolution");
  layer.check(!needs_dx || dx == want_dx, "input gradient");
  layer.check(!needs_dw || dw == want_dw, "weight gradient");
}

void test_pooling(const Layer& layer) {
  const long pixels = layer.in[2] * layer.in[3], outputs = layer.out[2] * layer.out[3];
  const float values[] = {0.f, -0.f, 1, 2, -INFINITY, -INFINITY, -INFINITY, NAN};
  Floats x(count(layer.in)), want(count(layer.out)), maxima(want.size(), 9);
  for (float& value : x) value = values[between(0, 7)];

  std::vector<int32_t> want_indices(want.size(), -1), indices = want_indices;
  layer.for_each_pair([&](long output, long pixel, long) {
    for (long plane = 0; plane < layer.in[0] * layer.in[1]; ++plane) {
      const float value = x[plane * pixels + pixel];
      const long at = plane * outputs + output;
      if (want_indices[at] < 0 || value > want[at] || std::isnan(value)) want[at] = value, want_indices[at] = pixel;
    }
  });

  pool({address(x), address(maxima), address(indices)}, layer.in, layer.out, layer.window, layer.lanes);
  layer.check(!std::memcmp(maxima.data(), want.data(), want.size() * sizeof(float)), "maxima");
  layer.check(indices == want_indices, "indices");
}

}  // namespace

int main() {
  for (int lanes : {4, 8, 16})  // a CPU that lacks a width runs the next narrower one
    for (int round = 0; round < 100; ++round) {
      test_convolution(Layer(lanes, false));
      test_pooling(Layer(lanes, true));
    }
}
