/// Python's values as the arguments of a command, and the tensors that the command writes.
#include "modules/support/names.hpp"
// Last, since it imports.
#include "api.hpp"

namespace tenure::python {
namespace {

using tenure::detail::Mode;

/// A `tenure.Argument`, which _arguments.py defines.
struct Wrapper {
  enum class How : std::uint8_t { strided, address_of, unmanaged, reads, writes, as_is };

  /// Reads a `tenure.Argument`. The result is empty for any other object.
  static std::optional<Wrapper> of(nb::handle object) {
    static constexpr std::array names{"strided", "address_of", "unmanaged",
                                      "reads",   "writes",     "as_is"};
    if (!object.type().is(type)) return {};
    const nb::object name = object.attr(how_name);
    return Wrapper{static_cast<How>(choose("an Argument", nb::cast<std::string_view>(name), names)),
                   object.attr(value_name)};
  }

  [[nodiscard]] Mode mode() const noexcept {
    return how == How::reads ? Mode::reads : how == How::writes ? Mode::writes : Mode::unknown;
  }

  How how;
  /// A borrowed reference, which the `Argument` holds.
  nb::handle value;

  static inline nb::handle type;
  static inline nb::handle how_name;
  static inline nb::handle value_name;
};

/// Adds an `int` or a `float` that plainly fits a parameter of 32 bits, as most do.
bool add_usual_number(Arguments& list, PyObject* value, const Parameter& parameter) {
  if (parameter.form != Parameter::Form::value) return false;
  if (PyLong_CheckExact(value) && parameter.dtype == dtype::int32) {
    int overflow = 0;
    const long long whole = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow != 0 || !std::in_range<std::int32_t>(whole)) return false;
    list.add(static_cast<std::int32_t>(whole));
    return true;
  }
  if (!PyFloat_CheckExact(value) || parameter.dtype != dtype::float32) return false;
  const double real = PyFloat_AsDouble(value);
  if (!(std::abs(real) <= std::numeric_limits<float>::max())) return false;
  list.add(static_cast<float>(real));
  return true;
}

/// `mode` is what an enclosing `reads` or `writes` has said.
void add_argument(Arguments& list, nb::handle value, const Parameter* parameter, Mode mode,
                  Operands& operands) {
  const auto take = [&](nb::handle object, bool as_pointer = false) {
    Tensor tensor = as_pointer ? operands.pointer(object) : operands.tensor(object);
    if (is_known_write(mode, parameter)) operands.will_write(object);
    return tensor;
  };
  if (parameter != nullptr && add_usual_number(list, value.ptr(), *parameter)) return;
  if (value.is_none()) {
    list.add(nullptr);
  } else if (is_tensor(value)) {
    if (parameter != nullptr && parameter->form == Parameter::Form::strided) {
      list.add(strided(take(value)));
    } else {
      list.add(take(value, true));
    }
  } else if (value.type().is(tensor_map_type)) {
    list.add(nb::cast<const TensorMap&>(value));
  } else if (value.type().is(condition_type)) {
    list.add(nb::cast<Condition>(value));
  } else if (const std::optional<Wrapper> wrapper = Wrapper::of(value); !wrapper) {
    convert_value(value, parameter, [&](std::span<const std::byte> bytes, DType dtype) {
      list.add_bytes(bytes, dtype);
    });
  } else if (wrapper->how == Wrapper::How::strided) {
    list.add(strided(take(wrapper->value)));
  } else if (wrapper->how == Wrapper::How::address_of) {
    list.add(address_of(take(wrapper->value)));
  } else if (wrapper->how == Wrapper::How::unmanaged) {
    list.add(unmanaged(to_pointer(nb::cast<std::uintptr_t>(wrapper->value))));
  } else if (wrapper->how == Wrapper::How::as_is) {
    if (is_plain_number(wrapper->value)) {
      throw UsageError("a Python number has no size for as_is; pass one such as numpy.int32(x)");
    }
    // Without its dtype, the parameter converts nothing.
    const Parameter untyped{.form = parameter != nullptr ? parameter->form : Parameter::Form::value,
                            .writes = parameter != nullptr && parameter->writes};
    add_argument(list, wrapper->value, &untyped, mode, operands);
    tenure::detail::mark_last_as_is(list);
  } else {
    const Mode outermost = mode != Mode::unknown ? mode : wrapper->mode();
    add_argument(list, wrapper->value, parameter, outermost, operands);
    mark_last(list, outermost);
  }
}

}  // namespace

