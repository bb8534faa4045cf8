// Element-wise reductions, compiled for several vector widths that all give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace rondel {

struct Reduction;
// target[i] = postscale / divisor * op over r of (prescale * sources[r][i]), in the order of `sources`.
// The target may be one of the sources.
using Kernel = void (*)(const Reduction&, const char* const* sources, size_t ranks, char* target, size_t count);

struct Reduction {
  // `dtype` as torch names it; `op` is sum, min, max or product; `widest` is avx512, avx2 or portable.
  Reduction(std::string_view dtype, std::string_view op, double prescale, double postscale, int64_t divisor,
            std::string_view widest);

  double prescale, postscale;
  int64_t divisor;
  size_t item_bytes;
  Kernel kernel;
};

// The instruction set that reductions use on this CPU, given the widest one allowed.
std::string_view instructions(std::string_view widest);

// A quick, position-dependent checksum, to tell whether ranks hold the same bytes.
uint64_t fingerprint(const char* data, size_t bytes, uint64_t seed);

// Whether none of the float32 values, given as bits, is a NaN or an infinity.
bool all_finite(const uint32_t* values, size_t count);

}  // namespace rondel
