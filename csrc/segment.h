// The memory that the ranks of one host share, and how they wait on it.
//
//   Header | RankState x ranks | arrival counters, a row per rank | log slots | two staging halves per rank
//
// All of it starts as zeros. A rank writes only its own counters; collectives.h says who writes a half. Data is
// published by a release store and read after an acquire load. A Condition adds sleeping: the waiter announces
// itself before its last look, the publisher looks for sleepers after its store, and both do so with sequential
// consistency, so one of them sees the other.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace rondel {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr size_t kLine = 128;  // two x86 cache lines, which are fetched as a pair
constexpr size_t kLogSlots = 16384;
constexpr size_t kHalfBytes = 256 << 10;  // with the tensor's own chunk, stays inside a core's L2 cache
constexpr int kMaxRanks = kHalfBytes / 64;

struct alignas(kLine) Condition {
  std::atomic<uint32_t> generation, sleepers;
  void notify();
  void sleep(uint32_t generation_seen, Seconds limit);
};

struct Header {
  alignas(kLine) std::atomic<uint64_t> tail;  // log slots handed out
  Condition appended;
};

struct RankState {
  alignas(kLine) std::atomic<uint64_t> cursor;  // log slots this rank has read
  std::atomic<uint32_t> woken;                  // its background thread has work
  Condition wakeup, arrival;
};

struct alignas(kLine) Slot {
  std::atomic<uint64_t> stamp;  // position + 1, once an entry that starts here is whole
  uint32_t length;
  uint16_t rank;
  std::atomic<uint16_t> agreed;  // how many entries from here on are one call that a member has agreed on
  char text[kLine - 16];
};

class Segment {
 public:
  static size_t bytes(int ranks);
  // `spin` is how long to busy-wait before sleeping: zero, on all ranks, when they outnumber the cores.
  Segment(int fd, int rank, int ranks, double spin);
  ~Segment();
  Segment(const Segment&) = delete;

  const int rank, ranks;
  const Seconds spin;

  Header& header() const { return *reinterpret_cast<Header*>(base_); }
  RankState& state(int r) const { return states_[r]; }
  std::atomic<uint32_t>* arrivals(int r) const;
  Slot& slot(uint64_t position) const { return slots_[position % kLogSlots]; }
  char* half(int r, uint64_t round) const { return staging_ + (2 * r + round % 2) * kHalfBytes; }

 private:
  char *base_, *counters_, *staging_;
  RankState* states_;
  Slot* slots_;
};

void relax();
void yield();

// Waits until `ready()`, or returns false after `limit`.
template <class Ready>
bool await(Condition& condition, Seconds spin, Seconds limit, Ready ready) {
  for (int i = spin.count() > 0 ? 256 : 1; i > 0; --i) {
    if (ready()) return true;
    relax();
  }
  const auto start = Clock::now();
  for (int turn = 0;; ++turn) {
    if (ready()) return true;
    const Seconds waited = Clock::now() - start;
    if (waited >= limit) return false;
    // A yield can cost a whole time slice if another process wants the core, so short waits do without.
    if (waited < spin / 16) {
      relax();
      continue;
    }
    if (waited < spin || turn < 4) {
      yield();
      continue;
    }
    const uint32_t generation = condition.generation.load();
    condition.sleepers.fetch_add(1);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!ready()) condition.sleep(generation, limit - waited);
    condition.sleepers.fetch_sub(1);
  }
}

}  // namespace rondel
