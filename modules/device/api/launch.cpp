/// Checks a launch and fills its command, for streams and graphs alike.
module;
#include <array>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "modules/support/names.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

using boost::container::default_init;
using boost::container::small_vector;

/// Launches with up to this many arguments, and handles inside them, allocate nothing.
constexpr std::size_t usual_arguments = 72;
/// The kernel and `LaunchOptions::retain`.
constexpr std::size_t other_accesses = 2;

/// Throws `UsageError` for a launch. `explain` returns the cause, so that a check that passes
/// builds no message.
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
      return text("it is loaded on {}, and cannot run on {}; load it there too",
                  to_string(home.place()), to_string(sink.device().place()));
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
  refuse(kernel, [&] {
    return text("argument {} is {} bytes, but the parameter is {} bytes", index, size,
                kernel.description().parameter_sizes[index]);
  });
}

/// Whether `value` is a non-negative integer of the wanted width, and so has the same bits whether
/// it is signed or unsigned.
bool differs_only_in_sign(const Argument& value, DType wanted) noexcept {
  const auto is_integer = [](DType dtype) { return dtype.code <= DType::Code::unsigned_integer; };
  return is_integer(value.dtype) && is_integer(wanted) && value.dtype.bits == wanted.bits &&
         static_cast<const std::int8_t*>(value.value)[value.size - 1] >= 0;
}

/// True for the usual argument, whose type needs neither a conversion nor a closer look.
[[gnu::always_inline]] inline bool plainly_suits(const Argument& argument,
                                                 const Parameter& parameter) noexcept {
  if (argument.form != parameter.form) return false;
  const auto has_type = [&] {
    return (argument.dtype.bits == 0 && argument.sort == detail::Sort::unknown) ||
           argument.dtype == parameter.dtype;
  };
  if (argument.form == Parameter::Form::value)
    return has_type() || differs_only_in_sign(argument, parameter.dtype);
  const auto address = reinterpret_cast<std::uintptr_t>(argument.address);
  return (has_type() || parameter.dtype.bits == 0) &&
         !(argument.memory.read_only && parameter.writes) &&
         (parameter.alignment == 0 || (address & (parameter.alignment - 1)) == 0);
}

void check_type(const Kernel& kernel, std::size_t index, const Argument& argument) {
  // For a value with no dtype, a wrong size is the plainer cause.
  if (argument.dtype.bits == 0 && argument.size != kernel.description().parameter_sizes[index])
    refuse_size(kernel, index, argument.size);
  const std::string mistake = detail::mistake_in(kernel, index, argument);
  if (!mistake.empty()) refuse(kernel, [&] { return std::string(mistake); });
}

/// Checks a launch's arguments, and holds what the launch's command points into.
class Bindings {
 public:
  Bindings(Kernel& kernel, std::span<const Argument> arguments)
      : values(arguments.size(), default_init) {
    accesses.push_back(untouched(kernel));
    // Local copies, which the compiler can keep in registers across the loop.
    const Place place = kernel.device().place();
    const Parameter* parameters = kernel.description().parameter(0);
    const std::size_t* sizes = kernel.description().parameter_sizes.data();
    const bool misstated = kernel.description().misstated;
    void** pointers = values.data();
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      const Argument& argument = arguments[index];
      const Parameter* parameter = parameters != nullptr ? &parameters[index] : nullptr;
      pointers[index] = const_cast<void*>(argument.bytes());
      if (misstated || argument.size != sizes[index] || !argument.retained.empty() ||
          (argument.owner != nullptr && argument.memory.place != place) ||
          (parameter != nullptr && !plainly_suits(argument, *parameter))) [[unlikely]] {
        add_unusual(kernel, index, argument);
      } else if (argument.owner != nullptr) {
        // `push_back` would build the access on the stack, and stall on copying it from there.
        accesses.emplace_back() = access_of(argument, index, parameter);
      }
    }
  }

  small_vector<void*, usual_arguments> values;
  small_vector<Access, usual_arguments + other_accesses> accesses;

 private:
  [[gnu::noinline]] void add_unusual(const Kernel& kernel, std::size_t index, Argument argument) {
    numbers_.resize(values.size(), default_init);
    check_argument(kernel, index, argument, numbers_[index]);
    if (argument.value == &numbers_[index]) values[index] = &numbers_[index];
    for_each_access(kernel.description().parameter(index), index, argument,
                    [&](const Access& each) { accesses.push_back(each); });
  }

  /// Room for converted numbers. Empty while every argument is a usual one.
  small_vector<detail::Number, usual_arguments> numbers_;
};

constinit ServiceLookup cuda_copier("copier.cuda");

/// Submits a launch whose grid has no blocks, which the driver would refuse. A graph gets a kernel
/// that copies nothing, since only a kernel node can later be given a real launch.
void launch_nothing(Sink& sink, std::span<Access> accesses) {
  if (!sink.makes_lasting_node()) {
    for (Access& access : accesses) access = untouched(*access.owner);
    return sink.submit({Nothing{}, accesses});
  }
  std::vector<Retained> retained;
  for (const Access& access : accesses) retained.push_back({Handle::share(*access.owner), {}});
  const std::array<StridedCopy::Axis, 1> none{};
  cuda_copier.get<Copier>()->submit(sink, {.to = nullptr,
                                           .from = nullptr,
                                           .value = {},
                                           .unit_bits = 8,
                                           .axes = none,
                                           .retained = retained});
}

}  // namespace

void check_argument(const Kernel& kernel, std::size_t index, Argument& argument,
                    detail::Number& room) {
  if (const std::size_t count = kernel.description().parameter_sizes.size(); index >= count) {
    refuse(kernel,
           [&] { return text("there is no argument {}: it takes {} arguments", index, count); });
  }
  if (const Parameter* parameter = kernel.description().parameter(index);
      parameter != nullptr &&
      (kernel.description().misstated || !plainly_suits(argument, *parameter))) {
    detail::convert_argument(*parameter, argument, room);
    check_type(kernel, index, argument);
  }
  if (argument.size != kernel.description().parameter_sizes[index])
    refuse_size(kernel, index, argument.size);
  if (argument.owner != nullptr && argument.address != nullptr)
    check_reach(kernel, index, argument.memory.place);
  for (const Retained& inner : argument.retained) {
    if (inner.place && inner.must_be_reachable) check_reach(kernel, index, *inner.place);
  }
}

void launch(Sink& sink, const tenure::Kernel& kernel, const LaunchOptions& options,
            std::span<const Argument> arguments) {
  Kernel& code = Handles::get(kernel, "launch");
  // Without a wait, a kernel that started early could read what its predecessor has yet to write.
  if (options.programmatic && code.description().never_waits) {
    LaunchOptions ordinary = options;
    ordinary.programmatic = false;
    return launch(sink, kernel, ordinary, arguments);
  }
  check_call(sink, code, options, arguments.size());

  Bindings bound(code, arguments);
  if (options.retain) bound.accesses.push_back({options.retain.owner()});
  const std::span<Access> accesses(bound.accesses.data(), bound.accesses.size());
  if (is_empty(options.grid)) return launch_nothing(sink, accesses);
  sink.submit({Launch{&code, &options, bound.values.data(), arguments}, accesses});
}

}  // namespace tenure::backend
