// Copies data into a staging half, in the way that suits where its readers run.
//
// An ordinary store must first take its cache line from the core that read it last. That is quick if the two
// share a cache, and four times slower between chiplets, which do not. A streaming store goes to
// memory, and costs the same anywhere: a third more than the quick case. A virtual machine hides its layout
// and moves its cores, so now and then a copy begins with a timed slice of each kind.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "segment.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace rondel {

#if defined(__x86_64__)

class Stager {
 public:
  void copy(char* target, const char* source, size_t bytes) {
    if (bytes >= kLeastBytes && (untimed_ += std::max(bytes, kPeriodBytes / 16)) >= kPeriodBytes) {
      const size_t slice = std::min(kSliceBytes, bytes / 2);
      time(target, source, slice);
      target += 2 * slice, source += 2 * slice, bytes -= 2 * slice;
    }
    if (bytes >= kLeastBytes && votes_ >= 2) stream(target, source, bytes);
    else if (bytes) std::memcpy(target, source, bytes);
  }

  // Ends with a fence, since a release store does not order streaming ones.
  static void stream(char* target, const char* source, size_t bytes) {
    size_t at = std::min<size_t>(bytes, -reinterpret_cast<uintptr_t>(target) % 64);
    std::memcpy(target, source, at);
    for (const size_t end = at + (bytes - at) / 64 * 64; at < end; at += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + at)));
    }
    std::memcpy(target + at, source + at, bytes - at);
    _mm_sfence();
  }

 private:
  static constexpr size_t kLeastBytes = 4 << 10, kSliceBytes = 8 << 10, kPeriodBytes = 1 << 20;
  static constexpr double kFar = 2.5;  // on Zen 4, 9 in 10 ratios are under 2.4 with a shared cache, over 3.5 without

  void time(char* target, const char* source, size_t slice) {
    const auto start = Clock::now();
    std::memcpy(target, source, slice);
    _mm_mfence();
    const auto middle = Clock::now();
    stream(target + slice, source + slice, slice);
    _mm_mfence();
    votes_ = std::clamp(votes_ + (middle - start > kFar * (Clock::now() - middle) ? 1 : -1), 0, 3);
    untimed_ = 0;
  }

  size_t untimed_ = 0;
  int votes_ = 0;  // for streaming; one odd timing changes nothing
};

#else

struct Stager {
  static void copy(char* target, const char* source, size_t bytes) {
    if (bytes) std::memcpy(target, source, bytes);
  }
};

#endif

}  // namespace rondel
