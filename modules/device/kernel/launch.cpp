/// The one argument binder, for streams and graphs alike.
module;
#include <algorithm>
#include <array>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "modules/support/source_name.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

using boost::container::default_init;

/// Launches with up to this many arguments, and handles inside them, allocate nothing.
constexpr std::size_t usual_arguments = 72;
/// The kernel and `LaunchOptions::retain`.
constexpr std::size_t other_uses = 2;

/// `explain` gives the cause, so that a check that passes builds no message.
template <class Explain>
[[noreturn]] void refuse(const Kernel& kernel, const Explain& explain) {
  throw UsageError(
      text("launch '{}': {}", support::source_name(kernel.description().name), explain()));
}

std::string show(Dim3 size) { return text("{} x {} x {}", size.x, size.y, size.z); }

constexpr bool within(Dim3 size, Dim3 limit, std::uint64_t least = 1) noexcept {
  const auto fits = [least](std::uint64_t value, std::uint64_t most) {
    return value - least <= most - least;
  };
  return fits(size.x, limit.x) && fits(size.y, limit.y) && fits(size.z, limit.z);
}

constexpr bool is_empty(Dim3 grid) noexcept { return grid.x == 0 || grid.y == 0 || grid.z == 0; }

constexpr Dim3 largest_grid(0x7fffffff, 0xffff, 0xffff);
constexpr Dim3 largest_block(1024, 1024, 64);

void check_resources(Kernel& kernel, const LaunchOptions& options) {
  if (const auto& cluster = options.cluster;
      cluster && (!within(*cluster, largest_grid) || options.grid.x % cluster->x != 0 ||
                  options.grid.y % cluster->y != 0 || options.grid.z % cluster->z != 0)) {
    refuse(kernel, [&] {
      return text("the cluster, {}, does not divide the grid, {}", show(*cluster),
                  show(options.grid));
    });
  }
  kernel.permit(options);
}

void check_call(const Sink& sink, Kernel& kernel, const LaunchOptions& options,
                std::size_t arguments) {
  const Device& home = kernel.device();
  if (&home != &sink.device() && home.place() != sink.device().place()) {
    refuse(kernel, [&] {
      return text("it is loaded on {}, and cannot run on {}", to_string(home.place()),
                  to_string(sink.device().place()));
    });
  }
  if (const std::size_t count = kernel.description().parameter_sizes.size(); arguments != count) {
    refuse(kernel,
           [&] { return text("it takes {} arguments, but {} were given", count, arguments); });
  }
  if (!within(options.grid, largest_grid, 0)) {
    refuse(kernel, [&] {
      return text("the grid is {}, but must be from 0 x 0 x 0 to {}", show(options.grid),
                  show(largest_grid));
    });
  }
  const Dim3& block = options.block;
  if (const std::int64_t threads = kernel.description().max_block_threads;
      !within(block, largest_block) || block.x * block.y * block.z > threads) {
    refuse(kernel, [&] {
      return text("the block is {}, but must have from 1 to {} threads, within {}", show(block),
                  threads, show(largest_block));
    });
  }
  if (options.shared_bytes != 0 || options.cluster) check_resources(kernel, options);
}

void check_reach(const Kernel& kernel, std::size_t index, Place place) {
  if (place == kernel.device().place() || kernel.device().can_reach(place)) return;
  refuse(kernel, [&] {
    return text("argument {} is in {} memory, which {} cannot reach; copy it there first", index,
                to_string(place), to_string(kernel.device().place()));
  });
}

[[noreturn]] void refuse_size(const Kernel& kernel, std::size_t index, std::size_t size) {
  if (const std::size_t count = kernel.description().parameter_sizes.size(); index >= count) {
    refuse(kernel,
           [&] { return text("there is no argument {}: it takes {} arguments", index, count); });
  }
  refuse(kernel, [&] {
    return text("argument {} is {} bytes, but the parameter is {} bytes", index, size,
                kernel.description().parameter_sizes[index]);
  });
}

/// An `int` that is not negative has the bits of an `unsigned`, and the reverse.
bool differs_only_in_sign(const Argument& value, DType wanted) noexcept {
  const auto is_integer = [](DType dtype) { return dtype.code <= DType::Code::unsigned_integer; };
  return is_integer(value.dtype) && is_integer(wanted) && value.dtype.bits == wanted.bits &&
         static_cast<const std::int8_t*>(value.value)[value.size - 1] >= 0;
}

