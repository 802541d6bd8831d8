/// The one argument binder, for streams and graphs alike.
module;
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "support/stack_array.hpp"
#include "support/text.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

/// Launches with up to this many arguments allocate nothing.
constexpr std::size_t usual_arguments = 72;

[[noreturn, gnu::cold]] void refuse(const Kernel& kernel, const std::string& cause) {
  throw UsageError(text("launch '{}': {}", kernel.description().name, cause));
}

std::string show(Dim3 size) { return text("{} x {} x {}", size.x, size.y, size.z); }

constexpr bool within(Dim3 size, Dim3 limit) noexcept {
  return size.x >= 1 && size.x <= limit.x && size.y >= 1 && size.y <= limit.y && size.z >= 1 &&
         size.z <= limit.z;
}

void check_options(Kernel& kernel, const LaunchOptions& options) {
  constexpr Dim3 largest_grid(0x7fffffff, 0xffff, 0xffff);
  constexpr Dim3 largest_block(1024, 1024, 64);
  const std::int64_t threads = kernel.description().max_block_threads;
  const Dim3 block = options.block;
  if (!within(options.grid, largest_grid)) [[unlikely]] {
    refuse(kernel, text("the grid is {}, but must be from 1 x 1 x 1 to {}", show(options.grid),
                        show(largest_grid)));
  }
  if (!within(block, largest_block) || block.x * block.y * block.z > threads) [[unlikely]] {
    refuse(kernel, text("the block is {}, but must have from 1 to {} threads, within {}",
                        show(block), threads, show(largest_block)));
  }
  if (const auto& cluster = options.cluster;
      cluster && (!within(*cluster, options.grid) || options.grid.x % cluster->x != 0 ||
                  options.grid.y % cluster->y != 0 || options.grid.z % cluster->z != 0)) {
    refuse(kernel, text("the cluster, {}, does not divide the grid, {}", show(*cluster),
                        show(options.grid)));
  }
  if (options.shared_bytes != 0 || options.cluster) kernel.permit(options);
}

[[gnu::noinline]] void check_reach(const Kernel& kernel, std::size_t index, Place place) {
  if (kernel.device().can_reach(place)) return;
  refuse(kernel, text("argument {} is in {} memory, which {} cannot reach; copy it there first",
                      index, to_string(place), to_string(kernel.device().place())));
}

[[noreturn, gnu::cold]] void refuse_size(const Kernel& kernel, std::size_t index,
                                         std::size_t size) {
  refuse(kernel, text("argument {} is {} bytes, but the parameter is {} bytes", index, size,
                      kernel.description().parameter_sizes[index]));
}

const char* show(Parameter::Form form) {
  if (form == Parameter::Form::value) return "a value";
  return form == Parameter::Form::pointer ? "a pointer" : "a strided tensor";
}

void check_type(const Kernel& kernel, std::size_t index, const Parameter& parameter,
                const Argument& argument) {
  if (argument.form != parameter.form) {
    refuse(kernel, text("argument {} is {}, but the parameter is {}", index, show(argument.form),
                        show(parameter.form)));
  }
  if (argument.dtype.bits != 0 && parameter.dtype.bits != 0 && argument.dtype != parameter.dtype) {
    refuse(kernel, text("argument {} is {}, but the parameter is {}", index,
                        to_string(argument.dtype), to_string(parameter.dtype)));
  }
  if (parameter.writes && argument.memory.read_only) {
    refuse(kernel, text("argument {} is read-only, but the parameter is not const", index));
  }
}

const Signature* declared_by(const Kernel& kernel) noexcept {
  const std::optional<Signature>& signature = kernel.description().signature;
  return signature ? &*signature : nullptr;
}

/// `home` and `signature` are the kernel's, read once for all its arguments.
inline void check(const Kernel& kernel, Place home, const Signature* signature, std::size_t index,
                  const Argument& argument) {
  const Kernel::Description& description = kernel.description();
  if (argument.size != description.parameter_sizes[index])
    refuse_size(kernel, index, argument.size);
  if (signature != nullptr) check_type(kernel, index, (*signature)[index], argument);
  if (argument.owner != nullptr && argument.memory.place != home && argument.address != nullptr) {
    check_reach(kernel, index, argument.memory.place);
  }
  for (const Use& use : argument.uses) {
    if (use.place && *use.place != home) check_reach(kernel, index, *use.place);
  }
}

}  // namespace

void check_argument(const Kernel& kernel, std::size_t index, const Argument& argument) {
  const Kernel::Description& description = kernel.description();
  if (index >= description.parameter_sizes.size()) [[unlikely]] {
    refuse(kernel, text("there is no argument {}: it takes {} arguments", index,
                        description.parameter_sizes.size()));
  }
  check(kernel, kernel.device().place(), declared_by(kernel), index, argument);
}

void launch(Sink& sink, const tenure::Kernel& kernel, const LaunchOptions& options,
            std::span<const Argument> arguments) {
  Kernel& code = Access::get(kernel, "launch");
  const Place home = code.device().place();
  const std::size_t count = code.description().parameter_sizes.size();
  if (home != sink.device().place()) [[unlikely]] {
    refuse(code, text("it is loaded on {}, and cannot run on {}", to_string(home),
                      to_string(sink.device().place())));
  }
  if (arguments.size() != count) [[unlikely]] {
    refuse(code, text("it takes {} arguments, but {} were given", count, arguments.size()));
  }
  check_options(code, options);

  const Signature* signature = declared_by(code);
  std::size_t most_uses = count + 2;
  for (std::size_t index = 0; index < count; ++index) {
    check(code, home, signature, index, arguments[index]);
    most_uses += arguments[index].uses.size();
  }

  support::StackArray<void*, usual_arguments> values(count);
  support::StackArray<Owner*, usual_arguments> uses(most_uses);
  void** value = values.data();
  Owner** use = uses.data();
  *use++ = &code;
  for (const Argument& argument : arguments) {
    *value++ = const_cast<void*>(argument.bytes());
    if (argument.owner != nullptr) *use++ = argument.owner;
    for (const Use& inner : argument.uses) *use++ = inner.handle.owner();
  }
  if (options.retain) *use++ = options.retain.owner();
  sink.submit(
      {.operation = Launch{&code, &options, arguments, values.data()}, .uses = {uses.data(), use}});
}

void call(Sink& sink, std::function<void()> function, const Handle& retain) {
  if (!function) throw UsageError("host call: the function is empty");
  const Ref<HostCall> call = make_owner<HostCall>(std::move(function));
  const std::array<Owner*, 2> uses{call.get(), retain.owner()};
  sink.submit({.operation = Call{call.get()}, .uses = std::span(uses).first(retain ? 2 : 1)});
}

void retain(Sink& sink, const Handle& handle) {
  const std::array<Owner*, 1> uses{handle.owner()};
  sink.submit({.operation = Nothing{}, .uses = std::span(uses).first(handle ? 1 : 0)});
}

}  // namespace tenure::backend
