#include "log.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace rondel {
namespace {

constexpr size_t kText = sizeof(Slot::text);
constexpr uint64_t kGone = UINT64_MAX / 2;

uint64_t slots_for(size_t length) { return std::max<size_t>(1, (length + kText - 1) / kText); }

}  // namespace

bool Log::has_room(uint64_t end) {
  if (end <= room_) return true;
  room_ = kGone;
  for (int r = 0; r < segment_.ranks; ++r) {
    const uint64_t room = segment_.state(r).cursor.load(std::memory_order_acquire) + kLogSlots;
    if (room < end) wake(r);
    room_ = std::min(room_, room);
  }
  return end <= room_;
}

bool Log::append(std::string_view text) {
  if (!write(text)) return false;
  segment_.header().appended.notify();
  return true;
}

bool Log::write(std::string_view text) {
  if (text.size() > kMaxEntry) throw std::length_error("a log entry is over 1 MiB");
  Header& header = segment_.header();
  const uint64_t slots = slots_for(text.size());
  uint64_t position = this->position();  // right, if nothing is unread: saves fetching the line twice
  do {
    if (!has_room(position + slots)) return false;
  } while (!header.tail.compare_exchange_weak(position, position + slots, std::memory_order_relaxed));
  for (size_t done = 0; done < text.size(); done += kText) {
    std::memcpy(segment_.slot(position + done / kText).text, &text[done], std::min(kText, text.size() - done));
  }
  Slot& first = segment_.slot(position);
  first.rank = segment_.rank;
  first.length = text.size();
  first.agreed.store(0, std::memory_order_relaxed);
  first.stamp.store(position + 1, std::memory_order_release);
  return true;
}

bool Log::is_written(uint64_t position) const {
  // A later stamp means that another thread of this rank has read on.
  return segment_.slot(position).stamp.load(std::memory_order_acquire) > position;
}

bool Log::wait(uint64_t position, Seconds limit, bool spin) const {
  const auto written = [&] { return is_written(position); };
  return await(segment_.header().appended, spin ? segment_.spin : Seconds(0), limit, written);
}

uint64_t Log::copy(uint64_t position, std::string& text) const {
  text.resize(segment_.slot(position).length);
  for (size_t done = 0; done < text.size(); done += kText) {
    std::memcpy(&text[done], segment_.slot(position + done / kText).text, std::min(kText, text.size() - done));
  }
  return position + slots_for(text.size());
}

uint64_t Log::skip_others(uint64_t position) const {
  while (is_written(position)) {
    uint64_t end = position;
    for (int left = segment_.slot(position).agreed.load(std::memory_order_acquire); left > 0; --left) {
      if (segment_.slot(end).rank == segment_.rank) return position;
      end += slots_for(segment_.slot(end).length);
    }
    if (end == position) break;
    position = end;
  }
  return position;
}

std::optional<Entry> Log::read() {
  const uint64_t at = skip_others(position());
  segment_.state(segment_.rank).cursor.store(at, std::memory_order_release);
  if (!is_written(at)) return std::nullopt;
  Entry entry{segment_.slot(at).rank, {}};
  segment_.state(segment_.rank).cursor.store(copy(at, entry.text), std::memory_order_release);
  return entry;
}

Log::Agreement Log::agree(std::string_view text, size_t head, size_t members, Seconds limit,
                          std::vector<Entry>* notes) {
  if (!write(text)) return kNotAppended;
  // Of two ranks that write at once, at least one sees the other's entry. So the last never waits, and notifies.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const uint64_t start = skip_others(position());
  uint64_t at = start;
  bool alike = true, waited = false;
  for (seen_.clear(); alike && seen_.size() < members;) {
    if (!is_written(at)) {
      waited = true;
      if (!(alike = wait(at, limit, true))) break;
    }
    const int rank = segment_.slot(at).rank;
    at = copy(at, scratch_);
    alike = !scratch_.compare(0, head, text, 0, head) && !std::count(seen_.begin(), seen_.end(), rank) &&
            (notes || scratch_.size() == head);
    seen_.push_back(rank);
    if (alike && notes) notes->push_back({rank, scratch_.substr(head)});
  }
  if (alike && members < static_cast<size_t>(segment_.ranks)) {
    segment_.slot(start).agreed.store(members, std::memory_order_release);
  }
  if (!alike || !waited) segment_.header().appended.notify();
  if (alike) segment_.state(segment_.rank).cursor.store(at, std::memory_order_release);
  return alike ? kAgreed : kAppended;
}

void Log::wake(int rank) const {
  RankState& state = segment_.state(rank);
  state.woken.store(1, std::memory_order_release);
  state.wakeup.notify();
}

bool Log::await_wakeup(Seconds limit) const {
  RankState& state = segment_.state(segment_.rank);
  return await(state.wakeup, Seconds(0), limit, [&] { return state.woken.exchange(0) != 0; });
}

void Log::leave() { segment_.state(segment_.rank).cursor.store(kGone, std::memory_order_release); }

}  // namespace rondel
