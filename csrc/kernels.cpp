#include "kernels.h"

#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))

namespace rondel {
namespace {

template <class To, class From>
INLINE To bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// A format says how an element is stored, and in which wider type it is accumulated.
template <class S, class W>
struct Plain {
  using Stored = S;
  using Wide = W;
  static INLINE W widen(S x) { return x; }
  static INLINE S narrow(W x) { return static_cast<S>(x); }
};

struct Bool : Plain<uint8_t, int64_t> {
  static INLINE uint8_t narrow(int64_t x) { return x != 0; }
};

struct BFloat16 : Plain<uint16_t, float> {
  static INLINE float widen(uint16_t x) { return bits<float>(uint32_t{x} << 16); }
  static INLINE uint16_t narrow(float x) {
    const uint32_t raw = bits<uint32_t>(x);
    return x != x ? 0x7fc0 : (raw + 0x7fff + (raw >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
};

// In integer steps that every compiler vectorises, and that do not depend on subnormal floats, which
// torch.set_flush_denormal turns off.
struct Float16 : Plain<uint16_t, float> {
  static constexpr uint32_t kRebias = (127 - 15) << 23, kInfinity = 0x7c00;
  static INLINE float widen(uint16_t stored) {
    const uint32_t x = stored, size = x & 0x7fff;
    const uint32_t normal = (size << 13) + (size >= kInfinity ? 2 * kRebias : kRebias);
    const uint32_t subnormal = bits<uint32_t>(static_cast<int32_t>(size) * 0x1p-24f);
    return bits<float>((x & 0x8000) << 16 | (size < 0x400 ? subnormal : normal));
  }
  static INLINE uint16_t narrow(float x) {
    const uint32_t raw = bits<uint32_t>(x), size = raw & 0x7fffffff;
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const uint32_t subnormal = bits<uint32_t>(bits<float>(size) + 0.5f) - bits<uint32_t>(0.5f);
    const uint32_t normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t finite = size < bits<uint32_t>(0x1p-14f) ? subnormal : normal < kInfinity ? normal : kInfinity;
    return (raw >> 16 & 0x8000) | (size > 0x7f800000 ? 0x7e00 : finite);
  }
};

// Integers are added and multiplied without a sign, so that overflow wraps as it does in torch.
template <class W>
using Wrapping = std::conditional_t<std::is_integral_v<W>, uint64_t, W>;

struct Sum {
  template <class W> static INLINE W of(W a, W b) { return Wrapping<W>(a) + Wrapping<W>(b); }
};
struct Product {
  template <class W> static INLINE W of(W a, W b) { return Wrapping<W>(a) * Wrapping<W>(b); }
};
struct Min {
  template <class W> static INLINE W of(W a, W b) { return (b < a) | (b != b) ? b : a; }
};
struct Max {
  template <class W> static INLINE W of(W a, W b) { return (b > a) | (b != b) ? b : a; }
};

// Integers are scaled in double and truncated toward zero.
template <class W>
INLINE W scaled(W x, double factor) {
  if constexpr (std::is_integral_v<W>) return factor == 1 ? x : static_cast<W>(x * factor);
  else return x * static_cast<W>(factor);
}

constexpr size_t kBlock = 64;  // elements whose partial results fit in registers

template <class Format, class Op>
INLINE void reduce_block(double before, double after, int64_t divisor, const char* const* sources, size_t ranks,
                         char* target, size_t at, size_t count) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  Wide total[kBlock];
  const Stored* source = reinterpret_cast<const Stored*>(sources[0]) + at;
  for (size_t i = 0; i < count; ++i) total[i] = scaled(Format::widen(source[i]), before);
  for (size_t r = 1; r < ranks; ++r) {
    source = reinterpret_cast<const Stored*>(sources[r]) + at;
    for (size_t i = 0; i < count; ++i) total[i] = Op::of(total[i], scaled(Format::widen(source[i]), before));
  }
  if (divisor != 1) {
    for (size_t i = 0; i < count; ++i) total[i] /= static_cast<Wide>(divisor);
  }
  Stored* out = reinterpret_cast<Stored*>(target) + at;
  for (size_t i = 0; i < count; ++i) out[i] = Format::narrow(scaled(total[i], after));
}

// One copy serves all vector widths: a loop of unknown length takes the compiler long to vectorise.
template <class Format, class Op, class... Arguments>
__attribute__((noinline)) void reduce_rest(Arguments... arguments) {
  reduce_block<Format, Op>(arguments...);
}

template <class Format, class Op>
INLINE void reduce(const Reduction& how, const char* const* sources, size_t ranks, char* target, size_t count) {
  const bool exact = std::is_integral_v<typename Format::Wide> && how.postscale == 1;
  const int64_t divisor = exact ? how.divisor : 1;
  const double before = how.prescale, after = exact ? 1 : how.postscale / how.divisor;
  size_t at = 0;
  for (; at + kBlock <= count; at += kBlock) {
    reduce_block<Format, Op>(before, after, divisor, sources, ranks, target, at, kBlock);
  }
  reduce_rest<Format, Op>(before, after, divisor, sources, ranks, target, at, count - at);
}

#define KERNEL(name, attributes)                                                                               \
  template <class Format, class Op>                                                                            \
  attributes void name(const Reduction& how, const char* const* sources, size_t ranks, char* target, size_t n) { \
    reduce<Format, Op>(how, sources, ranks, target, n);                                                        \
  }

KERNEL(portable, )
#if defined(__x86_64__)
KERNEL(avx2, __attribute__((target("avx2"))))
KERNEL(avx512, __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))))
#endif

template <class Format, class Op>
Kernel for_cpu([[maybe_unused]] std::string_view set) {
#if defined(__x86_64__)
  if (set == "avx512") return avx512<Format, Op>;
  if (set == "avx2") return avx2<Format, Op>;
#endif
  return portable<Format, Op>;
}

template <class Format>
void choose(Reduction& how, std::string_view op, std::string_view set) {
  how.item_bytes = sizeof(typename Format::Stored);
  if (op == "sum") how.kernel = for_cpu<Format, Sum>(set);
  else if (op == "min") how.kernel = for_cpu<Format, Min>(set);
  else if (op == "max") how.kernel = for_cpu<Format, Max>(set);
  else if (op == "product") how.kernel = for_cpu<Format, Product>(set);
  else throw std::invalid_argument("no kernel for the operation " + std::string(op));
}

}  // namespace

