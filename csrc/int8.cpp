#include "int8.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))

namespace rondel::int8 {
namespace {

constexpr int32_t kInfinityBits = 0x7f800000;
// No product is subnormal then, so torch.set_flush_denormal on one rank cannot set it apart.
constexpr float kLeastScale = 0x1p-100f;
constexpr float kRounder = 0x1.8p23f;  // floats this large are whole, so adding it rounds to nearest even

INLINE void encode_block(float* __restrict values, Block* __restrict block) {
  // Magnitudes are in the order of their bits, NaN last. A maximum of floats would not be vectorised.
  int32_t largest = 0;
  for (size_t i = 0; i < kBlock; ++i) {
    int32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    largest = std::max(largest, bits & 0x7fffffff);
  }
  if (largest >= kInfinityBits) {
    *block = {std::numeric_limits<float>::quiet_NaN(), {}};
    std::fill_n(values, kBlock, 0.f);
    return;
  }
  float scale;
  std::memcpy(&scale, &largest, sizeof scale);
  block->scale = scale = std::max(scale * (1.f / 127), kLeastScale);
  const float inverse = 1 / scale;
  for (size_t i = 0; i < kBlock; ++i) {
    const float code = (values[i] * inverse + kRounder) - kRounder;
    block->codes[i] = static_cast<int8_t>(static_cast<int32_t>(code));
    values[i] -= code * scale;
  }
}

INLINE void decode_block(const Block* block, size_t rows, size_t stride, float factor, float* __restrict target) {
  float total[kBlock];
  for (size_t i = 0; i < kBlock; ++i) total[i] = block->codes[i] * block->scale;
  for (size_t row = 1; row < rows; ++row) {
    block += stride;
    for (size_t i = 0; i < kBlock; ++i) total[i] += block->codes[i] * block->scale;
  }
  for (size_t i = 0; i < kBlock; ++i) target[i] = total[i] * factor;
}

struct Kernels {
  void (*encode)(float*, Block*);
  void (*decode)(const Block*, size_t, size_t, float, float*);
};

#define KERNELS(name, attributes)                                                                             \
  attributes void encode_##name(float* values, Block* block) { encode_block(values, block); }                 \
  attributes void decode_##name(const Block* block, size_t rows, size_t stride, float factor, float* target) { \
    decode_block(block, rows, stride, factor, target);                                                        \
  }                                                                                                           \
  constexpr Kernels name{encode_##name, decode_##name};

KERNELS(portable, )
#if defined(__x86_64__)
KERNELS(avx2, __attribute__((target("avx2"))))
KERNELS(avx512, __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))))
#endif

Kernels for_cpu([[maybe_unused]] std::string_view widest) {
#if defined(__x86_64__)
  if (instructions(widest) == "avx512") return avx512;
  if (instructions(widest) == "avx2") return avx2;
#endif
  return portable;
}

}  // namespace

void encode(float* values, Block* blocks, size_t count, std::string_view widest) {
  const auto kernel = for_cpu(widest).encode;
  for (size_t at = 0; at < count; ++at) kernel(values + at * kBlock, blocks + at);
}

void decode(const Block* blocks, size_t rows, size_t stride, float factor, float* target, size_t count,
            std::string_view widest) {
  const auto kernel = for_cpu(widest).decode;
  for (; count >= kBlock; count -= kBlock, target += kBlock) kernel(blocks++, rows, stride, factor, target);
  if (!count) return;
  float last[kBlock];
  kernel(blocks, rows, stride, factor, last);
  std::copy_n(last, count, target);
}

}  // namespace rondel::int8
