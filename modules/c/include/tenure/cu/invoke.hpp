// Calls a C++ function through `tenure_invoke`. See `Stream::invoke`.
#pragma once

#include <cstddef>
#include <exception>
#include <tenure/cu/kernel.hpp>
#include <type_traits>
#include <utility>
#ifndef __CUDACC__
#include <tenure/cuda_runtime_error.hpp>
#endif

namespace tenure::cu::detail {

/// Binds a `Value` for a parameter of an invoked function, and later reads it back.
template <class Wanted, class Value>
class Passed {
 public:
  using Plain = std::decay_t<Wanted>;
  // Trivial copying is not required, because CUDA's `__half2` has a copy constructor.
  static_assert(std::is_trivially_destructible_v<Plain>,
                "tenure: this parameter of the invoked function has a destructor; pass its "
                "argument as an Owned, from cu::own");

  explicit Passed(const Value& value) : bound_(null_or(value)) {}
  [[nodiscard]] tenure_argument argument() const { return bound_.argument(); }

  static constexpr tenure_parameter parameter() {
    if constexpr (is_data_pointer<Plain>) {
      return of_elements<std::remove_pointer_t<Plain>>();
    } else if constexpr (is_strided<Plain>) {
      return of_elements<typename Plain::strided_element>();
    } else {
      return {sizeof(Plain), dtype_of<Plain>(), 0, 0};
    }
  }
  static Plain read(const void* value) { return *static_cast<const Plain*>(value); }

 private:
  /// `invoke` deduces its arguments' types, so `NULL` or `0` arrives as an integer. This turns it
  /// back into a null pointer.
  static decltype(auto) null_or(const Value& value) {
    if constexpr (std::is_pointer_v<Plain> && std::is_integral_v<Value>) {
      if (value != 0) {
        throw Error(TENURE_USAGE_ERROR,
                    "invoke: a number is given for a pointer parameter; pass a pointer, a Buffer, "
                    "a Tensor or nullptr");
      }
      return nullptr;
    } else {
      return value;
    }
  }
  template <class Element>
  static constexpr tenure_parameter of_elements() {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the parameter is a pointer.
    return {sizeof(Plain), dtype_of<Element>(), alignment_of<Element>, std::is_const_v<Element>};
  }

  Bound<Plain> bound_;
};

template <class Wanted, class T>
class Passed<Wanted, Owned<T>> {
 public:
  static_assert(std::is_convertible_v<T&, Wanted>,
                "tenure: an Owned's value does not convert to its parameter's type");

  explicit Passed(const Owned<T>& owned) : owner_(owned.get()) {}
  [[nodiscard]] tenure_argument argument() const {
    return {TENURE_FORM_OWNED, TENURE_MODE_UNSAID, owner_, nullptr, 0};
  }

  static constexpr tenure_parameter parameter() { return {}; }
  static T& read(const void* value) { return (*static_cast<Held<T>* const*>(value))->value; }

 private:
  tenure_handle owner_;
};

/// Clears the error that a failed capture has left in the CUDA runtime.
inline void clear_runtime_error() {
#ifdef __CUDACC__
  (void)cudaGetLastError();
#else
  if (tenure_runtime_last_error != nullptr) tenure_runtime_last_error();
#endif
}

/// The state of one `invoke`. If capturing the function fails, Tenure calls it a second time.
template <class Function, class Queue, class... Passes>
struct Call {
  template <std::size_t... Index>
  void run(void* native, [[maybe_unused]] void* const* values,
           std::index_sequence<Index...> /*all*/) {
    if (std::exchange(was_called, true)) clear_runtime_error();
    function(static_cast<Queue>(native), Passes::read(values[Index])...);
  }

  /// Stores any exception in `thrown`, because no exception may cross the C interface.
  static int run_for_c(void* context, void* native, void* const* values) {
    Call& call = *static_cast<Call*>(context);
    call.thrown = nullptr;
    try {
      call.run(native, values, std::index_sequence_for<Passes...>());
      return 0;
    } catch (...) {
      call.thrown = std::current_exception();
      return 1;
    }
  }

  Function function;
  std::exception_ptr thrown{};
  bool was_called = false;
};

template <class Queue, class Function, class... Passes>
void invoke_passed(tenure_handle stream, Function function, const Passes&... passes) {
  using ThisCall = Call<Function, Queue, Passes...>;
  ThisCall call{function};
  const tenure_parameter parameters[]{Passes::parameter()..., {}};
  const tenure_argument arguments[]{passes.argument()..., {}};
  const tenure_invoke_options options{sizeof options, parameters, &call,
                                      reinterpret_cast<const void*>(function)};
  const tenure_status status =
      tenure_invoke(stream, ThisCall::run_for_c, &options, arguments, sizeof...(Passes));
  if (call.thrown) std::rethrow_exception(call.thrown);
  Handle::check(status);
}

template <class Result, class Queue, class... Parameters, class... Values>
void invoke(tenure_handle stream, Result (*function)(Queue, Parameters...),
            const Values&... values) {
  static_assert(std::is_pointer_v<Queue>,
                "tenure: an invoked function's first parameter must be the native stream");
  static_assert(std::is_void_v<Result>,
                "tenure: a batch may skip an invoked function, so it can have no result; return "
                "void, and throw to report a failure");
  static_assert(sizeof...(Parameters) == sizeof...(Values),
                "tenure: the function takes another number of arguments; give invoke one for each "
                "parameter after the stream");
  if constexpr (sizeof...(Parameters) == sizeof...(Values)) {
    invoke_passed<Queue>(stream, function, Passed<Parameters, Values>(values)...);
  }
}

template <class Function, class = void>
inline constexpr bool is_plain_function = false;
template <class Function>
inline constexpr bool
    is_plain_function<Function, std::void_t<decltype(+std::declval<const Function&>())>> = true;

}  // namespace tenure::cu::detail
