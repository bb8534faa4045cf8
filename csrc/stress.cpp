// Runs the core with threads as ranks, and checks every result. sanitize.sh builds it.
//
// ThreadSanitizer knows memory by its address, so it would see no race between two mappings of a segment.
// The linker therefore redirects mmap, and all ranks get one block, whose ends AddressSanitizer guards.
#include <sys/types.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <thread>

#include "collectives.h"
#include "log.h"

using namespace rondel;

namespace {

constexpr int kRanks = 4;
constexpr Seconds kLimit(60);
using Groups = std::vector<std::vector<int>>;  // the first has all ranks
const Groups kGroups = {{0, 1, 2, 3}, {0, 1, 2}, {1, 2, 3}, {0, 3}, {1, 2}, {2}};
const Groups kGroupsOfTwo = {{0, 1}, {1, 0}, {0}, {1}};
const char* const kWidths[] = {"avx512", "avx2", "portable"};

void* block;

#define CHECK(condition)                                                       \
  if (!(condition)) {                                                          \
    std::fprintf(stderr, "stress.cpp:%d: wrong: %s\n", __LINE__, #condition); \
    std::_Exit(1);                                                             \
  }

using Numbers = std::vector<int32_t>;

// Small enough for every sum to be exact, and different for each step, sender, receiver and place.
Numbers numbers(int step, int from, int to, size_t count) {
  Numbers result(count);
  for (size_t i = 0; i < count; ++i) result[i] = (step * 7919 + from * 613 + to * 37 + i * 3) % 10007;
  return result;
}

Numbers total(int step, const std::vector<int>& members, int to, size_t count) {
  Numbers result(count);
  for (const int from : members) {
    const Numbers part = numbers(step, from, to, count);
    for (size_t i = 0; i < count; ++i) result[i] += part[i];
  }
  return result;
}

Span span(Numbers& numbers) { return {reinterpret_cast<char*>(numbers.data()), numbers.size() * 4}; }

// Mostly short, since races hide between calls; sometimes just around the size of a half, or of several.
size_t odd_count(std::mt19937& random) {
  const size_t kind = random() % 24, half = kHalfBytes / 4;
  return kind == 0 ? half - 1 + random() % 3 : kind == 1 ? random() % (2 * half) : random() % (kind < 6 ? 5000 : 70);
}

void allreduce(Communicator& group, const std::vector<int>& members, int rank, int step, std::mt19937 random) {
  const Reduction sum("int32", "sum", 1, 1, 1, kWidths[(rank + step) % 3]);
  std::vector<Numbers> sources(1 + random() % 3), targets(sources.size());
  std::vector<Operand> operands;
  const bool in_place = random() % 2;
  for (size_t i = 0; i < sources.size(); ++i) {
    targets[i] = sources[i] = numbers(step, rank, i, odd_count(random));
    operands.push_back({span(in_place ? targets[i] : sources[i]).data, span(targets[i]).data, span(targets[i]).bytes});
  }
  group.allreduce(operands.data(), operands.size(), sum);
  for (size_t i = 0; i < targets.size(); ++i) CHECK(targets[i] == total(step, members, i, targets[i].size()));
}

void reducescatter(Communicator& group, const std::vector<int>& members, int rank, int step, std::mt19937 random) {
  std::vector<Numbers> parts(kRanks);
  std::vector<Span> sources;
  for (const int to : members) sources.push_back(span(parts[to] = numbers(step, rank, to, odd_count(random))));
  Numbers target(parts[rank].size());
  group.reducescatter(sources, span(target), Reduction("int32", "sum", 1, 1, 1, kWidths[rank % 3]));
  CHECK(target == total(step, members, rank, target.size()));
}

void exchange(Communicator& group, const std::vector<int>& members, int rank, int step, std::mt19937 random) {
  const bool shared = random() % 2;  // an allgather, or else an alltoall
  std::vector<Numbers> sent(kRanks), received(kRanks);
  std::vector<Span> sources, targets;
  size_t longest = 0;
  for (const int from : members) {
    size_t count = 0;
    for (const int to : members) {
      const bool fresh = !shared || to == members[0];
      if (fresh) longest = std::max(longest, 4 * (count = odd_count(random)));
      if (from == rank && fresh) sources.push_back(span(sent[to] = numbers(step, from, shared ? 0 : to, count)));
      if (to == rank) targets.push_back(span(received[from] = Numbers(count)));
    }
  }
  group.exchange(sources, targets, longest);
  for (const int from : members) CHECK(received[from] == numbers(step, from, shared ? 0 : rank, received[from].size()));
}

void broadcast(Communicator& group, const std::vector<int>& members, int rank, int step, std::mt19937 random) {
  const size_t root = random() % members.size(), count = odd_count(random);
  Numbers values = numbers(step, rank, 0, count);
  group.broadcast(span(values), root);
  CHECK(values == numbers(step, members[root], 0, count));
}

// As cached_call.h does it. Now and then a rank takes the usual way, as one that has run out of patience does.
void staged(Communicator& group, const std::vector<int>& members, Log& log, int rank, int step, std::mt19937 random) {
  const Reduction sum("int32", "sum", 1, 1, 1, kWidths[rank % 3]);
  Numbers values = numbers(step, rank, 0, random() % 2000);
  const Operand operand{span(values).data, span(values).data, span(values).bytes};
  CHECK(group.can_stage(operand.bytes));
  group.stage(operand);
  Log::Agreement met;
  while ((met = log.agree("staged", 6, group.size(), kLimit, nullptr)) == Log::kNotAppended) yield();
  CHECK(met == Log::kAgreed);
  if (static_cast<int>(random() % (2 * group.size())) == rank) group.allreduce(&operand, 1, sum);
  else group.allreduce_staged(operand, sum);
  CHECK(values == total(step, members, 0, values.size()));
}

// All ranks draw the same calls, and each runs those of its groups.
void collectives(Segment& segment, Log& log, const Groups& lists) {
  int ticks = 0;
  Stage stage(segment, [&](int) { CHECK(++ticks < kLimit.count() * 10); });
  std::vector<std::unique_ptr<Communicator>> groups;
  for (const auto& members : lists) {
    const bool member = std::count(members.begin(), members.end(), segment.rank);
    groups.push_back(member ? std::make_unique<Communicator>(stage, members) : nullptr);
  }
  std::mt19937 random(1);
  for (int step = 0, index = 0; step < 500; ++step) {
    if (random() % 2) index = random() % lists.size();
    const auto call = std::vector{allreduce, reducescatter, exchange, broadcast}[random() % 4];
    const std::mt19937 shapes(random());
    if (groups[index]) call(*groups[index], lists[index], segment.rank, step, shapes);
    for (int again = 0; random() % 3 == 0; ++again) {
      staged(*groups[0], lists[0], log, segment.rank, step + again, shapes);
    }
  }
}

std::string entry(int rank, int number) {
  const size_t length = number % 250 == 100 ? Log::kMaxEntry : (number * 61 + rank) % 700;
  return std::string(length, 'a' + (number + rank) % 26);
}

// Nobody reads until the ring is full. Each rank must then find the same entries in the same order.
uint64_t overfill(Log& log, int rank, std::atomic<int>& refusals) {
  constexpr int kEntries = 600;
  int next[kRanks] = {}, seen = 0;
  uint64_t order = 0;
  const auto catch_up = [&] {
    while (seen < kRanks * kEntries) {
      const auto found = log.read();
      if (!found) break;
      CHECK(found->text == entry(found->rank, next[found->rank]++));
      order = order * 31 + found->rank;
      ++seen;
    }
  };
  for (int number = 0; number < kEntries; ++number) {
    while (!log.append(entry(rank, number))) {
      refusals.fetch_add(1, std::memory_order_relaxed);
      catch_up();
      yield();
    }
  }
  for (catch_up(); seen < kRanks * kEntries; catch_up()) CHECK(log.wait(log.position(), kLimit, true));
  return order;
}

// With one writer, and readers that never sleep, nothing but the cursors orders the reuse of slots.
void dictate(Log& log, int rank) {
  for (int number = 0; number < 20000; ++number) {
    const std::string text = entry(0, number % 100);
    while (rank == 0 && !log.append(text)) yield();
    std::optional<Entry> found;
    while (!(found = log.read())) yield();
    CHECK(found->text == text);
  }
}

void agree(Log& log, int rank) {
  for (int step = 0; step < 400; ++step) {
    const std::string head = "call " + std::to_string(step) + ";";
    std::vector<Entry> notes;
    Log::Agreement met;
    const std::string text = head + entry(rank, step % 100);
    while ((met = log.agree(text, head.size(), kRanks, kLimit, &notes)) == Log::kNotAppended) yield();
    CHECK(met == Log::kAgreed && notes.size() == kRanks);
    for (const Entry& note : notes) CHECK(note.text == entry(note.rank, step % 100));
  }
}

// Two ranks fill the ring twice over. The others start late, so they must skip the first calls. Of each later
// call they get both entries or none, as the scheduler has it.
void subgroup(Log& log, int rank, std::atomic<bool>& ahead) {
  constexpr int kCalls = kLogSlots, kFirstCalls = kCalls / 4;
  for (int step = 0; rank < 2 && step < kCalls; ++step) {
    Log::Agreement met;
    while ((met = log.agree(std::to_string(100000 + step), 6, 2, kLimit, nullptr)) == Log::kNotAppended) yield();
    CHECK(met == Log::kAgreed);
    if (step + 1 == kFirstCalls) ahead = true;
  }
  while (rank == 0 && !log.append("end")) yield();
  while (!ahead) std::this_thread::sleep_for(std::chrono::microseconds(200));
  std::vector<std::string> read;
  while (read.empty() || read.back() != "end") {
    if (const auto found = log.read()) read.push_back(found->text);
    else if (rank >= 2) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  CHECK(read.size() % 2 == 1);
  CHECK(read[0] == "end" || std::stoi(read[0]) >= 100000 + kFirstCalls);
  for (size_t i = 1; i < read.size(); i += 2) CHECK(read[i - 1] == read[i]);
}

void run_pair(double spin) {
  block = std::aligned_alloc(kLine, Segment::bytes(2));
  std::memset(block, 0, Segment::bytes(2));
  const auto rank = [&](int number) {
    Segment segment(-1, number, 2, spin);
    Log log(segment);
    collectives(segment, log, kGroupsOfTwo);
  };
  std::thread other(rank, 1);
  rank(0);
  other.join();
  std::free(block);
}

void run(double spin) {
  block = std::aligned_alloc(kLine, Segment::bytes(kRanks));
  std::memset(block, 0, Segment::bytes(kRanks));
  std::atomic<int> refusals{0}, summonses{0};
  std::atomic<bool> ahead{false};
  uint64_t orders[kRanks];
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([&, rank] {
      Segment segment(-1, rank, kRanks, spin);
      Log log(segment);
      std::atomic<bool> over{false};
      std::thread background([&] {
        while (!over) summonses += log.await_wakeup(kLimit);
      });
      orders[rank] = overfill(log, rank, refusals);
      agree(log, rank);
      dictate(log, rank);
      collectives(segment, log, kGroups);
      if (!spin) subgroup(log, rank, ahead);
      log.leave();
      over = true;
      log.wake(rank);
      background.join();
    });
  }
  for (std::thread& rank : ranks) rank.join();
  CHECK(std::count(orders, orders + kRanks, orders[0]) == kRanks);
  CHECK(refusals > 0 && summonses > kRanks);
  std::free(block);
}

// Every kernel on buffers of exactly the right size. All vector widths must give the same bits.
void kernels() {
  std::mt19937 random(2);
  for (const char* type : {"float32", "float64", "float16", "bfloat16", "bool", "int8", "int16", "int32", "int64",
                           "uint8", "uint16", "uint32", "uint64"}) {
    for (const char* op : {"sum", "min", "max", "product"}) {
      for (const size_t count : {0, 1, 63, 64, 65, 1001}) {
        const size_t bytes = count * Reduction(type, op, 1, 1, 1, "portable").item_bytes;
        std::vector<std::vector<char>> sources(3, std::vector<char>(bytes)), targets(sources);
        for (auto& source : sources) std::generate(source.begin(), source.end(), [&] { return random() % 64; });
        const char* const from[] = {sources[0].data(), sources[1].data(), sources[2].data()};
        for (size_t i = 0; i < 3; ++i) {
          const Reduction how(type, op, 1, 1, 3, kWidths[i]);
          how.kernel(how, from, 3, targets[i].data(), count);
          CHECK(targets[i] == targets[0]);
          CHECK(fingerprint(targets[i].data(), bytes, 0) == fingerprint(targets[0].data(), bytes, 0));
        }
      }
    }
  }
}

// Whichever stores the timings choose on this machine, both kinds must copy exactly, at any alignment.
void stores() {
  std::mt19937 random(3);
  Stager stager;
  for (int turn = 0; turn < 400; ++turn) {
    const size_t bytes = 1 + random() % (turn % 4 < 2 ? 200 : 40000), skip = random() % 64;
    std::vector<char> source(bytes), target(skip + bytes);
    std::generate(source.begin(), source.end(), [&] { return 1 + random() % 100; });
    stager.copy(&target[skip], source.data(), bytes);
#if defined(__x86_64__)
    if (turn % 2) Stager::stream(&(target = std::vector<char>(skip + bytes))[skip], source.data(), bytes);
#endif
    source.insert(source.begin(), skip, 0);
    CHECK(target == source);
  }
}

}  // namespace

extern "C" void* __wrap_mmap(void*, size_t, int, int, int, off_t) { return block; }
extern "C" int __wrap_munmap(void*, size_t) { return 0; }

int main() {
  kernels();
  stores();
  run(0);
  run(0.002);
  run_pair(0.002);
}
