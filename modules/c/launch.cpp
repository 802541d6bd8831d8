/// Launches and invoked calls, with the conversion of their C arguments to `backend::Argument`.
module;
#include <tenure/tenure.h>

#include <algorithm>
#include <bit>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <forward_list>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "modules/support/text.hpp"
module tenure.c;

import :object;
import :pointer_table;

using namespace tenure;
using namespace tenure::c;

namespace {

using detail::Mode;

constexpr std::size_t word = sizeof(void*);

backend::Argument number(const tenure_argument& argument, DType::Code code) {
  const std::size_t least = code == DType::Code::floating ? 2 : 1;
  if (!std::has_single_bit(argument.bytes) || argument.bytes < least || argument.bytes > 8) {
    throw UsageError(
        text("call Tenure from C: a number argument has {} bytes, but must have 2, 4 or 8, or 1 if "
             "it is an integer",
             argument.bytes));
  }
  return {.value = given(argument.value, "an argument's value"),
          .size = argument.bytes,
          .dtype = {.code = code, .bits = static_cast<std::uint8_t>(8 * argument.bytes)},
          .form = Parameter::Form::value};
}

template <class T>
T word_at(const void* bytes, std::size_t offset) noexcept {
  T value{};
  std::memcpy(static_cast<void*>(&value), static_cast<const std::byte*>(bytes) + offset, word);
  return value;
}

/// No memory is in the first 64 KiB, and no address has more than 57 bits.
bool may_be_address(std::uintptr_t bits) noexcept { return bits >> 16U != 0 && bits >> 57U == 0; }

/// How many bytes of a struct argument to pass. A `__host__ __device__` lambda is larger on the
/// host than on the device, and `<<<>>>` passes only as many bytes as the device's type has.
std::size_t size_on_device(const backend::Kernel* kernel, std::size_t index, std::size_t bytes) {
  if (kernel == nullptr) return bytes;
  const backend::Kernel::Description& code = kernel->description();
  const bool is_linked = code.library && code.library->library() == nullptr;
  if (!is_linked || index >= code.parameter_sizes.size()) return bytes;
  return std::min(bytes, code.parameter_sizes[index]);
}

/// Holds what the arguments point at, and a handle to the memory of each raw pointer among them.
class BoundArguments {
 public:
  /// `kernel` is null for an invoked function.
  BoundArguments(const tenure_argument* arguments, std::size_t count,
                 const backend::Kernel* kernel);

  [[nodiscard]] std::span<const backend::Argument> all() const {
    return {bound_.data(), bound_.size()};
  }

 private:
  /// What a strided argument points at.
  struct Described {
    explicit Described(const Tensor& tensor) : of{tensor}, bound(of) {}

    detail::StridedOf of;
    detail::Bound<detail::StridedOf> bound;
  };

  // These functions work on the last element of `bound_`.
  void bind(const tenure_argument& argument, PointerTable::Reader& table);
  void bind_pointer(const void* pointer, PointerTable::Reader& table);
  void search(const tenure_struct& value, PointerTable::Reader& table);
  void retain(const Buffer& memory, detail::Mode mode);
  [[noreturn]] void refuse_pointer(const char* verb, const void* pointer, bool is_freed) const;

