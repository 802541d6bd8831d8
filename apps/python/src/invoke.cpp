/// `invoke`, on streams and graphs: a Python function that queues another library's work.
#include <concepts>
#include <cstdint>
#include <deque>
#include <exception>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "docstrings/invoke.hpp"
// Last, since it imports.
#include "api.hpp"

namespace tenure::python {
namespace {

/// Numbers the functions. Each evaluation of a `lambda` makes a new object, so a function is known
/// by its code and its globals.
std::uintptr_t identity_of(nb::handle function) {
  if (!function.type().is(nb::module_::import_("types").attr("FunctionType"))) {
    detail::refuse_type("invoke: give a plain function or a lambda, not %R", function.ptr());
  }
  for (const char* state : {"__closure__", "__defaults__", "__kwdefaults__"}) {
    if (function.attr(state).is_none()) continue;
    throw UsageError(
        text("invoke: '{}' has a closure or default values, which a batch cannot compare; pass "
             "those values as arguments",
             nb::str(function.attr("__qualname__")).c_str()));
  }
  constexpr std::size_t most_known = 1024;
  // Guarded by the GIL. An entry holds the objects whose addresses are its key.
  static auto* const known = new nb::dict;
  static std::uintptr_t last = 0;
  const nb::object code = function.attr("__code__");
  const nb::object globals = function.attr("__globals__");
  const nb::tuple key = nb::make_tuple(reinterpret_cast<std::uintptr_t>(code.ptr()),
                                       reinterpret_cast<std::uintptr_t>(globals.ptr()));
  if (known->contains(key)) return nb::cast<std::uintptr_t>((*known)[key][0]);
  if (known->size() >= most_known) known->clear();
  // Odd and above 2, so that it is no C function's address, and names no other sort of command.
  const std::uintptr_t identity = 2 * ++last + 1;
  (*known)[key] = nb::make_tuple(identity, code, globals);
  return identity;
}

/// How many blocks PyTorch's allocator has taken back on a GPU.
std::size_t count_pytorch_frees(int ordinal) {
  const nb::object torch = nb::module_::import_("sys").attr("modules").attr("get")("torch");
  if (torch.is_none() || !nb::cast<bool>(torch.attr("cuda").attr("is_initialized")())) return 0;
  const nb::object statistics = torch.attr("cuda").attr("memory_stats_as_nested_dict")(ordinal);
  return nb::cast<std::size_t>(statistics["allocation"]["all"]["freed"]);
}

/// One call: what Tenure compares and retains, and the objects that the function gets.
class Call {
 public:
  /// `queue` is the native stream that the call is for, if it is for one.
  Call(nb::handle function, const nb::args& given, Operands& operands, const Device& device,
       std::optional<void*> queue)
      : function_(function),
        identity_(identity_of(function)),
        ordinal_(device.place().ordinal),
        queue_(queue) {
    for (const nb::handle each : given) add(each, operands);
    arguments_.push_back({.value = description_.data(),
                          .size = description_.size(),
                          .dtype = dtype::uint8,
                          .form = Parameter::Form::value});
  }

  template <class Target>
  std::conditional_t<std::same_as<Target, Stream>, void, Node> submit(const Target& target) try {
    return without_gil([&] {
      return invoke_bound(
          target, {.identity = identity_, .call = run, .context = this, .is_interpreted = true},
          arguments_);
    });
  } catch (const Raised&) {
    std::rethrow_exception(raised_);
  }

 private:
  /// Stands for `raised_` in code that does not have the GIL.
  struct Raised : std::exception {};

  void add(nb::handle given, Operands& operands) {
    const auto [object, mode] = without_mode(given);
    if (nb::isinstance<Owned<Held>>(object)) {
      const auto& owned = nb::cast<const Owned<Held>&>(object);
      arguments_.push_back(backend::handle_argument(owned, nullptr));
      objects_.append(nb::handle(address_of_value(owned)->get()));
      description_ += "handle;";
      return;
    }
    objects_.append(object);
    if (!is_tensor(object)) return add_value(object);
    const Tensor& tensor = tensors_.emplace_back(operands.tensor(object));
    arguments_.emplace_back(tenure::detail::strided_argument(tensor)).mode = mode;
    if (mode == tenure::detail::Mode::writes) operands.will_write(object);
    description_ += text("{} {} {};", to_string(tensor.dtype()), to_string(tensor.shape()),
                         to_string(tensor.strides()));
  }

  void add_value(nb::handle value) {
    if (PyTuple_CheckExact(value.ptr())) {
      description_ += '(';
      for (const nb::handle item : value) add_value(item);
      description_ += ')';
      return;
    }
    if (!value.is_none() && !nb::isinstance<nb::str>(value) && !nb::isinstance<nb::bytes>(value) &&
        !is_plain_number(value) &&
        !nb::isinstance(value, nb::module_::import_("numbers").attr("Number"))) {
      detail::refuse_type("invoke: a batch cannot compare %R; wrap it with tenure.own",
                          value.ptr());
    }
    description_ += nb::repr(value).c_str();
    description_ += ';';
  }

  static void run(void* context, void* stream, void* const* /*values*/) {
    Call& call = *static_cast<Call*>(context);
    const PyGILState_STATE state = detail::call(PyGILState_Ensure);
    const bool succeeded = call.call_function(stream);
    detail::call(PyGILState_Release, state);
    if (!succeeded) throw Raised();
  }

  bool call_function(void* stream) noexcept {
    // After a failed capture the function is called again, but not if the user has pressed Ctrl-C.
    if (interrupted_) return false;
    try {
      const bool is_captured = queue_ != stream;
      const std::size_t frees = is_captured ? count_pytorch_frees(ordinal_) : 0;
      function_(reinterpret_cast<std::uintptr_t>(stream), *objects_);
      if (is_captured && count_pytorch_frees(ordinal_) != frees) {
        throw UsageError(
            "invoke: the function uses a temporary tensor of PyTorch's, which a graph cannot keep; "
            "pass the memory as an argument");
      }
      return true;
    } catch (const nb::python_error& error) {
      interrupted_ = !error.matches(PyExc_Exception);
      raised_ = std::current_exception();
    } catch (const std::exception&) {
      raised_ = std::current_exception();
    }
    return false;
  }

  nb::handle function_;
  std::uintptr_t identity_;
  int ordinal_;
  std::optional<void*> queue_;
  nb::list objects_;
  std::vector<backend::Argument> arguments_;
  // What the arguments point at. The description has all that their bytes do not say.
  std::string description_;
  std::deque<Tensor> tensors_;

  std::exception_ptr raised_;
  bool interrupted_ = false;
};

}  // namespace

void bind_invoke(nb::module_& /*module*/) {
  bound_class<Stream>().def(
      "invoke",
      [](const Stream& self, nb::handle function, const nb::args& arguments) {
        Operands operands(self);
        void* queue = backend::Handles::get(self, "invoke").queue();
        Call(function, arguments, operands, self.device(), queue).submit(self);
        operands.note_writes();
      },
      "function"_a, "arguments"_a, doc::invoke);
  bound_class<GraphPosition>().def(
      "invoke",
      [](const GraphPosition& self, nb::handle function, const nb::args& arguments) {
        Operands operands(any_stream);
        return Call(function, arguments, operands, self.device(), {}).submit(self);
      },
      "function"_a, "arguments"_a, doc::graph_invoke);
}

}  // namespace tenure::python