/// True for the usual argument, which needs neither a conversion nor a closer look.
bool plainly_suits(const Argument& argument, const Parameter& parameter) noexcept {
  if (argument.form != parameter.form) return false;
  const bool untyped = argument.dtype.bits == 0 && argument.sort == detail::Sort::unknown;
  if (argument.form == Parameter::Form::value) {
    return untyped || argument.dtype == parameter.dtype ||
           differs_only_in_sign(argument, parameter.dtype);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(argument.address);
  return (untyped || parameter.dtype.bits == 0 || argument.dtype == parameter.dtype) &&
         !(parameter.writes && argument.memory.read_only) &&
         (parameter.alignment == 0 || (address & (parameter.alignment - 1)) == 0);
}

void check_type(const Kernel& kernel, std::size_t index, const Argument& argument) {
  // For a value with no dtype, a wrong size is the plainer cause.
  if (argument.dtype.bits == 0 && argument.size != kernel.description().parameter_sizes[index])
    refuse_size(kernel, index, argument.size);
  const std::string mistake = detail::mistake_in(kernel, index, argument);
  if (!mistake.empty()) refuse(kernel, [&] { return std::string(mistake); });
}

bool needs_closer_look(const Kernel& kernel, std::size_t index, const Argument& argument) noexcept {
  const Kernel::Description& description = kernel.description();
  return index < description.parameters.size() &&
         (description.misstated || !plainly_suits(argument, description.parameters[index]));
}

void check_size_and_reach(const Kernel& kernel, std::size_t index, const Argument& argument) {
  const std::vector<std::size_t>& sizes = kernel.description().parameter_sizes;
  if (index >= sizes.size() || argument.size != sizes[index])
    refuse_size(kernel, index, argument.size);
  if (argument.owner != nullptr && argument.address != nullptr) {
    check_reach(kernel, index, argument.memory.place);
  }
  for (const Use& use : argument.uses) {
    if (use.place) check_reach(kernel, index, *use.place);
  }
}

constinit ServiceLookup cuda_copier("copier.cuda");

/// The driver refuses a grid with no blocks. In a graph its place is taken by a kernel that copies
/// nothing, since only a kernel's node can later be given a real launch.
void launch_nothing(Sink& sink, std::span<Owner* const> owners) {
  if (!sink.makes_lasting_node()) return sink.submit({.operation = Nothing{}, .uses = owners});
  std::vector<Use> uses;
  for (Owner* owner : owners) uses.push_back({.handle = Handle::share(*owner), .place = {}});
  const std::array<StridedCopy::Axis, 1> none{};
  cuda_copier.get<Copier>()->submit(
      sink,
      {.to = nullptr, .from = nullptr, .value = {}, .unit_bits = 8, .axes = none, .uses = uses});
}

/// The arguments' types have been checked.
void submit_launch(Sink& sink, Kernel& code, const LaunchOptions& options,
                   std::span<const Argument> arguments) {
  // Room for one use by each argument. Those with handles inside add more.
  boost::container::small_vector<void*, usual_arguments> values(arguments.size(), default_init);
  boost::container::small_vector<Owner*, usual_arguments + other_uses> uses(
      arguments.size() + other_uses, default_init);
  std::size_t used = 0;
  uses[used++] = &code;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const Argument& argument = arguments[index];
    values[index] = const_cast<void*>(argument.bytes());
    if (argument.owner != nullptr) uses[used++] = argument.owner;
    check_size_and_reach(code, index, argument);
    if (!argument.uses.empty()) uses.resize(uses.size() + argument.uses.size());
    for (const Use& inner : argument.uses) uses[used++] = inner.handle.owner();
  }
  if (options.retain) uses[used++] = options.retain.owner();
  if (is_empty(options.grid)) return launch_nothing(sink, {uses.data(), used});
  sink.submit({.operation = Launch{&code, &options, arguments, values.data()},
               .uses = {uses.data(), used}});
}

void convert_and_launch(Sink& sink, Kernel& code, const LaunchOptions& options,
                        std::span<const Argument> arguments) {
  boost::container::small_vector<Argument, usual_arguments> changed;
  boost::container::small_vector<detail::Number, usual_arguments> numbers(arguments.size(),
                                                                          default_init);
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    changed.push_back(detail::converted(code, index, arguments[index], numbers[index]));
    if (needs_closer_look(code, index, changed.back())) check_type(code, index, changed.back());
  }
  submit_launch(sink, code, options, {changed.data(), changed.size()});
}

}  // namespace

void check_argument(const Kernel& kernel, std::size_t index, const Argument& argument) {
  if (needs_closer_look(kernel, index, argument)) check_type(kernel, index, argument);
  check_size_and_reach(kernel, index, argument);
}

void launch(Sink& sink, const tenure::Kernel& kernel, const LaunchOptions& options,
            std::span<const Argument> arguments) {
  Kernel& code = Access::get(kernel, "launch");
  // Without a wait, a kernel that started early could read what its predecessor has yet to write.
  if (options.programmatic && code.description().facts->never_waits) {
    LaunchOptions ordinary = options;
    ordinary.programmatic = false;
    return launch(sink, kernel, ordinary, arguments);
  }
  check_call(sink, code, options, arguments.size());
  const Kernel::Description& description = code.description();
  const bool all_suit = description.parameters.empty() ||
                        (!description.misstated &&
                         std::ranges::equal(arguments, description.parameters, plainly_suits));
  all_suit ? submit_launch(sink, code, options, arguments)
           : convert_and_launch(sink, code, options, arguments);
}

void retain(Sink& sink, const Handle& handle) {
  if (!handle) detail::report_empty_handle("retain");
  const std::array<Owner*, 1> uses{handle.owner()};
  sink.submit({.operation = Nothing{}, .uses = std::span(uses).first(handle ? 1 : 0)});
}

}  // namespace tenure::backend