  const backend::Kernel* kernel_;
  boost::container::small_vector<backend::Argument, 16> bound_;
  boost::container::small_vector<Handle, 16> held_;
  /// More memory that the arguments keep alive, in argument order. Each extent names its argument.
  boost::container::small_vector<backend::Retained, 8> retained_;
  std::forward_list<Described> described_;
};

BoundArguments::BoundArguments(const tenure_argument* arguments, std::size_t count,
                               const backend::Kernel* kernel)
    : kernel_(kernel) {
  if (count > INT16_MAX)
    throw UsageError(text("call Tenure from C: {} arguments are too many", count));
  PointerTable::Reader table;
  for (std::size_t index = 0; index < count; ++index) {
    const tenure_argument& argument = given(arguments, "arguments")[index];
    backend::Argument& added = bound_.emplace_back();
    if (argument.form == TENURE_FORM_OWNED && kernel == nullptr) {
      const auto& owned = get<OwnedValue>(argument.memory, "an argument's owner");
      added = backend::handle_argument(owned, address_of_value(owned)->get());
      continue;
    }
    bind(argument, table);
    added.mode = mode_of(argument.mode);
    added.as_is = (argument.form & TENURE_FORM_AS_IS) != 0;
  }
  // The spans are set last, because `retained_` may have moved as it grew.
  for (const backend::Retained& each : retained_) {
    std::span<const backend::Retained>& own = bound_[each.extent.argument].retained;
    own = {own.empty() ? &each : own.data(), own.size() + 1};
  }
}

void BoundArguments::bind(const tenure_argument& argument, PointerTable::Reader& table) {
  backend::Argument& bound = bound_.back();
  switch (argument.form & ~TENURE_FORM_AS_IS) {
    case TENURE_FORM_POINTER:
      return bind_pointer(argument.value, table);
    case TENURE_FORM_VALUE:
      bound.value = given(argument.value, "an argument's value");
      bound.size = argument.bytes;
      bound.form = Parameter::Form::value;
      if (bound.size < word) return;
      // Only a packed struct has a pointer and a size that is no multiple of a pointer's.
      search({bound.value, nullptr, bound.size % word == 0 ? word : 1}, table);
      // The search may have missed a pointer, since the alignment was a guess.
      if (bound.size > word) bound.has_unknown_pointers = true;
      return;
    case TENURE_FORM_STRUCT: {
      const auto& value =
          *static_cast<const tenure_struct*>(given(argument.value, "an argument's value"));
      if (!std::has_single_bit(value.alignment)) {
        throw UsageError(
            text("call Tenure from C: a struct's alignment is {}, but must be a power of two",
                 value.alignment));
      }
      bound.value = given(value.data, "a struct's data");
      bound.size = size_on_device(kernel_, bound_.size() - 1, argument.bytes);
      bound.form = Parameter::Form::value;
      return search(value, table);
    }
    case TENURE_FORM_MEMORY: {
      const auto [buffer, tensor] = region(argument.memory, "an argument's memory");
      bound = buffer != nullptr ? detail::Bound<Buffer>{*buffer}.argument()
                                : detail::Bound<Tensor>{*tensor}.argument();
      return;
    }
    case TENURE_FORM_STRIDED:
      bound = described_.emplace_front(get<Tensor>(argument.memory, "an argument's memory"))
                  .bound.argument();
      return;
    case TENURE_FORM_ADDRESS_OF:
      bound = detail::strided_argument(get<Tensor>(argument.memory, "an argument's memory"));
      return;
    case TENURE_FORM_UNMANAGED:
      bound.address = const_cast<void*>(argument.value);
      return;
    case TENURE_FORM_SIGNED:
      bound = number(argument, DType::Code::signed_integer);
      return;
    case TENURE_FORM_UNSIGNED:
      bound = number(argument, DType::Code::unsigned_integer);
      return;
    case TENURE_FORM_FLOATING:
      bound = number(argument, DType::Code::floating);
      return;
    case TENURE_FORM_OWNED:
      throw UsageError(
          "call Tenure from C: TENURE_FORM_OWNED is only for tenure_invoke, and cannot be combined "
          "with TENURE_FORM_AS_IS");
    default:
      throw UsageError(text("call Tenure from C: {} is not a tenure_form", argument.form));
  }
}

void BoundArguments::bind_pointer(const void* pointer, PointerTable::Reader& table) {
  if (pointer == nullptr) return;
  const PointerTable::Found found = table.find(pointer);
  if (found.memory == nullptr) refuse_pointer("is", pointer, found.is_freed);
  if (found.neighbour != nullptr) retain(*found.neighbour, Mode::none);
  const Buffer& whole = *found.memory;
  backend::Argument& bound = bound_.back();
  bound.address = const_cast<void*>(pointer);
  bound.memory = {.place = whole.place(), .read_only = whole.is_read_only()};
  if (found.is_end) bound.has_unknown_pointers = true;
  bound.span_bytes = whole.size();
  bound.offset = static_cast<const std::byte*>(pointer) - static_cast<std::byte*>(whole.data());
  bound.owner = held_.emplace_back(whole).owner();
}

void BoundArguments::search(const tenure_struct& value, PointerTable::Reader& table) {
  backend::Argument& bound = bound_.back();
  bound.has_unknown_pointers = false;
  const std::size_t step = std::min(value.alignment, word);
  for (std::size_t offset = 0; offset + word <= bound.size; offset += step) {
    const std::uintptr_t member =
        value.members != nullptr ? word_at<std::uintptr_t>(value.members, offset) : 0;
    const bool is_pointer = member == TENURE_MEMBER_READS || member == TENURE_MEMBER_WRITES;
    const auto bits = word_at<std::uintptr_t>(value.data, offset);
    if ((member != 0 && !is_pointer) || !may_be_address(bits)) continue;
    const auto* pointer = word_at<const void*>(value.data, offset);
    const PointerTable::Found found = table.find(pointer);
    // Only a declared pointer is refused, since other members may equal a freed address by chance.
    if (found.is_freed && is_pointer) refuse_pointer("holds", pointer, true);
    // The driver puts no memory below 4 GiB, so a smaller value is not a hidden pointer.
    if (found.is_end || (found.memory == nullptr && bits >> 32U != 0))
      bound.has_unknown_pointers = true;
    if (found.memory == nullptr) continue;
    const bool only_reads = member == TENURE_MEMBER_READS || found.memory->is_read_only();
    retain(*found.memory, only_reads ? Mode::reads : Mode::unknown);
    if (found.neighbour != nullptr) retain(*found.neighbour, Mode::none);
  }
}

void BoundArguments::retain(const Buffer& memory, Mode mode) {
  detail::Extent extent = detail::extent_of(memory, mode);
  extent.argument = static_cast<std::int16_t>(bound_.size() - 1);
  extent.inferred = mode == Mode::reads;
  retained_.push_back(
      {.handle = memory, .place = memory.place(), .extent = extent, .must_be_reachable = false});
}

void BoundArguments::refuse_pointer(const char* verb, const void* pointer, bool is_freed) const {
  throw UsageError(text("{}: argument {} {} {}{}",
                        kernel_ != nullptr ? "launch " + *kernel_->description().title : "invoke",
                        bound_.size() - 1, verb, explain_missing(pointer, is_freed),
                        kernel_ != nullptr || is_freed
                            ? ""
                            : ". If it is a library's handle, wrap it with cu::own or tenure_own"));
}

Parameter parameter_for(const backend::Argument& argument, const tenure_parameter& stated) {
  if (stated.alignment != 0 && !std::has_single_bit(stated.alignment))
    throw UsageError(text("invoke: an alignment of {} is not a power of two", stated.alignment));
  return {.form = argument.form,
          .dtype = c::from_c(stated.dtype),
          .size = stated.bytes,
          .writes = stated.read_only == 0,
          .alignment = stated.alignment};
}

Dim3 dim3_of(std::span<const std::int64_t, 3> size, std::int64_t for_zero) {
  return {size[0] != 0 ? size[0] : for_zero, size[1] != 0 ? size[1] : 1,
          size[2] != 0 ? size[2] : 1};
}

LaunchOptions options_of(const tenure_launch_options* options) {
  const tenure_launch_options chosen = read(given(options, "options"));
  const bool has_cluster = (chosen.cluster[0] | chosen.cluster[1] | chosen.cluster[2]) != 0;
  return {.grid = dim3_of(chosen.grid, 0),
          .block = dim3_of(chosen.block, 1),
          .shared_bytes = chosen.shared_bytes,
          .cluster = has_cluster ? std::optional(dim3_of(chosen.cluster, 1)) : std::nullopt,
          .cooperative = chosen.cooperative != 0,
          .programmatic = chosen.programmatic != 0,
          .retain = any_or_none(chosen.retain, "retain")};
}

}  // namespace

