/// What ordered streams and the race check cost the host.
#include <cstddef>
#include <utility>

#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

constexpr int batch = 128;

/// Launches that write one buffer and read two.
struct Launches {
  explicit Launches(bool ordered, std::size_t buffer_count = 3) {
    for (std::size_t side = 0; side < 2; ++side) {
      streams[side] = gpu().create_stream({.ordered = ordered});
      queues[side] = queue_of(streams[side]);
    }
    for (std::size_t i = 0; i < buffer_count; ++i) buffers.push_back(streams[0].allocate(256));
    drain();
  }

  /// Launches on the next three buffers, in a cycle.
  void ours(std::size_t side) {
    next = next + 6 <= buffers.size() ? next + 3 : 0;
    streams[side].launch(kernel, {.block = 32}, buffers[next], buffers[next + 1], buffers[next + 2],
                         1);
  }

  void raw(std::size_t side) {
    std::array addresses{buffers[0].data(), buffers[1].data(), buffers[2].data()};
    int one = 1;
    std::array<void*, 4> values{static_cast<void*>(addresses.data()),
                                static_cast<void*>(&addresses[1]),
                                static_cast<void*>(&addresses[2]), &one};
    RAW(cuLaunchKernel, function, 1, 1, 1, 32, 1, 1, 0, queues[side], values.data(), nullptr);
  }

  /// Waits for the streams with raw calls. Tenure does not see those, so its trackers forget
  /// nothing.
  void drain() const {
    for (CUstream queue : queues) RAW(cuStreamSynchronize, queue);
  }

  Kernel kernel = empty_kernel("float*, const float*, const float*, int");
  CUfunction function = kernel.native<CUfunction>();
  std::array<Stream, 2> streams;
  std::array<CUstream, 2> queues{};
  std::vector<Buffer> buffers;
  std::size_t next = 0;
};

template <class Body>
Sample sample(const std::shared_ptr<Launches>& state, Body body) {
  return timed(
      batch, [state, body = std::move(body)]() mutable { body(*state); },
      [state] { state->drain(); });
}

Row alone_row() {
  return {.name = "launch, ordered stream with nothing to wait for",
          .baseline = "cuLaunchKernel",
          .target = 1.20,
          .set_up = [] {
            const auto state = std::make_shared<Launches>(true);
            state->ours(1);
            return Sides{sample(state, [](Launches& each) { each.ours(0); }),
                         sample(state, [](Launches& each) { each.raw(0); })};
          }};
}

Row back_and_forth_row() {
  return {.name = "two ordered streams, back and forth",
          .baseline = "cuLaunchKernel + cuEventRecord + cuStreamWaitEvent",
          .target = 1.35,
          .set_up = [] {
            const auto state = std::make_shared<Launches>(true);
            const Event event = gpu().create_event();
            const auto by_hand = [event, fence = event.native<CUevent>(),
                                  side = 0U](Launches& each) mutable {
              RAW(cuEventRecord, fence, each.queues[side]);
              RAW(cuStreamWaitEvent, each.queues[side ^= 1U], fence, 0);
              each.raw(side);
            };
            return Sides{
                sample(state, [side = 0U](Launches& each) mutable { each.ours(side ^= 1U); }),
                sample(state, by_hand)};
          }};
}

/// The race check is on or off for the whole process, and loses its history when it is switched. So
/// the two sides cannot alternate between on and off, and the baseline is the raw launch.
Row checked_row(std::size_t buffers) {
  return {.name = text("launch with the check, {} live buffers", buffers),
          .baseline = "cuLaunchKernel",
          .target = 2,
          .set_up = [buffers] {
            const Handle switched_on =
                own(check_races(true), [](bool was_on) { check_races(was_on); });
            const auto state = std::make_shared<Launches>(false, buffers);
            for (std::size_t i = 0; i < buffers / 3; ++i) state->ours(0);
            state->drain();
            return Sides{sample(state, [switched_on](Launches& each) { each.ours(0); }),
                         sample(state, [](Launches& each) { each.raw(0); })};
          }};
}

