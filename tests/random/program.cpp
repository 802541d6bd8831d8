/// What a program means, and how it is printed.
#include "tests/random/program.hpp"

#include <algorithm>
#include <cstring>
#include <span>

#include "modules/support/text.hpp"

namespace tenure::test::programs {
namespace {

template <class Enum>
const char* name_of(Enum value, std::initializer_list<const char*> names) {
  return std::data(names)[static_cast<std::size_t>(value)];
}

std::string to_string(const Program& program, const Command& command) {
  const auto operand = [&](std::size_t slot, std::size_t offset) {
    return text("{}{} + {}",
                name_of(program.slots[slot].memory,
                        {"pool", "virtual", "shareable", "plain", "managed", "pinned", "pageable"}),
                slot, offset);
  };
  std::string line =
      text("{}.{}({}, {} bytes", name_of(command.where, {"main", "side", "host"}),
           name_of(command.action, {"mix", "mix_through_temporary", "mix_unmanaged", "mix_by_call",
                                    "mix_by_allocating_call", "flip", "copy", "fill"}),
           operand(command.to, command.to_offset), command.bytes);
  if (command.action != Action::fill)
    line += ", from " + operand(command.from, command.from_offset);
  if (command.action == Action::copy) return line + ")";
  line += ", value";
  for (const unsigned byte : std::span(command.value).first(command.width)) {
    line += text(" {:02x}", byte);
  }
  return line + ")";
}

}  // namespace

std::string to_string(const Program& program) {
  std::string all = text(
      "{} streams{}{}\n", name_of(program.streams, {"plain", "adopted", "ordered"}),
      program.parallel ? ", parallel batches" : "", program.early_start ? ", early starts" : "");
  for (const Loop& loop : program.loops) {
    all += text("loop by {}\n", name_of(loop.route, {"direct calls", "batch", "change", "update",
                                                     "update, embedded", "update, captured"}));
    for (const Iteration& iteration : loop.iterations) {
      all += text("  iteration{}{}{}\n", iteration.evicts ? ", after an eviction" : "",
                  iteration.on_another_thread ? ", on another thread" : "",
                  iteration.checked ? ", checked" : "");
      for (std::size_t i = 0; i < iteration.commands.size(); ++i) {
        if (iteration.throws_at == i) all += "    throw\n";
        if (iteration.commands[i].is_skipped) continue;
        all += "    " + to_string(program, iteration.commands[i]) + "\n";
      }
    }
  }
  return all;
}

void run_on_host(const Command& command, std::uint8_t* to, const std::uint8_t* from) {
  const std::size_t bytes = command.bytes;
  if (command.action == Action::copy) {
    std::memcpy(to, from, bytes);
  } else if (command.action == Action::fill) {
    std::memcpy(to, command.value.data(), command.width);
    for (std::size_t done = command.width; done < bytes; done *= 2) {
      std::memcpy(to + done, to, std::min(done, bytes - done));
    }
  } else if (command.action == Action::flip) {
    for (std::size_t i = 0; i < bytes; ++i) to[i] ^= from[i];
  } else {
    const int salt = command.value[0];
    for (std::size_t i = 0; i < bytes; ++i) {
      to[i] = static_cast<std::uint8_t>(31 * to[i] + from[i] + salt);
    }
  }
}

}  // namespace tenure::test::programs
