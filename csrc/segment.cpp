#include "segment.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <stdexcept>
#include <system_error>

namespace rondel {
namespace {

size_t row_bytes(int ranks) { return (ranks * sizeof(uint32_t) + kLine - 1) / kLine * kLine; }

}  // namespace

size_t Segment::bytes(int ranks) {
  if (ranks < 1 || ranks > kMaxRanks) throw std::invalid_argument("a host can have 1 to 4096 ranks");
  return sizeof(Header) + kLogSlots * sizeof(Slot) + ranks * (sizeof(RankState) + row_bytes(ranks) + 2 * kHalfBytes);
}

Segment::Segment(int fd, int rank, int ranks, double spin) : rank(rank), ranks(ranks), spin(spin) {
  void* base = mmap(nullptr, bytes(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (base == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  base_ = static_cast<char*>(base);
  states_ = reinterpret_cast<RankState*>(base_ + sizeof(Header));
  counters_ = reinterpret_cast<char*>(states_ + ranks);
  slots_ = reinterpret_cast<Slot*>(counters_ + ranks * row_bytes(ranks));
  staging_ = reinterpret_cast<char*>(slots_ + kLogSlots);
  // Touch the log now, or each of its pages would fault in the middle of a call.
  for (size_t i = 0; i < kLogSlots; i += 4096 / sizeof(Slot)) slots_[i].stamp.fetch_add(0);
}

Segment::~Segment() { munmap(base_, bytes(ranks)); }

std::atomic<uint32_t>* Segment::arrivals(int r) const {
  return reinterpret_cast<std::atomic<uint32_t>*>(counters_ + r * row_bytes(ranks));
}

void Condition::notify() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (sleepers.load() == 0) return;
  generation.fetch_add(1);
  syscall(SYS_futex, &generation, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Condition::sleep(uint32_t generation_seen, Seconds limit) {
  const auto nanoseconds = std::chrono::duration_cast<std::chrono::nanoseconds>(limit).count();
  const timespec timeout{nanoseconds / 1000000000, nanoseconds % 1000000000};
  syscall(SYS_futex, &generation, FUTEX_WAIT, generation_seen, &timeout, nullptr, 0);
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void yield() { sched_yield(); }

}  // namespace rondel
