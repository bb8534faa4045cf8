// Moves and reduces data among some or all ranks of a host, through their staging halves.
//
// A collective is a series of rounds. In each, a rank writes its own half, announces its arrival, waits
// for the other members, and reads their halves. Rounds alternate between the two halves: whoever has
// arrived for round t + 1 has finished reading round t, so round t + 2 may overwrite it.
//
// On a host of two ranks, the halves change hands: in round t + 2 a rank writes the half that it read in round t.
// Those lines are in its own cache, and need not be fetched from the other core. A group of one writes no half.
//
// Arrivals are counted for each pair of ranks, so groups may overlap. A rank announces once more when it
// has finished a collective; before its halves serve another group, it waits for the last group to do so.
// All ranks must run their collectives in one common order, one at a time.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"
#include "segment.h"
#include "stager.h"

namespace rondel {

struct Span {
  char* data;
  size_t bytes;
};

struct Operand {
  const char* source;
  char* target;  // may be the source
  size_t bytes;
};

// What the groups of one rank have in common.
struct Stage {
  // `tick` is called ten times a second during a wait, with the awaited rank. It throws to end the wait.
  Stage(Segment& segment, std::function<void(int)> tick) : segment(segment), tick(std::move(tick)) {}

  Segment& segment;
  std::function<void(int)> tick;
  std::vector<int> readers;  // the last group to use the halves
  uint64_t pair_round = 0;   // on a host of two ranks, groups that list them in either order count together
  Stager stager;
};

class Communicator {
 public:
  // A rank must keep one Communicator for each list of members.
  Communicator(Stage& stage, std::vector<int> members);
  Communicator(const Communicator&) = delete;
  size_t size() const { return members_.size(); }
  size_t index() const { return me_; }

  // The operands count as one array, so many small tensors cost no more than one large one.
  void allreduce(const Operand* operands, size_t count, const Reduction& how);
  // Saves a small allreduce its wait. A rank stages its operand before it agrees on the call, and says so in
  // the log. If all have said so, each may finish with `allreduce_staged` in place of `allreduce`.
  bool can_stage(size_t bytes) const { return bytes <= kHalfBytes && is_whole(bytes); }
  void stage(const Operand& operand);
  void allreduce_staged(const Operand& operand, const Reduction& how);
  // Member i gets the reduction of everybody's sources[i].
  void reducescatter(const std::vector<Span>& sources, Span target, const Reduction& how);
  // From the member with index `root` to all others.
  void broadcast(Span span, size_t root);
  // Member i gets sources[i], or the only source; targets[i] receives from member i. An empty target takes
  // nothing. `longest` is the size of the largest source on any member.
  void exchange(const std::vector<Span>& sources, const std::vector<Span>& targets, size_t longest);

 private:
  class Stream;
  bool is_whole(size_t bytes) const;
  void allreduce_whole(const Stream& stream, const Reduction& how);
  void allreduce_sliced(const Stream& stream, const Reduction& how);
  void reduce(const Reduction& how, size_t offset, const char* own, char* target, size_t bytes);

  char* half(size_t member, uint64_t round) const {
    return segment_.half(segment_.ranks == 2 ? (members_[member] + round / 2) % 2 : members_[member], round);
  }
  char* outbox() const { return half(me_, round_ + 1); }
  const char* inbox(size_t member) const { return half(member, round_); }
  void put(size_t offset, const char* source, size_t bytes) { stage_.stager.copy(outbox() + offset, source, bytes); }
  void put(size_t offset, const Stream& stream, size_t at, size_t length);
  void begin();
  void arrive();
  void next_round();
  void announce(uint32_t times = 1);
  // Until that rank has announced itself as often as this one has, less `lag`.
  void await_arrival(int rank, uint32_t lag);
  void await_arrivals(const std::vector<int>& ranks);

  Stage& stage_;
  Segment& segment_;
  const std::vector<int> members_;
  const size_t me_, lane_bytes_;  // a half has a lane for each member
  uint64_t own_round_ = 0, staged_round_ = 0;
  uint64_t& round_ = segment_.ranks == 2 && size() == 2 ? stage_.pair_round : own_round_;
  std::vector<const char*> sources_;
};

}  // namespace rondel