bool is_tensor(nb::handle value) {
  if (PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr())) return false;
  return detail::producer_of(value.ptr()).offers_tensor(value.ptr());
}

bool is_known_write(Mode mode, const Parameter* parameter) noexcept {
  return mode == Mode::unknown ? parameter != nullptr && parameter->writes : mode == Mode::writes;
}

nb::handle unwrapped(nb::handle object) {
  while (const std::optional<Wrapper> wrapper = Wrapper::of(object)) object = wrapper->value;
  return object;
}

std::pair<nb::handle, Mode> without_mode(nb::handle object) {
  const std::optional<Wrapper> wrapper = Wrapper::of(object);
  if (!wrapper || wrapper->mode() == Mode::unknown) return {object, Mode::unknown};
  return {wrapper->value, wrapper->mode()};
}

void add_argument(Arguments& list, nb::handle value, const Parameter* parameter,
                  Operands& operands) {
  add_argument(list, value, parameter, Mode::unknown, operands);
}

const Parameter* parameter_for(const Kernel& kernel, std::size_t index) {
  const auto& parameters = backend::Handles::get(kernel, "launch").description().parameters;
  return index < parameters.size() ? &parameters[index] : nullptr;
}

void add_arguments(Arguments& list, const Kernel& kernel, std::span<PyObject* const> values,
                   Operands& operands) {
  const auto& code = backend::Handles::get(kernel, "launch").description();
  if (code.parameter_sizes.size() != values.size()) {
    throw UsageError(text("launch '{}': it takes {} arguments, but {} were given",
                          support::source_name(code.name), code.parameter_sizes.size(),
                          values.size()));
  }
  for (std::size_t index = 0; index < values.size(); ++index) {
    try {
      add_argument(list, values[index], code.parameter(index), operands);
    } catch (const UsageError& error) {
      throw UsageError(text("launch '{}': argument {}: {}", support::source_name(code.name), index,
                            error.what()));
    }
  }
}

Operands::Operands(const Stream& stream, Last last, detail::Framework current_in)
    : stream_(stream), last_(last), loan_(stream, current_in) {}

Tensor Operands::tensor(nb::handle object) {
  if (TensorObject* own = TensorObject::of(object)) return own->for_use_on(stream_);
  return last_ == Last::yes ? to_tensor(object.ptr(), stream_) : loan_.take(object.ptr());
}

Tensor Operands::pointer(nb::handle object) {
  const bool is_lent = last_ == Last::no && TensorObject::of(object) == nullptr;
  return is_lent ? loan_.take_pointer(object.ptr()) : tensor(object);
}

Handle Operands::retained(nb::handle object, Mode mode) {
  if (object.is_none()) return {};
  const auto one = [&](nb::handle each) -> Handle {
    if (nb::isinstance<Handle>(each)) return nb::cast<Handle>(each);
    if (const auto [inner, said] = without_mode(each); said != Mode::unknown) {
      if (!is_tensor(inner)) return tenure::detail::Marked<Handle>{retained(inner, said), said};
      if (said == Mode::writes) will_write(inner);
      return tenure::detail::Marked<Tensor>{tensor(inner), said};
    }
    if (!is_tensor(each) && !PyCapsule_CheckExact(each.ptr())) {
      detail::refuse_type("retain: %R is neither a tensor nor a Handle; pass tenure.own(it)",
                          each.ptr());
    }
    if (mode == Mode::writes) will_write(each);
    return tensor(each);
  };
  if (!nb::isinstance<nb::list>(object) && !nb::isinstance<nb::tuple>(object)) return one(object);
  std::vector<Handle> members;
  for (const nb::handle member : nb::tuple(object)) members.push_back(one(member));
  return Group(std::move(members));
}

void Operands::will_write(nb::handle object) {
  PyObject* tensor = object.ptr();
  if (const TensorObject* own = TensorObject::of(object)) {
    tensor = detail::torch::Storage::tensor_of(own->tensor.owner());
  } else if (detail::producer_of(tensor).framework != detail::Framework::torch) {
    return;
  }
  if (tensor != nullptr) written_.push_back(nb::borrow(tensor));
}

void Operands::note_writes() {
  for (const nb::object& tensor : written_) detail::torch::note_write(tensor.ptr());
  written_.clear();
}

void bind_arguments(nb::module_& /*module*/) {
  Wrapper::type = nb::object(nb::module_::import_("tenure._arguments").attr("Argument")).release();
  Wrapper::how_name = PyUnicode_InternFromString("_how");
  Wrapper::value_name = PyUnicode_InternFromString("_value");
}

}  // namespace tenure::python