std::string_view instructions([[maybe_unused]] std::string_view widest) {
#if defined(__x86_64__)
  if (widest == "avx512" && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return "avx512";
  }
  if (widest != "portable" && __builtin_cpu_supports("avx2")) return "avx2";
#endif
  return "portable";
}

Reduction::Reduction(std::string_view dtype, std::string_view op, double prescale, double postscale,
                     int64_t divisor, std::string_view widest)
    : prescale(prescale), postscale(postscale), divisor(divisor) {
  const std::string_view set = instructions(widest);
  if (dtype == "float32") choose<Plain<float, float>>(*this, op, set);
  else if (dtype == "float64") choose<Plain<double, double>>(*this, op, set);
  else if (dtype == "float16") choose<Float16>(*this, op, set);
  else if (dtype == "bfloat16") choose<BFloat16>(*this, op, set);
  else if (dtype == "bool") choose<Bool>(*this, op, set);
  else if (dtype == "int8") choose<Plain<int8_t, int64_t>>(*this, op, set);
  else if (dtype == "int16") choose<Plain<int16_t, int64_t>>(*this, op, set);
  else if (dtype == "int32") choose<Plain<int32_t, int64_t>>(*this, op, set);
  else if (dtype == "int64") choose<Plain<int64_t, int64_t>>(*this, op, set);
  else if (dtype == "uint8") choose<Plain<uint8_t, int64_t>>(*this, op, set);
  else if (dtype == "uint16") choose<Plain<uint16_t, int64_t>>(*this, op, set);
  else if (dtype == "uint32") choose<Plain<uint32_t, int64_t>>(*this, op, set);
  else if (dtype == "uint64") choose<Plain<uint64_t, uint64_t>>(*this, op, set);
  else throw std::invalid_argument("no kernel for the type " + std::string(dtype));
}

uint64_t fingerprint(const char* data, size_t bytes, uint64_t seed) {
  // Sums of sums, as in Fletcher's checksum, in independent lanes.
  constexpr size_t kLanes = 8, kStride = kLanes * sizeof(uint64_t);
  uint64_t sums[kLanes] = {}, totals[kLanes] = {};
  const auto add = [&](const char* from) {
    for (size_t i = 0; i < kLanes; ++i) {
      uint64_t word;
      std::memcpy(&word, from + i * sizeof word, sizeof word);
      totals[i] += sums[i] += word ^ word >> 32;  // folded, or two flipped sign bits would cancel
    }
  };
  for (; bytes >= kStride; data += kStride, bytes -= kStride) add(data);
  char rest[kStride] = {};
  if (bytes) std::memcpy(rest, data, bytes);
  add(rest);
  for (size_t i = 0; i < kLanes; ++i) {
    for (const uint64_t word : {sums[i], totals[i]}) seed = (seed ^ seed >> 29 ^ word) * 0x9e3779b97f4a7c15;
  }
  return seed;
}

bool all_finite(const uint32_t* values, size_t count) {
  constexpr uint32_t kExponent = 0xFF << 23;
  uint32_t flaws = 0;  // no early exit, so that the loop is vectorised
  for (size_t i = 0; i < count; ++i) flaws |= (values[i] & kExponent) == kExponent;
  return !flaws;
}

}  // namespace rondel
