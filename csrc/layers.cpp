// The kernels of layers.h, vectorised across the batch.
//
// oneDNN fills a vector with channels, which a narrow layer lacks. Here each lane takes a sample, or in pooling a
// plane. As many of those as there are lanes are transposed into a scratch buffer, the Sheet, with one vector for each
// of their values. The arithmetic is then that of one sample, and no size of image or filter leaves a lane idle.
#include "layers.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

// Inlined code is compiled for its caller's instruction set, which `dispatch` picks.
#define INLINE __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace rondel::layers {
namespace {

using Offsets = std::vector<long>;  // in a sheet, counted in vectors

float* floats(Address address) { return reinterpret_cast<float*>(address); }

Offsets grid(const std::array<long, 3>& counts, const std::array<long, 3>& steps, long start = 0) {
  Offsets all(counts[0] * counts[1] * counts[2]);
  long* next = all.data();
  for (long i = 0; i < counts[0]; ++i)
    for (long j = 0; j < counts[1]; ++j)
      for (long k = 0; k < counts[2]; ++k) *next++ = start + i * steps[0] + j * steps[1] + k * steps[2];
  return all;
}

// The offsets of a convolution's input or output in its sheet. An operand lies at a tap (a channel and a position in
// the filter) plus a spot (the corner of one output pixel's window). `values` places the tensor within the padding.
struct Side {
  long length;
  Offsets values, taps, spots;

  Side(const Shape& shape, const Pair& outputs, const Window& window) {
    const auto [size, stride, padding] = window;
    const long row = shape[3] + 2 * padding[1];
    const long plane = (shape[2] + 2 * padding[0]) * row | 1;  // odd, to spread channels over the cache's sets
    length = shape[1] * plane;
    values = grid({shape[1], shape[2], shape[3]}, {plane, row, 1}, padding[0] * row + padding[1]);
    taps = grid({shape[1], size[0], size[1]}, {plane, row, 1});
    spots = grid({1, outputs[0], outputs[1]}, {0, stride[0] * row, stride[1]});
  }

  explicit Side(const Shape& shape) : Side(shape, {shape[2], shape[3]}, {Pair{1, 1}, Pair{1, 1}, Pair{0, 0}}) {}
};

template <int kLanes>
struct Vectors {
  typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
};

template <int kLanes>
struct Kernels {
  using Floats = typename Vectors<kLanes>::Floats;
  using Ints = typename Vectors<kLanes>::Ints;

  // Starts as zeros.
  struct Sheet {
    struct alignas(4 * kLanes) Cell { float lanes[kLanes]; };
    std::vector<Cell> cells;
    INLINE explicit Sheet(long length) : cells(length) {}
    INLINE Floats* vectors() { return reinterpret_cast<Floats*>(cells.data()); }
  };

  // Interleaves the first or the second halves of two vectors.
  template <int kHalf, int... kLane>
  INLINE static void zip(Floats& to, const Floats& a, const Floats& b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
    to = __builtin_shufflevector(a, b, ((kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes)...);
#else
    to = __builtin_shuffle(a, b, Ints{((kHalf * kLanes + kLane) / 2 + kLane % 2 * kLanes)...});
#endif
  }

  INLINE static void transpose(Floats* block) {
    UNROLLED for (int round = 1; round < kLanes; round *= 2) {
      Floats next[kLanes];
      UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
        zip<0>(next[2 * i], block[i], block[i + kLanes / 2], std::make_integer_sequence<int, kLanes>());
        zip<1>(next[2 * i + 1], block[i], block[i + kLanes / 2], std::make_integer_sequence<int, kLanes>());
      }
      UNROLLED for (int i = 0; i < kLanes; ++i) block[i] = next[i];
    }
  }

  // Transposes rows `first`... of a tensor, each of `values.size()`, to or from a sheet. Spare lanes get zeros.
  template <bool kToSheet>
  INLINE static void copy(Sheet& sheet, const Offsets& values, Address tensor, long first, long rows) {
    const long count = values.size(), lanes = std::min<long>(kLanes, rows - first), *places = values.data();
    float* start = floats(tensor) + first * count;
    Floats* vectors = sheet.vectors();
    long done = 0;
    for (; lanes == kLanes && done + kLanes <= count; done += kLanes) {
      Floats block[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i)
        block[i] = kToSheet ? *reinterpret_cast<Floats*>(start + i * count + done) : vectors[places[done + i]];
      transpose(block);
      UNROLLED for (int i = 0; i < kLanes; ++i)
        *(kToSheet ? vectors + places[done + i] : reinterpret_cast<Floats*>(start + i * count + done)) = block[i];
    }
    for (; done < count; ++done) {
      if (kToSheet) vectors[places[done]] = Floats{};
      for (long i = 0; i < lanes; ++i) {
        float *cell = sheet.cells[places[done]].lanes + i, *value = start + i * count + done;
        std::memcpy(kToSheet ? cell : value, kToSheet ? value : cell, sizeof(float));
      }
    }
  }

