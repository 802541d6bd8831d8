/// Random programs of kernels, copies and fills, as plain data that can be printed and shrunk.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace tenure::test::programs {

enum class Memory : std::uint8_t { pool, growable, shareable, plain, managed, pinned, pageable };

/// A program has at most this many buffers of one kind of memory.
inline constexpr std::size_t most_of_a_kind = 2;

struct Slot {
  Memory memory = Memory::pool;
  std::size_t bytes = 0;
};

/// `mix` is a kernel whose result depends on both its source and its destination. `flip` is another
/// such kernel, which never has an early start.
enum class Action : std::uint8_t {
  mix,
  mix_through_temporary,
  mix_unmanaged,
  mix_by_call,
  mix_by_allocating_call,
  flip,
  copy,
  fill
};
enum class Where : std::uint8_t { main_stream, side_stream, host };

struct Command {
  Action action = Action::mix;
  Where where = Where::main_stream;
  std::size_t to = 0;
  std::size_t to_offset = 0;
  std::size_t from = 0;
  std::size_t from_offset = 0;
  std::size_t bytes = 0;
  /// A fill repeats the first `width` bytes of `value`. A mix adds the first byte.
  std::size_t width = 1;
  std::array<std::uint8_t, 16> value{};

  /// Only on a stream: the command is left out of this iteration.
  bool is_skipped = false;

  bool operator==(const Command&) const = default;
};

/// One iteration of a loop. All iterations have as many commands.
struct Iteration {
  std::vector<Command> commands;
  /// The program throws an exception in place of this command.
  std::optional<std::size_t> throws_at{};
  /// The loop's executable is thrown out first, and must be built again.
  bool evicts = false;
  bool on_another_thread = false;
  /// All memory is compared with the model afterwards. That always happens at the program's end.
  bool checked = false;
};

/// How a loop's commands reach the driver. The last four keep one executable for the whole loop.
enum class Route : std::uint8_t { direct, batch, change, update, update_embedded, update_captured };

struct Loop {
  Route route = Route::direct;
  std::vector<Iteration> iterations;
};

enum class Streams : std::uint8_t { plain, adopted, ordered };

struct Program {
  Streams streams = Streams::plain;
  bool parallel = false;
  bool early_start = false;
  std::vector<Slot> slots;
  std::vector<Loop> loops;
};

/// No buffer is larger than `most_bytes`. Of each four seeds, one has each pair of options.
Program generate(unsigned seed, std::size_t most_bytes);

/// Removes and simplifies parts of a failing program for as long as it still fails.
Program shrink(Program program, const std::function<bool(const Program&)>& fails);

std::string to_string(const Program& program);

/// Does a command's work on the CPU. `to` and `from` are the first bytes that it touches.
void run_on_host(const Command& command, std::uint8_t* to, const std::uint8_t* from);

constexpr bool host_can_reach(Memory memory) { return memory >= Memory::managed; }

}  // namespace tenure::test::programs