/// One stream appends rows, and the other reads all of them after each. The time is for one turn.
Sample appending(std::size_t history) {
  constexpr std::size_t row = 256;
  const auto state = std::make_shared<Launches>(true);
  const Buffer rows = gpu().memory().allocate(history * row);
  const auto write = [state, rows, history](std::size_t index) {
    state->streams[0].launch(state->kernel, {}, rows.subbuffer(index % history * row, row), nullptr,
                             nullptr, 1);
  };
  for (std::size_t index = 0; index < history; ++index) write(index);
  return sample(state, [write, rows, index = std::size_t{0}](Launches& each) mutable {
    write(index++);
    each.streams[1].launch(each.kernel, {}, each.buffers[0], rows, nullptr, 1);
  });
}

Row history_row() {
  return {.name = "ordered read of 20000 separate writes",
          .baseline = "the same with 2000",
          .target = 2,
          .pairs = 41,
          .set_up = [] { return Sides{appending(20'000), appending(2'000)}; }};
}

/// Ordered streams that take turns. Each launch writes its stream's buffer, and reads weights that
/// all the streams share. In a ring it also reads the buffer of the stream before.
struct Turns {
  struct Member {
    Stream stream = gpu().create_stream({.ordered = true});
    CUstream queue = queue_of(stream);
    Buffer buffer = gpu().memory().allocate(256);
    Event event = gpu().create_event();
    CUevent fence = event.native<CUevent>();
  };

  Turns(std::size_t streams, bool in_a_ring) : members(streams), is_ring(in_a_ring) {
    for (std::size_t i = 0; i < 3 * streams; ++i) ours();
    drain();
  }

  /// The member whose turn it is, and the member whose buffer it reads.
  std::pair<Member&, Member&> next() {
    Member& before = members[turn];
    turn = (turn + 1) % members.size();
    return {members[turn], is_ring ? before : members[turn]};
  }

  void ours() {
    const auto [own, source] = next();
    own.stream.launch(kernel, {.block = 32}, own.buffer, source.buffer, weights);
  }

  void raw() {
    const auto [own, source] = next();
    if (is_ring) {
      RAW(cuEventRecord, source.fence, source.queue);
      RAW(cuStreamWaitEvent, own.queue, source.fence, 0);
    }
    std::array addresses{own.buffer.data(), source.buffer.data(), weights.data()};
    std::array<void*, 3> values{static_cast<void*>(addresses.data()),
                                static_cast<void*>(&addresses[1]),
                                static_cast<void*>(&addresses[2])};
    RAW(cuLaunchKernel, function, 1, 1, 1, 32, 1, 1, 0, own.queue, values.data(), nullptr);
  }

  void drain() const {
    for (const Member& member : members) RAW(cuStreamSynchronize, member.queue);
  }

  Kernel kernel = empty_kernel("float*, const float*, const float*");
  CUfunction function = kernel.native<CUfunction>();
  Buffer weights = gpu().memory().allocate(256);
  std::vector<Member> members;
  bool is_ring;
  std::size_t turn = 0;
};

Row turns_row(std::size_t streams, bool in_a_ring) {
  return {
      .name = text("{} ordered streams, {}", streams, in_a_ring ? "in a ring" : "independent"),
      .baseline =
          in_a_ring ? "cuLaunchKernel + cuEventRecord + cuStreamWaitEvent" : "cuLaunchKernel",
      // A long ring has two waits for each launch, where the baseline knows that one is implied.
      .target = in_a_ring ? 2.5 : 2,
      .pairs = 41,
      .set_up = [=] {
        const auto state = std::make_shared<Turns>(streams, in_a_ring);
        constexpr int launches = 400;
        const auto drain = [state] { state->drain(); };
        return Sides{timed(
                         launches, [state] { state->ours(); }, drain),
                     timed(launches, [state] { state->raw(); }, drain)};
      }};
}

}  // namespace

std::vector<Row> rows() {
  return {alone_row(),         back_and_forth_row(), checked_row(100),     checked_row(100'000),
          history_row(),       turns_row(4, true),   turns_row(40, true),  turns_row(400, true),
          turns_row(4, false), turns_row(40, false), turns_row(400, false)};
}

}  // namespace bench
