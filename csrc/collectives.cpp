#include "collectives.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace rondel {
namespace {

// Up to here, every rank reducing everything beats slicing the work, which takes one more round.
constexpr size_t kWholeBytes = 16 << 10;
constexpr size_t kPieceBytes = 32 << 10;

// How much of `bytes` lies in [at, at + most).
size_t within(size_t bytes, size_t at, size_t most) { return at < bytes ? std::min(most, bytes - at) : 0; }

void copy(char* target, const char* source, size_t bytes) {
  if (bytes && target != source) std::memcpy(target, source, bytes);
}

}  // namespace

class Communicator::Stream {
 public:
  Stream(const Operand* operands, size_t count) : operands_(operands) {
    for (size_t i = 0; i < count; ++i) bytes += operands[i].bytes;
  }

  // Calls visit(part, offset) for each piece of [at, at + length), with the piece's offset from `at`.
  template <class Visit>
  void each(size_t at, size_t length, Visit visit) const {
    length = within(bytes, at, length);
    for (size_t done = 0; done < length;) {
      while (start_ > at + done) start_ -= operands_[--index_].bytes;
      while (start_ + operands_[index_].bytes <= at + done) start_ += operands_[index_++].bytes;
      const Operand& operand = operands_[index_];
      const size_t skip = at + done - start_, take = std::min(operand.bytes - skip, length - done);
      visit(Operand{operand.source + skip, operand.target + skip, take}, done);
      done += take;
    }
  }

  size_t bytes = 0;

 private:
  const Operand* operands_;
  mutable size_t index_ = 0, start_ = 0;  // the operand last visited, and where it starts
};

Communicator::Communicator(Stage& stage, std::vector<int> members)
    : stage_(stage),
      segment_(stage.segment),
      members_(std::move(members)),
      me_(std::find(members_.begin(), members_.end(), segment_.rank) - members_.begin()),
      lane_bytes_(kHalfBytes / std::max<size_t>(1, size()) / 64 * 64),
      sources_(size()) {
  if (me_ == size()) throw std::invalid_argument("this rank is not a member of the group");
}

void Communicator::announce(uint32_t times) {
  std::atomic<uint32_t>* mine = segment_.arrivals(segment_.rank);
  for (const int r : members_) {
    mine[r].store(mine[r].load(std::memory_order_relaxed) + times, std::memory_order_release);
  }
  segment_.state(segment_.rank).arrival.notify();
}

void Communicator::await_arrival(int rank, uint32_t lag) {
  const uint32_t due = segment_.arrivals(segment_.rank)[rank].load(std::memory_order_relaxed) - lag;
  const std::atomic<uint32_t>& count = segment_.arrivals(rank)[segment_.rank];
  const auto arrived = [&] { return static_cast<int32_t>(count.load(std::memory_order_acquire) - due) >= 0; };
  while (!await(segment_.state(rank).arrival, segment_.spin, Seconds(0.1), arrived)) stage_.tick(rank);
}

void Communicator::await_arrivals(const std::vector<int>& ranks) {
  for (const int rank : ranks) await_arrival(rank, 0);
}

void Communicator::put(size_t offset, const Stream& stream, size_t at, size_t length) {
  stream.each(at, length, [&](Operand part, size_t done) { put(offset + done, part.source, part.bytes); });
}

void Communicator::begin() {
  if (stage_.readers == members_) return;
  await_arrivals(stage_.readers);
  stage_.readers = members_;
}

void Communicator::arrive() {
  ++round_;
  announce();
}

void Communicator::next_round() {
  arrive();
  await_arrivals(members_);
}

void Communicator::reduce(const Reduction& how, size_t offset, const char* own, char* target, size_t bytes) {
  for (size_t i = 0; i < size(); ++i) sources_[i] = i == me_ ? own : inbox(i) + offset;
  how.kernel(how, sources_.data(), size(), target, bytes / how.item_bytes);
}

bool Communicator::is_whole(size_t bytes) const { return size() <= 2 || bytes * size() <= 2 * kWholeBytes; }

void Communicator::stage(const Operand& operand) {
  if (size() == 1) return;
  begin();
  put(0, operand.source, operand.bytes);
  staged_round_ = round_ + 1;
}

void Communicator::allreduce_staged(const Operand& operand, const Reduction& how) {
  ++round_;
  reduce(how, 0, operand.source, operand.target, operand.bytes);
  announce(2);  // as `allreduce` would have, for a member that ran out of patience and does wait
}

void Communicator::allreduce(const Operand* operands, size_t count, const Reduction& how) {
  const Stream stream(operands, count);
  begin();
  if (is_whole(stream.bytes)) allreduce_whole(stream, how);
  else allreduce_sliced(stream, how);
  announce();
}

