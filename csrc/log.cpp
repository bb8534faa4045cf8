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
  first.stamp.store(position + 1, std::memory_order_release);
  header.appended.notify();
  return true;
}

bool Log::wait(uint64_t position, Seconds limit, bool spin) const {
  // A later stamp means that another thread of this rank has read on.
  return await(segment_.header().appended, spin ? segment_.spin : Seconds(0), limit,
               [&] { return segment_.slot(position).stamp.load(std::memory_order_acquire) > position; });
}

uint64_t Log::copy(uint64_t position, std::string& text) const {
  text.resize(segment_.slot(position).length);
  for (size_t done = 0; done < text.size(); done += kText) {
    std::memcpy(&text[done], segment_.slot(position + done / kText).text, std::min(kText, text.size() - done));
  }
  return position + slots_for(text.size());
}

std::optional<Entry> Log::read() {
  const uint64_t at = position();
  if (segment_.slot(at).stamp.load(std::memory_order_acquire) != at + 1) return std::nullopt;
  Entry entry{static_cast<int>(segment_.slot(at).rank), {}};
  segment_.state(segment_.rank).cursor.store(copy(at, entry.text), std::memory_order_release);
  return entry;
}

Log::Agreement Log::agree(std::string_view text, size_t head, size_t members, Seconds limit, std::vector<Entry>* notes) {
  if (!append(text)) return kNotAppended;
  uint64_t at = position();
  seen_.clear();
  while (seen_.size() < members) {
    if (!wait(at, limit, true)) return kAppended;
    const uint32_t rank = segment_.slot(at).rank;
    at = copy(at, scratch_);
    if (scratch_.compare(0, head, text, 0, head) || std::count(seen_.begin(), seen_.end(), rank)) return kAppended;
    if (!notes && scratch_.size() > head) return kAppended;
    seen_.push_back(rank);
    if (notes) notes->push_back({static_cast<int>(rank), scratch_.substr(head)});
  }
  segment_.state(segment_.rank).cursor.store(at, std::memory_order_release);
  return kAgreed;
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
