// One ordered list of entries, which every rank of the host appends to and reads in full.
//
// It is a ring of slots. A writer claims slots by advancing Header::tail, fills them, and then stamps the
// first with a release store. Each reader advances its own RankState::cursor. When the ring is full, `append`
// wakes the readers that lag and returns false: the caller may be one of them.
//
// Within a rank, one thread at a time may call append, read and agree; any thread may call the rest.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "segment.h"

namespace rondel {

struct Entry {
  int rank;
  std::string text;
};

class Log {
 public:
  static constexpr size_t kMaxEntry = 1 << 20;
  enum Agreement { kNotAppended, kAppended, kAgreed };

  explicit Log(Segment& segment) : segment_(segment) {}

  bool append(std::string_view text);
  // Skips the calls that other ranks have completed among themselves with `agree`.
  std::optional<Entry> read();
  uint64_t position() const { return segment_.state(segment_.rank).cursor.load(std::memory_order_relaxed); }
  // Waits until there is an entry at `position`.
  bool wait(uint64_t position, Seconds limit, bool spin) const;

  // Appends `text`. If the next `members` entries come from different ranks and start with the same `head`
  // bytes, reads them, and leaves what follows those bytes in `notes`; without `notes`, nothing may follow.
  // Otherwise it reads nothing. It wakes sleepers only once the call is complete or cannot be agreed on:
  // a wake-up for each entry would cost time in the square of the members.
  Agreement agree(std::string_view text, size_t head, size_t members, Seconds limit, std::vector<Entry>* notes);

  void wake(int rank) const;
  bool await_wakeup(Seconds limit) const;
  // Stops reading for good, so that writers no longer wait for this rank.
  void leave();

 private:
  bool write(std::string_view text);
  bool is_written(uint64_t position) const;
  uint64_t skip_others(uint64_t position) const;
  uint64_t copy(uint64_t position, std::string& text) const;
  bool has_room(uint64_t end);

  Segment& segment_;
  uint64_t room_ = kLogSlots;  // slots before this one are known to be free
  std::string scratch_;
  std::vector<int> seen_;
};

}  // namespace rondel
