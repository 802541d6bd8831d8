#include <algorithm>
#include <bit>
#include <random>

#include "tests/random/program.hpp"

namespace tenure::test::programs {
namespace {

class Generator {
 public:
  explicit Generator(unsigned seed) : engine_(seed) {
    program_.parallel = seed % 2 != 0;
    program_.early_start = seed / 2 % 2 != 0;
  }

  Program generate(std::size_t most_bytes) {
    program_.streams = static_cast<Streams>(below(3));
    const std::size_t largest = one_in(5) ? most_bytes : std::min<std::size_t>(most_bytes, 40000);
    for (unsigned kind = 0; kind <= static_cast<unsigned>(Memory::pageable); ++kind) {
      const auto memory = static_cast<Memory>(kind);
      // Two buffers of these kinds give every command a source and a destination.
      const bool needed = memory == Memory::pool || memory == Memory::pinned;
      for (std::size_t n = needed ? most_of_a_kind : below(most_of_a_kind + 1); n != 0; --n) {
        program_.slots.push_back({memory, largest - below(largest / 2)});
      }
    }
    for (std::size_t n = 1 + below(3); n != 0; --n) program_.loops.push_back(loop());
    return std::move(program_);
  }

 private:
  std::size_t below(std::size_t limit) { return engine_() % limit; }
  bool one_in(std::size_t n) { return below(n) == 0; }
  [[nodiscard]] bool is_on_stream() const { return route_ <= Route::batch; }

  Loop loop() {
    route_ = one_in(program_.parallel ? 2 : 4) ? Route::batch : static_cast<Route>(below(6));
    // Most batches have only what can be replayed, so that their runs are long enough.
    replayable_ = route_ == Route::batch ? !one_in(4) : one_in(3);
    std::vector<Command> commands(4 + below(one_in(10) ? 70 : 5));
    std::ranges::generate(commands, [this] { return command(); });
    Loop made{.route = route_, .iterations = {}};
    for (std::size_t n = 4 + below(6); n != 0; --n) {
      if (one_in(2)) std::ranges::for_each(commands, [this](Command& each) { vary(each); });
      made.iterations.push_back(
          {.commands = commands,
           .throws_at = one_in(12) ? std::optional(below(commands.size())) : std::nullopt,
           .evicts = one_in(route_ == Route::batch ? 100 : 12),
           .on_another_thread = one_in(12),
           .checked = one_in(4)});
    }
    return made;
  }

  Command command() {
    constexpr std::array actions{
        Action::mix,  Action::mix,         Action::mix,  Action::mix_through_temporary,
        Action::flip, Action::mix_by_call, Action::copy, Action::copy,
        Action::fill, Action::fill,        Action::fill};
    Command made{.action = actions.at(below(actions.size()))};
    if (made.action == Action::mix && one_in(8)) made.action = Action::mix_unmanaged;
    if (made.action == Action::mix_by_call && is_on_stream() && one_in(4))
      made.action = Action::mix_by_allocating_call;
    // No node can be changed into a call, and ordered streams cannot follow an unmanaged pointer.
    if ((made.action == Action::mix_by_call && route_ == Route::change) ||
        (made.action == Action::mix_unmanaged && program_.streams == Streams::ordered)) {
      made.action = Action::mix;
    }
    if (!replayable_ && one_in(2)) made.where = one_in(3) ? Where::host : Where::side_stream;
    const bool can_allocate = is_on_stream() || route_ == Route::update_captured;
    if (made.action == Action::mix_through_temporary && !can_allocate) made.action = Action::mix;
    choose_width(made);
    choose_slots(made);
    choose_range(made);
    choose_value(made);
    return made;
  }

  /// Leaves the command as it is, leaves it out, or changes some of what a patch can change.
  void vary(Command& command) {
    command.is_skipped = is_on_stream() && one_in(30);
    if (one_in(2)) return;
    if (is_on_stream() && one_in(4) &&
        (command.action == Action::mix || command.action == Action::flip))
      command.action = one_in(2) ? Action::mix : Action::flip;
    const bool new_width = one_in(10);
    const bool new_slots = one_in(10);
    if (new_width) choose_width(command);
    if (new_slots) choose_slots(command);
    if (new_width || new_slots || !one_in(4)) choose_range(command);
    if (new_width || one_in(4)) choose_value(command);
  }

  void choose_width(Command& command) {
    constexpr std::array<std::size_t, 10> widths{1, 1, 2, 2, 2, 4, 4, 3, 8, 16};
    if (command.action == Action::fill) command.width = widths.at(below(widths.size()));
  }

  [[nodiscard]] bool can_use(const Command& command, Memory memory) const {
    if (memory == Memory::pageable && !is_on_stream()) return false;

    if (command.where == Where::host) return host_can_reach(memory);
    if (replayable_ && command.action >= Action::mix_by_call && command.action != Action::flip)
      return !host_can_reach(memory);
    return memory != Memory::pageable || command.action == Action::copy;
  }

  void choose_slots(Command& command) {
    std::vector<std::size_t> usable;
    for (std::size_t slot = 0; slot < program_.slots.size(); ++slot) {
      if (can_use(command, program_.slots[slot].memory)) usable.push_back(slot);
    }
    const std::size_t first = below(usable.size());
    command.to = usable[first];
    command.from = usable[(first + 1 + below(usable.size() - 1)) % usable.size()];
  }

  void choose_range(Command& command) {
    const std::size_t room =
        std::min(program_.slots[command.to].bytes, program_.slots[command.from].bytes);
    // Half the sizes are spread evenly over their number of digits, so that tiny ones occur.
    const std::size_t most = one_in(2) ? std::size_t{1} << below(std::bit_width(room)) : room;
    std::size_t bytes = 1 + below(most);
    if (one_in(8)) bytes = std::bit_floor(bytes);
    command.bytes = std::max(bytes / command.width, std::size_t{1}) * command.width;
    // Commands often start near the front, so that they depend on each other.
    const std::size_t spare = room - command.bytes;
    const auto offset = [&] { return below(1 + (one_in(2) ? spare : std::min(spare, 40UL))); };
    command.to_offset = offset();
    command.from_offset = offset();
    if (!one_in(16)) command.to_offset -= command.to_offset % command.width;
  }

  void choose_value(Command& command) {
    // Tenure narrows a value that repeats itself.
    const std::size_t period = one_in(3) ? std::size_t{1} << below(3) : command.value.size();
    for (std::size_t i = 0; i < command.value.size(); ++i) {
      command.value[i] =
          i < period ? static_cast<std::uint8_t>(engine_()) : command.value[i - period];
    }
  }

  std::mt19937 engine_;
  Program program_;
  // Of the loop that is being generated.
  Route route_ = Route::direct;
  bool replayable_ = false;
};

}  // namespace

Program generate(unsigned seed, std::size_t most_bytes) {
  return Generator(seed).generate(most_bytes);
}

}  // namespace tenure::test::programs