void Communicator::allreduce_whole(const Stream& stream, const Reduction& how) {
  for (size_t at = 0; at < stream.bytes; at += kHalfBytes) {
    // What this rank has staged, the others may be reading already.
    bool there = staged_round_ == round_ + 1;
    if (there) {
      stream.each(at, kHalfBytes, [&](Operand part, size_t offset) {
        there = there && std::memcmp(outbox() + offset, part.source, part.bytes) == 0;
      });
    }
    if (size() > 1 && !there) put(0, stream, at, kHalfBytes);
    next_round();
    stream.each(at, kHalfBytes,
                [&](Operand part, size_t offset) { reduce(how, offset, part.source, part.target, part.bytes); });
  }
}

// Each member reduces one slice of every chunk, so its work does not grow with the group. A round carries
// the slices of one chunk to their owners, and in each owner's own lane its result for the chunk before.
void Communicator::allreduce_sliced(const Stream& stream, const Reduction& how) {
  const size_t lane = std::min(lane_bytes_, (stream.bytes / size() + 64) / 64 * 64), chunk = lane * size();
  for (size_t at = 0; at < stream.bytes + chunk; at += chunk) {
    for (size_t i = 0; i < size(); ++i) {
      if (i != me_) put(i * lane, stream, at + i * lane, lane);
    }
    next_round();
    for (size_t i = 0; at > 0 && i < size(); ++i) {
      if (i == me_) continue;
      stream.each(at - chunk + i * lane, lane,
                  [&](Operand part, size_t offset) { copy(part.target, inbox(i) + i * lane + offset, part.bytes); });
    }
    stream.each(at + me_ * lane, lane, [&](Operand part, size_t offset) {
      reduce(how, me_ * lane + offset, part.source, part.target, part.bytes);
      put(me_ * lane + offset, part.target, part.bytes);
    });
  }
}

void Communicator::reducescatter(const std::vector<Span>& sources, Span target, const Reduction& how) {
  if (sources.size() != size() || sources[me_].bytes != target.bytes) throw std::invalid_argument("wrong parts");
  size_t longest = 0;
  for (const Span& source : sources) longest = std::max(longest, source.bytes);
  begin();
  for (size_t at = 0; at < longest; at += lane_bytes_) {
    for (size_t i = 0; i < size(); ++i) {
      if (i != me_) put(i * lane_bytes_, sources[i].data + at, within(sources[i].bytes, at, lane_bytes_));
    }
    next_round();
    reduce(how, me_ * lane_bytes_, sources[me_].data + at, target.data + at, within(target.bytes, at, lane_bytes_));
  }
  announce();
}

// The root announces each piece of a round, so that the others read right behind it. They announce all at once.
void Communicator::broadcast(Span span, size_t root) {
  if (root >= size()) throw std::invalid_argument("the root is not a member of the group");
  begin();
  const size_t piece = segment_.spin.count() > 0 ? kPieceBytes : kHalfBytes;  // a sleeper is costly to wake
  for (size_t at = 0; at < span.bytes && size() > 1; at += kHalfBytes, ++round_) {
    const size_t bytes = within(span.bytes, at, kHalfBytes);
    uint32_t pieces = (bytes + piece - 1) / piece;
    if (me_ != root) announce(pieces);
    for (size_t done = 0; pieces-- > 0; done += piece) {
      if (me_ == root) {
        put(done, span.data + at + done, within(bytes, done, piece));
        announce();
      } else {
        await_arrival(members_[root], pieces);
        copy(span.data + at + done, half(root, round_ + 1) + done, within(bytes, done, piece));
      }
    }
    await_arrivals(members_);
  }
  announce();
}

void Communicator::exchange(const std::vector<Span>& sources, const std::vector<Span>& targets, size_t longest) {
  const bool shared = sources.size() == 1;
  if (targets.size() != size() || (!shared && sources.size() != size())) throw std::invalid_argument("wrong parts");
  const Span own = sources[shared ? 0 : me_];
  if (targets[me_].bytes > own.bytes) throw std::invalid_argument("wrong parts");
  // Nobody needs a lane for itself.
  const size_t step = shared ? kHalfBytes : kHalfBytes / (size() - 1) / 64 * 64;
  const auto lane = [&](size_t from, size_t to) { return shared ? 0 : (to - (to > from)) * step; };
  begin();
  for (size_t at = 0; at < longest; at += step) {
    for (size_t i = 0; i < sources.size(); ++i) {
      if (shared ? size() > 1 : i != me_) put(lane(me_, i), sources[i].data + at, within(sources[i].bytes, at, step));
    }
    arrive();
    copy(targets[me_].data + at, own.data + at, within(targets[me_].bytes, at, step));  // while the others come
    await_arrivals(members_);
    for (size_t i = 0; i < size(); ++i) {
      if (i != me_) copy(targets[i].data + at, inbox(i) + lane(i, me_), within(targets[i].bytes, at, step));
    }
  }
  announce();
}

}  // namespace rondel