  // Tiles a matrix with work.tile<rows, columns>(row, column). The largest tile's sums fill 3/4 of the registers.
  template <int kColumns = (kLanes == 16 ? 4 : 2), class Work>
  INLINE static void cover(const Work& work, long rows, long columns, long column = 0) {
    for (; column + kColumns <= columns; column += kColumns) {
      long row = 0;
      for (; row + 6 <= rows && rows - row != 8; row += 6) work.template tile<6, kColumns>(row, column);
      for (; row + 4 <= rows; row += 4) work.template tile<4, kColumns>(row, column);
      for (; row < rows; ++row) work.template tile<1, kColumns>(row, column);
    }
    if constexpr (kColumns > 1) cover<1>(work, rows, columns, column);
  }

  // At each spot, adds to the target's tap j the sum over k of the source's tap k times weights[j * down + k * across].
  struct Mix {
    const Side &source, &target;
    Floats *from, *to;
    const float* weights;
    long down, across;

    template <int kRows, int kColumns>
    INLINE void tile(long row, long column) const {
      Floats sums[kRows][kColumns] = {};
      const float* weight = weights + row * down;
      const long *spots = &source.spots[column], *places = &target.spots[column], *taps = &target.taps[row];
      for (long tap : source.taps) {
        UNROLLED for (int j = 0; j < kRows; ++j)
          UNROLLED for (int i = 0; i < kColumns; ++i) sums[j][i] += weight[j * down] * from[spots[i] + tap];
        weight += across;
      }
      Floats* const sheet = to;
      UNROLLED for (int j = 0; j < kRows; ++j)
        UNROLLED for (int i = 0; i < kColumns; ++i) sheet[taps[j] + places[i]] += sums[j][i];
    }
  };

  // Adds to totals[j][k] the product of the output's tap j and the input's tap k, summed over some spots.
  struct Correlate {
    const Side &input, &output;
    Floats *x, *y, *totals;
    long begin, end;

    template <int kRows, int kColumns>
    INLINE void tile(long row, long column) const {
      Floats sums[kRows][kColumns] = {};
      for (long spot = begin; spot < end; ++spot)
        UNROLLED for (int j = 0; j < kRows; ++j)
          UNROLLED for (int k = 0; k < kColumns; ++k)
            sums[j][k] += y[output.taps[row + j] + spot] * x[input.taps[column + k] + input.spots[spot]];
      const long width = input.taps.size();
      Floats* const corner = totals + row * width + column;
      UNROLLED for (int j = 0; j < kRows; ++j)
        UNROLLED for (int k = 0; k < kColumns; ++k) corner[j * width + k] += sums[j][k];
    }
  };

  INLINE static void convolve(const Tensors<4>& tensors, long samples, const Side& in, const Side& out) {
    const auto [input, weight, bias, output] = tensors;
    const long channels = out.taps.size(), spots = out.spots.size(), taps = in.taps.size();
    Sheet x(in.length), y(out.length);
    for (long first = 0; first < samples; first += kLanes) {
      copy<true>(x, in.values, input, first, samples);
      for (long channel = 0; channel < channels; ++channel) {
        const Floats start = Floats{} + (bias ? floats(bias)[channel] : 0.f);
        Floats* plane = y.vectors() + out.taps[channel];
        for (long spot = 0; spot < spots; ++spot) plane[spot] = start;
      }
      cover(Mix{in, out, x.vectors(), y.vectors(), floats(weight), taps, 1}, channels, spots);
      copy<false>(y, out.values, output, first, samples);
    }
  }