extern "C" {

tenure_status tenure_launch(tenure_handle stream, tenure_handle kernel,
                            const tenure_launch_options* options, const tenure_argument* arguments,
                            size_t count) {
  return guarded([&] {
    const auto& code = get<Kernel>(kernel, "kernel");
    const BoundArguments bound(arguments, count, &backend::Handles::get(code, "launch"));
    backend::launch(backend::Handles::get(get<Stream>(stream, "stream"), "enqueue"), code,
                    options_of(options), bound.all());
  });
}

tenure_status tenure_invoke(tenure_handle stream, tenure_invoke_function function,
                            const tenure_invoke_options* options, const tenure_argument* arguments,
                            size_t count) {
  return guarded([&] {
    const tenure_invoke_options chosen = read(options);
    const BoundArguments bound(arguments, count, nullptr);
    boost::container::small_vector<Parameter, 16> parameters;
    for (std::size_t index = 0; chosen.parameters != nullptr && index < count; ++index) {
      parameters.push_back(parameter_for(bound.all()[index], chosen.parameters[index]));
    }
    struct Call {
      tenure_invoke_function function;
      void* context;
    } call{given(function, "function"), chosen.context};
    const auto run = [](void* context, void* native, void* const* values) {
      const Call& each = *static_cast<Call*>(context);
      if (const int status = each.function(each.context, native, values); status != 0)
        throw Error(text("invoke: the function failed with status {}", status));
    };
    const auto identity = chosen.identity != nullptr
                              ? reinterpret_cast<std::uintptr_t>(chosen.identity)
                              : reinterpret_cast<std::uintptr_t>(function);
    backend::invoke(backend::Handles::get(get<Stream>(stream, "stream"), "enqueue"),
                    {identity, run, &call, {parameters.data(), parameters.size()}}, bound.all());
  });
}
}
