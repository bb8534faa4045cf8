// Packs float32 values without loss. Neighbouring gradients have similar exponents, and many are zero.
//
// A block of up to 128 values is its greatest exponent in one byte, a 4-bit code for each value, and then:
//   code 0 to 13   the exponent is that much below the greatest; 3 bytes hold the mantissa and the sign
//   code 14        +0.0; no bytes
//   code 15        any other value; 4 bytes
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace rondel::lossless {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
constexpr size_t kBlock = 128;
constexpr uint8_t kZero = 14, kWhole = 15;

// The room that both functions need for `count` packed values. Each value is moved as 4 bytes.
constexpr size_t capacity(size_t count) { return (count / kBlock + 1) * (1 + kBlock / 2 + 4 * kBlock); }

inline uint8_t width(uint8_t code) { return code < kZero ? 3 : code == kZero ? 0 : 4; }

// Returns the packed size.
inline size_t pack(const uint32_t* values, size_t count, uint8_t* packed) {
  uint8_t* out = packed;
  for (size_t at = 0; at < count; at += kBlock) {
    const size_t size = std::min(kBlock, count - at);
    uint32_t words[kBlock] = {};  // rotated, so that the exponent is the last byte
    uint8_t exponents[kBlock], codes[kBlock], widths[kBlock], top = 0;
    for (size_t i = 0; i < size; i++) words[i] = values[at + i] << 1 | values[at + i] >> 31;
    for (size_t i = 0; i < kBlock; i++) top = std::max(top, exponents[i] = words[i] >> 24);
    for (size_t i = 0; i < kBlock; i++) {
      const uint8_t below = top - exponents[i], code = below < kZero ? below : kWhole;
      widths[i] = width(codes[i] = words[i] ? code : kZero);
    }
    *out++ = top;
    for (size_t i = 0; i < kBlock / 2; i++) out[i] = codes[i] | codes[i + kBlock / 2] << 4;
    out += kBlock / 2;
    for (size_t i = 0; i < kBlock; out += widths[i++]) std::memcpy(out, words + i, 4);
  }
  return out - packed;
}

inline void unpack(const uint8_t* in, size_t count, uint32_t* values) {
  for (size_t at = 0; at < count; at += kBlock) {
    const uint8_t top = *in++;
    uint32_t words[kBlock];
    uint8_t codes[kBlock], widths[kBlock];
    for (size_t i = 0; i < kBlock / 2; i++) codes[i] = in[i] & 15, codes[i + kBlock / 2] = in[i] >> 4;
    in += kBlock / 2;
    for (size_t i = 0; i < kBlock; i++) widths[i] = width(codes[i]);
    for (size_t i = 0; i < kBlock; in += widths[i++]) std::memcpy(words + i, in, 4);
    for (size_t i = 0; i < kBlock; i++) {
      const uint32_t near = (words[i] & 0xffffff) | uint32_t(top - codes[i]) << 24;
      const uint32_t word = (codes[i] == kWhole ? words[i] : near) & -uint32_t(codes[i] != kZero);
      words[i] = word >> 1 | word << 31;
    }
    std::memcpy(values + at, words, 4 * std::min(kBlock, count - at));
  }
}

}  // namespace rondel::lossless
