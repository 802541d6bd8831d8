/// Turns a C++ function and its arguments into what `invoke` checks and calls.
module;
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <tenure/cuda_runtime_error.hpp>
#include <type_traits>
#include <utility>
export module tenure.device:invoke;

import tenure.tensor;
import :arguments;
import :command;
import :signature;

namespace tenure {

export namespace backend {

/// A function that queues another library's work, in any language.
struct Callable {
  /// The same for every `Callable` of one function, which `call` and `context` need not be.
  std::uintptr_t identity;
  /// Calls the function. `values` has the address of each argument's bytes.
  void (*call)(void* context, void* stream, void* const* values);
  void* context;
  /// What the arguments are checked against. Empty if the types are unknown.
  std::span<const Parameter> parameters{};
  /// Called before the function is called again, to clear what a failed capture has left behind.
  int (*clear_error)() = nullptr;
  /// Whether the function is Python's. Such a function takes the GIL, so it must not run under the
  /// stream's lock. Its work may also use a framework's workspace, which no argument names.
  bool is_interpreted = false;
};

/// Checks the arguments, builds the call's command and submits it. A wrong argument throws
/// `UsageError`.
void invoke(Sink& sink, const Callable& function, std::span<const Argument> arguments);

/// Says that other code may change the libraries' handles that these accesses lead to. Batches then
/// forget the calls that took those handles.
void forget_versions(std::span<const Access> accesses);

}  // namespace backend

namespace detail {

/// Binds a `Value` for a parameter of an invoked function, and later reads it back.
template <class Wanted, class Value>
struct Passed {
  using Plain = std::remove_cvref_t<Wanted>;
  static_assert(KernelArgument<Value>,
                "tenure: invoke takes what a launch does, and Owned handles. A raw pointer keeps "
                "nothing alive: pass its Buffer or Tensor, or write tenure::unmanaged(pointer)");
  static_assert(std::is_trivially_copyable_v<Plain>,
                "tenure: this parameter is no plain value, so it needs an Owned");

  explicit Passed(const Value& value) : bound{value} {}
  [[nodiscard]] backend::Argument argument() const { return bound.argument(); }

  static constexpr Parameter parameter() {
    Parameter made = parameter_of<Plain>();
    made.is_record =
        made.form == Parameter::Form::value && made.dtype.bits == 0 && std::is_class_v<Plain>;
    return made;
  }
  static Plain read(const void* value) {
    std::array<std::byte, sizeof(Plain)> bytes;  // NOLINT(bugprone-sizeof-expression)
    std::memcpy(bytes.data(), value, bytes.size());
    return std::bit_cast<Plain>(bytes);
  }

  Bound<Value> bound;
};

template <class Wanted, class T>
struct Passed<Wanted, Owned<T>> {
  static_assert(std::is_convertible_v<T&, Wanted>,
                "tenure: an Owned's value does not convert to its parameter's type");

  explicit Passed(const Owned<T>& value) : owned(value) {}
  [[nodiscard]] backend::Argument argument() const {
    return backend::handle_argument(owned, address_of_value(owned));
  }

  static constexpr Parameter parameter() { return {}; }
  static T& read(const void* value) { return **static_cast<T* const*>(value); }

  const Owned<T>& owned;
};

/// Wraps `function` as a `Callable`, binds the arguments, and passes both to `submit`.
template <class Submit, class Result, class Queue, class... Parameters, class... Values>
auto bind_call(const Submit& submit, Result (*function)(Queue, Parameters...),
               const Values&... values) {
  static_assert(std::is_pointer_v<Queue>, "tenure: the function's first parameter is the stream");
  static_assert(std::is_void_v<Result>,
                "tenure: a call may be skipped, so it has no result; throw to report a failure");
  static_assert(sizeof...(Parameters) == sizeof...(Values),
                "tenure: the function takes another number of arguments");
  static constexpr std::array<Parameter, sizeof...(Values)> parameters{
      Passed<Parameters, Values>::parameter()...};
  const auto call = [](void* context, void* stream, void* const* bytes) {
    [&]<std::size_t... Index>(std::index_sequence<Index...>) {
      reinterpret_cast<decltype(function)>(context)(
          static_cast<Queue>(stream), Passed<Parameters, Values>::read(bytes[Index])...);
    }(std::index_sequence_for<Values...>());
  };
  return submit(backend::Callable{.identity = reinterpret_cast<std::uintptr_t>(function),
                                  .call = call,
                                  .context = reinterpret_cast<void*>(function),
                                  .parameters = parameters,
                                  .clear_error = tenure_runtime_last_error},
                std::array<backend::Argument, sizeof...(Values)>{
                    Passed<Parameters, Values>(values).argument()...});
}

}  // namespace detail
}  // namespace tenure
