module;
#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "modules/support/room.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

// What each type of step begins its values with. None has padding, so bytes can be compared.

/// The packed arguments follow it.
struct Shape {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  std::size_t shared_bytes;
};

struct CopyValues {
  void* to;
  const void* from;
  std::size_t bytes;
  std::uint64_t to_allocation;
  std::uint64_t from_allocation;
};

struct FillValues {
  void* to;
  std::uint64_t pattern;
  std::size_t count;
  std::uint64_t allocation;
};

template <class T>
T read(const std::byte* bytes) noexcept {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

std::array<unsigned, 3> narrow(Dim3 size) noexcept {
  return {static_cast<unsigned>(size.x), static_cast<unsigned>(size.y),
          static_cast<unsigned>(size.z)};
}

Dim3 widen(std::array<unsigned, 3> size) noexcept { return {size[0], size[1], size[2]}; }

}  // namespace

std::byte* Run::append(const Form& form, backend::Kernel* kernel, std::size_t bytes) {
  support::make_room(steps_);
  const std::size_t begin = values_.size();
  values_.resize(begin + (bytes + 15) / 16 * 16);
  steps_.push_back({form, kernel, begin, values_.size()});
  constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;
  static_assert(sizeof form == 4 * sizeof odd);
  const auto words = read<std::array<std::uint64_t, 4>>(reinterpret_cast<const std::byte*>(&form));
  for (const std::uint64_t word : words) hash_ = (hash_ ^ (hash_ >> 29U) ^ word) * odd + 1;
  return values_.data() + begin;
}

void Run::add(const backend::Launch& launch, bool programmatic) {
  const LaunchOptions& options = *launch.options;
  const backend::Kernel::Description& kernel = launch.kernel->description();
  const Form form{.function = kernel.function,
                  .code = kernel.code,
                  .cluster = narrow(options.cluster.value_or(Dim3(0, 0, 0))),
                  .programmatic = programmatic};
  const Shape shape{narrow(options.grid), narrow(options.block), options.shared_bytes};
  std::byte* values = append(form, launch.kernel, sizeof shape + kernel.parameter_bytes);
  std::memcpy(values, &shape, sizeof shape);
  for (std::size_t i = 0; i < kernel.parameter_sizes.size(); ++i) {
    std::memcpy(values + sizeof shape + kernel.parameter_offsets[i], launch.values[i],
                kernel.parameter_sizes[i]);
  }
}

void Run::add(backend::Copy copy, Operand to, Operand from) {
  const Form form{
      .type = Form::Type::copy,
      .operands = static_cast<std::uint16_t>((to.mapped ? 1 : 0) + (from.mapped ? 2 : 0))};
  const CopyValues values{copy.to, copy.from, copy.bytes, to.allocation, from.allocation};
  std::memcpy(append(form, nullptr, sizeof values), &values, sizeof values);
}

void Run::add(backend::Fill fill, Operand to) {
  const Form form{.type = Form::Type::fill, .operands = static_cast<std::uint16_t>(fill.width)};
  const FillValues values{fill.to, fill.pattern, fill.count, to.allocation};
  std::memcpy(append(form, nullptr, sizeof values), &values, sizeof values);
}

void Run::clear() noexcept {
  steps_.clear();
  values_.clear();
  hash_ = 0;
}

bool Run::has_forms_of(const Run& other) const noexcept {
  return std::ranges::equal(steps_, other.steps_, {}, &Step::form, &Step::form);
}

bool Run::uses(std::uint64_t code) const noexcept {
  return std::ranges::any_of(steps_, [code](const Step& step) { return step.form.code == code; });
}

bool Run::differs_at(std::size_t index, const Run& other) const noexcept {
  const Step& step = steps_[index];
  return std::memcmp(&values_[step.begin], &other.values_[step.begin], step.end - step.begin) != 0;
}

void Run::take_values_of(const Run& other) noexcept {
  std::ranges::copy(other.values_, values_.begin());
}

backend::Command Run::command(std::size_t index, Scratch& scratch) {
  const auto& [form, kernel, begin, end] = steps_[index];
  std::byte* values = &values_[begin];
  if (form.type == Form::Type::copy) {
    const auto copy = read<CopyValues>(values);
    return {backend::Copy{copy.to, copy.from, copy.bytes}, {}};
  }
  if (form.type == Form::Type::fill) {
    const auto fill = read<FillValues>(values);
    const std::size_t width = form.operands;
    return {backend::Fill{fill.to, static_cast<std::uint32_t>(fill.pattern), width, fill.count},
            {}};
  }
  const auto shape = read<Shape>(values);
  scratch.options = {
      .grid = widen(shape.grid),
      .block = widen(shape.block),
      .shared_bytes = shape.shared_bytes,
      .cluster = form.cluster[0] != 0 ? std::optional(widen(form.cluster)) : std::nullopt,
      .programmatic = form.programmatic};
  scratch.values.clear();
  for (const std::size_t offset : kernel->description().parameter_offsets) {
    scratch.values.push_back(values + sizeof shape + offset);
  }
  return {backend::Launch{kernel, &scratch.options, {}, scratch.values.data()}, {}};
}

CUresult Run::patch(std::size_t index, CUgraphExec executable, CUgraphNode node, CUcontext context,
                    Scratch& scratch) {
  const backend::Command step = command(index, scratch);
  const auto* launch = std::get_if<backend::Launch>(&step.operation);
  if (launch == nullptr) {
    CUgraphNodeParams params = params_of(step, context);
    return cu().cuGraphExecNodeSetParams(executable, node, &params);
  }
  CUDA_KERNEL_NODE_PARAMS params = params_of(*launch);
  std::size_t bytes = launch->kernel->description().parameter_bytes;
  std::array<void*, 5> packed{CU_LAUNCH_PARAM_BUFFER_POINTER,
                              values_.data() + steps_[index].begin + sizeof(Shape),
                              CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
  if (bytes != 0) {  // The driver takes packed values sooner.
    params.kernelParams = nullptr;
    params.extra = packed.data();
  }
  return cu().cuGraphExecKernelNodeSetParams(executable, node, &params);
}

}  // namespace tenure::cuda
