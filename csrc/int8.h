// Floats as 8-bit integers, for their trip between hosts. Every vector width gives the same bits, and so do
// the torch operations in src/rondel/transport/int8.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace rondel::int8 {

constexpr size_t kBlock = 256;

// Value i is codes[i] * scale. A block that had an infinity or a NaN has NaN for its scale.
struct Block {
  float scale;
  int8_t codes[kBlock];
};

// Rounds `count` * kBlock values into `blocks`, and replaces each with its rounding error, or with 0 where the
// block is not finite. `widest` is avx512, avx2 or portable.
void encode(float* values, Block* blocks, size_t count, std::string_view widest);

// target[i] = factor * (sum of value i of `rows` arrays of blocks, in their order), for `count` values.
// The arrays begin `stride` blocks apart.
void decode(const Block* blocks, size_t rows, size_t stride, float factor, float* target, size_t count,
            std::string_view widest);

}  // namespace rondel::int8