  INLINE static void convolve_backward(const Tensors<5>& tensors, long samples, const Side& in, const Side& out) {
    const auto [grad, input, weight, input_grad, weight_grad] = tensors;
    constexpr long kRun = 64;  // spots whose vectors stay in the cache from one tile to the next
    const long channels = out.taps.size(), spots = out.spots.size(), taps = in.taps.size();
    Sheet x(weight_grad ? in.length : 0), dx(input_grad ? in.length : 0), dy(out.length);
    Sheet totals(weight_grad ? channels * taps : 0);
    for (long first = 0; first < samples; first += kLanes) {
      copy<true>(dy, out.values, grad, first, samples);
      if (weight_grad) {
        copy<true>(x, in.values, input, first, samples);
        for (long spot = 0; spot < spots; spot += kRun) {
          const long end = std::min(spot + kRun, spots);
          cover(Correlate{in, out, x.vectors(), dy.vectors(), totals.vectors(), spot, end}, channels, taps);
        }
      }
      if (input_grad) {
        if (first) std::memset(dx.cells.data(), 0, in.length * sizeof(Floats));
        cover(Mix{out, in, dy.vectors(), dx.vectors(), floats(weight), 1, taps}, taps, spots);
        copy<false>(dx, in.values, input_grad, first, samples);
      }
    }
    float* next = floats(weight_grad);
    for (const auto& cell : totals.cells) {
      float sum = 0;
      for (float lane : cell.lanes) sum += lane;
      *next++ = sum;
    }
  }

  // As in torch, the first maximum wins, or else the last NaN.
  INLINE static void pool(const Tensors<3>& tensors, const Shape& in, const Shape& out, const Window& window) {
    const auto [input, output, indices] = tensors;
    const auto [size, stride, padding] = window;
    const Offsets pixels = grid({1, 1, in[2] * in[3]}, {0, 0, 1}), spots = grid({1, 1, out[2] * out[3]}, {0, 0, 1});
    Sheet x(pixels.size()), maxima(spots.size()), places(spots.size());
    for (long first = 0, planes = in[0] * in[1]; first < planes; first += kLanes) {
      copy<true>(x, pixels, input, first, planes);
      for (long row = 0, spot = 0; row < out[2]; ++row)
        for (long column = 0; column < out[3]; ++column, ++spot) {
          const long top = row * stride[0] - padding[0], bottom = std::min(top + size[0], in[2]);
          const long left = column * stride[1] - padding[1], right = std::min(left + size[1], in[3]);
          Floats best = Floats{} - std::numeric_limits<float>::infinity();
          Ints where = Ints{} + int32_t(std::max(top, 0L) * in[3] + std::max(left, 0L));
          for (long y = std::max(top, 0L); y < bottom; ++y)
            for (long i = y * in[3] + std::max(left, 0L); i < y * in[3] + right; ++i) {
              const Floats value = x.vectors()[i];
              const Ints here = Ints{} + int32_t(i);
              where = value > best ? here : where;
              best = value > best ? value : best;
              where = value != value ? here : where;
              best = value != value ? value : best;
            }
          maxima.vectors()[spot] = best;
          places.vectors()[spot] = Floats(where);
        }
      copy<false>(maxima, spots, output, first, planes);
      copy<false>(places, spots, indices, first, planes);
    }
  }
};

#if defined(__x86_64__)
template <class Work>
__attribute__((target("avx512f,fma"))) void on_avx512(const Work& work) { work(Kernels<16>()); }
template <class Work>
__attribute__((target("avx2,fma"))) void on_avx2(const Work& work) { work(Kernels<8>()); }
#endif

// Calls `work` with the widest kernels that this CPU has, of at most `lanes`.
template <bool kAvx512 = true, class Work>
void dispatch([[maybe_unused]] int lanes, const Work& work) {
#if defined(__x86_64__)
  if constexpr (kAvx512) {
    if (lanes >= 16 && __builtin_cpu_supports("avx512f")) return on_avx512(work);
  }
  if (lanes >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return on_avx2(work);
#endif
  work(Kernels<4>());
}

}  // namespace

void convolve(Tensors<4> tensors, Shape before, Shape after, Window window, int lanes) {
  const Side in(before, {after[2], after[3]}, window), out(after);
  dispatch(lanes, [&](auto kernels) INLINE { kernels.convolve(tensors, before[0], in, out); });
}

void convolve_backward(Tensors<5> tensors, Shape before, Shape after, Window window, int lanes) {
  const Side in(before, {after[2], after[3]}, window), out(after);
  dispatch(lanes, [&](auto kernels) INLINE { kernels.convolve_backward(tensors, before[0], in, out); });
}

void pool(Tensors<3> tensors, Shape before, Shape after, Window window, int lanes) {
  // GCC compares inlined vectors of 16 lanes one lane at a time.
  dispatch</*kAvx512=*/false>(lanes, [&](auto kernels) INLINE { kernels.pool(tensors, before, after, window); });
}

}  // namespace rondel::layers
