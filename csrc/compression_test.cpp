// Takes random values through int8.cpp, at each vector width, and through lossless.h, and back. sanitize.sh builds it.
// Each array is an allocation of its exact size, so AddressSanitizer sees any access past an end.
#include <cmath>
#include <cstdio>
#include <limits>
#include <random>
#include <vector>

#include "int8.h"
#include "lossless.h"

using namespace rondel::int8;

namespace {

using Limits = std::numeric_limits<float>;

std::mt19937 generator(0);

// Whether the decoded sum and the rounding errors add up to the true sum, or are NaN where a block is not finite.
bool round_trip(const char* widest) {
  const size_t rows = 1 + generator() % 4, count = 1 + generator() % (4 * kBlock);
  const size_t stride = (count + kBlock - 1) / kBlock, row_length = stride * kBlock;
  const float size = std::ldexp(1.f, static_cast<int>(generator() % 260) - 140);
  std::vector<float> given(rows * row_length), sums(count);
  for (float& value : given) value = std::uniform_real_distribution<float>(-1, 1)(generator) * size;
  const size_t spoilt = generator() % (2 * given.size());
  if (spoilt < given.size()) given[spoilt] = spoilt % 2 ? -Limits::infinity() : Limits::quiet_NaN();

  std::vector<float> errors = given;
  std::vector<Block> blocks(rows * stride);
  encode(errors.data(), blocks.data(), blocks.size(), widest);
  decode(blocks.data(), rows, stride, 0.5f, sums.data(), count, widest);
  for (size_t i = 0; i < count; ++i) {
    double missing = -2.0 * sums[i];
    for (size_t at = i; at < given.size(); at += row_length) {
      if (!(std::abs(errors[at]) <= std::fmax(size / 253, 0x1p-100))) return false;
      missing += static_cast<double>(given[at]) - errors[at];
    }
    const bool lost = spoilt < given.size() && spoilt % row_length / kBlock == i / kBlock;
    if (!(lost ? std::isnan(sums[i]) : std::abs(missing) <= size * 1e-5)) return false;
  }
  return true;
}

// Whether packing keeps every bit, of words that range from all zero to all unlike.
bool lossless_round_trip() {
  namespace lossless = rondel::lossless;
  const size_t count = 1 + generator() % (4 * lossless::kBlock), zeros = generator() % 5;
  const uint32_t varying = generator() % 2 ? ~0u : 0x87ffffff;
  std::vector<uint32_t> given(count), got(count);
  for (uint32_t& word : given) word = generator() % 4 < zeros ? 0 : generator() & varying;
  std::vector<uint8_t> packed(lossless::capacity(count));
  packed.resize(lossless::pack(given.data(), count, packed.data()));
  packed.resize(lossless::capacity(count), 0xff);  // only the packed bytes travel
  lossless::unpack(packed.data(), count, got.data());
  return got == given;
}

}  // namespace

int main() {
  for (int trial = 0; trial < 2000; ++trial) {
    if (lossless_round_trip()) continue;
    std::fprintf(stderr, "packing lost a bit in trial %d\n", trial);
    return 1;
  }
  for (const char* widest : {"avx512", "avx2", "portable"}) {
    for (int trial = 0; trial < 500; ++trial) {
      if (round_trip(widest)) continue;
      std::fprintf(stderr, "int8 gave a wrong result in trial %d at %s\n", trial, widest);
      return 1;
    }
  }
}
