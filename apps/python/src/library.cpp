/// Loaded code: libraries, what their kernels tell, how those are pickled, and tensor maps.
#include "docstrings/library.hpp"
#include "api.hpp"

import tenure.compile;

namespace tenure::python {
namespace {

using CodeObject = nb::pointer_and_handle<Compiled>;
using Text = std::optional<std::string_view>;

nb::handle attributes_type;

/// What a library was loaded from, for pickling its kernels. The library holds it, so a kernel
/// finds it by its kind. It cannot hold the `Code`, which holds the library.
class Image final : public Owner {
 public:
  Image(CodeObject code, const Library& library)
      : Owner(kind()),
        bytes_(code.p->bytes().begin(), code.p->bytes().end()),
        types_(backend::types_of(*code.p)),
        code_(hold(nb::weakref(code.h))),
        library_(library.native()) {}

  /// The image that `handle` depends on, or null if there is none.
  static Image* of(const Handle& handle) {
    try {
      return handle.native<Image*>(kind().name());
    } catch (const UsageError&) {
      return nullptr;
    }
  }

  /// The nearest image may be that of another library, which the kernel was told to keep alive.
  [[nodiscard]] bool has(const Kernel& kernel) const {
    const Library library = Library::borrow(kernel.device(), library_);
    return std::ranges::binary_search(library.kernel_names(), kernel.name()) &&
           library.kernel(kernel.name()).native() == kernel.native();
  }

  /// Returns the same `Code` for as long as that object lives, so that kernels which are pickled
  /// together are loaded together, and still share their variables.
  nb::object code() {
    nb::object found = nb::handle(code_.get())();
    if (!found.is_none()) return found;
    std::string types = without_gil(types_);
    found = nb::handle(code_.get())();  // Another thread may have made it meanwhile.
    if (!found.is_none()) return found;
    found = nb::cast(Compiled{backend::code_with_types(bytes_, std::move(types), {})});
    code_ = hold(nb::weakref(found));
    return found;
  }

  void* native() override { return this; }

 private:
  static Kind kind() {
    static const Kind kind("python.image");
    return kind;
  }

  std::vector<std::byte> bytes_;
  std::function<std::string()> types_;
  Held code_;
  void* library_;
};

Library load(CodeObject code, const Device& device = {}) {
  Library library = without_gil([&] { return code.p->library(device); });
  if (Image::of(library) == nullptr) library.keep_alive(make_owner<Image>(code, library));
  return library;
}

Kernel with_signature(const Kernel& kernel, Text signature) {
  return signature ? kernel.typed(Signature::parse(*signature)) : kernel;
}

nb::object variable(const Library& library, std::string_view name, nb::handle dtype) {
  const DType type = to_dtype(dtype);
  const Buffer bytes = without_gil([&] { return library.global(name); });
  return TensorObject::make(
      bytes.view(static_cast<std::int64_t>(bytes.size()), dtype::uint8).reinterpret(type));
}

/// Spells a parameter as `Signature::parse` reads it.
std::string spell(const Parameter& parameter) {
  const bool known = parameter.dtype.bits != 0;
  if (parameter.form == Parameter::Form::value) {
    return known ? to_string(parameter.dtype) : text("byte[{}]", parameter.size);
  }
  const bool aligned_more =
      8 * parameter.alignment > std::max<std::size_t>(parameter.dtype.bits, 8);
  const std::string element = (aligned_more ? text("alignas({}) ", parameter.alignment) : "") +
                              (parameter.writes ? "" : "const ") +
                              (known ? to_string(parameter.dtype) : "void");
  if (parameter.form == Parameter::Form::pointer) return element + "*";
  return text("Strided<{}, {}>", element, parameter.size / (2 * sizeof(std::int64_t)));
}

std::optional<std::string> spell_all(const Signature* signature) {
  if (signature == nullptr) return {};
  std::string all;
  for (std::size_t index = 0; index < signature->size(); ++index) {
    all += (index == 0 ? "" : ", ") + spell((*signature)[index]);
  }
  return all;
}

std::optional<std::string> signature_of(const Kernel& kernel) {
  return spell_all(kernel.signature());
}

std::optional<std::string> inferred_signature_of(const Kernel& kernel) {
  return spell_all(kernel.inferred_signature());
}

nb::tuple kernel_state(const Kernel& self) {
  Image* image = Image::of(self);
  if (image == nullptr || !without_gil([&] { return image->has(self); })) {
    throw UsageError(text(
        "pickle kernel '{}': its code is unknown; get it from a Code or Device.load", self.name()));
  }
  return nb::make_tuple(image->code(), self.device(), self.name(), signature_of(self),
                        inferred_signature_of(self));
}

void restore_kernel(Kernel* self, nb::handle state) {
  const nb::object code = state[0];
  const Library library = load({&nb::cast<Compiled&>(code), code}, nb::cast<Device>(state[1]));
  const auto name = nb::cast<std::string>(state[2]);
  const auto signature = nb::cast<std::optional<std::string>>(state[3]);
  const Kernel plain = without_gil([&] { return library.kernel(name); });
  // In the first release's pickles the code has no types, and only this text gives them.
  if (plain.inferred_signature() == nullptr && nb::len(state) > 4 && !state[4].is_none()) {
    backend::Handles::get(plain, "unpickle a kernel")
        .assume(Signature::parse(nb::cast<std::string>(state[4])));
  }
  ::new (self) Kernel(with_signature(plain, signature));
}

void bind_kernel(nb::module_& module) {
  attributes_type =
      add_record(module, "KernelAttributes",
                 "The resources that a kernel's machine code needs, from `Kernel.attributes`.");
  bound_class<Kernel>()
      .def_static(
          "borrow",
          [](const Device& device, std::uintptr_t function, nb::handle owner) {
            const Handle kept = to_handle(owner);
            return without_gil([&] { return Kernel::borrow(device, to_pointer(function), kept); });
          },
          "device"_a, "function"_a, nb::kw_only(), "owner"_a = nb::none(), doc::kernel_borrow)
      .def_prop_ro(
          "signature", signature_of,
          "The signature that `typed` or `strict` has stated, with dtypes' names, or `None`.")
      .def_prop_ro("inferred_signature", inferred_signature_of,
                   "The signature in the kernel's source, or `None` unless Tenure compiled it from "
                   "CUDA C++.")
      .def(
          "attributes",
          [](const Kernel& self) {
            const KernelAttributes all = without_gil([&] { return self.attributes(); });
            return attributes_type("registers"_a = all.registers, "local_bytes"_a = all.local_bytes,
                                   "static_shared_bytes"_a = all.static_shared_bytes,
                                   "constant_bytes"_a = all.constant_bytes,
                                   "max_block_threads"_a = all.max_block_threads,
                                   "architecture"_a = all.architecture);
          },
          doc::attributes)
      .def("blocks_per_multiprocessor", &Kernel::blocks_per_multiprocessor, "block_threads"_a,
           "shared_bytes"_a = 0, NoGil(), doc::blocks_per_multiprocessor)
      .def(
          "full_occupancy",
          [](const Kernel& self, std::size_t shared_bytes) {
            const LaunchOptions best =
                without_gil([&] { return self.full_occupancy(shared_bytes); });
            return nb::make_tuple(best.grid.x, best.block.x);
          },
          "shared_bytes"_a = 0, doc::full_occupancy)
      .def("__getstate__", kernel_state)
      .def("__setstate__", restore_kernel)
      .def("__repr__", [](nb::pointer_and_handle<Kernel> self) {
        const std::optional<std::string> signature = signature_of(*self.p);
        return describe(self.h,
                        text("{}{} on {}", self.p->name(), signature ? "(" + *signature + ")" : "",
                             to_string(self.p->device().place())));
      });
  make_copyable(nb::type<Kernel>());
}

void bind_tensor_map(nb::module_& module) {
  tensor_map_type =
      nb::class_<TensorMap, Handle>(module, "TensorMap", doc::tensor_map)
          .def(
              "__init__",
              [](TensorMap* self, const Device& device, nb::handle object, nb::handle box,
                 nb::handle steps, int swizzle_bytes, int l2_fetch_bytes, bool fill_with_nan) {
                const TensorMapOptions options{.box = to_dims(box),
                                               .steps = steps.is_none() ? Dims() : to_dims(steps),
                                               .swizzle_bytes = swizzle_bytes,
                                               .l2_fetch_bytes = l2_fetch_bytes,
                                               .fill_with_nan = fill_with_nan};
                const Tensor tensor = Operands(any_stream).tensor(object);
                without_gil([&] { ::new (self) TensorMap(device, tensor, options); });
              },
              "device"_a, "tensor"_a, nb::kw_only(), "box"_a, "steps"_a = nb::none(),
              "swizzle_bytes"_a = 0, "l2_fetch_bytes"_a = 0, "fill_with_nan"_a = false,
              doc::tensor_map_init)
          .def_prop_ro(
              "tensor",
              [](const TensorMap& self) { return TensorObject::make(Tensor(self.tensor())); },
              "The tensor that the map describes.")
          .def("__repr__", [](nb::pointer_and_handle<TensorMap> self) {
            const Tensor& tensor = self.p->tensor();
            return describe(self.h,
                            text("of {} {}", to_string(tensor.dtype()), to_string(tensor.shape())));
          });
}

}  // namespace

void bind_library(nb::module_& module) {
  nb::class_<Library, Handle>(module, "Library", doc::library)
      .def_static(
          "borrow",
          [](const Device& device, std::uintptr_t native) {
            return Library::borrow(device, to_pointer(native));
          },
          "device"_a, "native"_a, NoGil(), doc::library_borrow)
      .def_static(
          "adopt",
          [](const Device& device, std::uintptr_t native) {
            return Library::adopt(device, to_pointer(native));
          },
          "device"_a, "native"_a, NoGil(), doc::library_adopt)
      .def(
          "kernel",
          [](const Library& self, std::string_view name, Text signature) {
            return with_signature(self.kernel(name), signature);
          },
          "name"_a, "signature"_a = nb::none(), NoGil(), doc::kernel)
      .def("kernel_names", &Library::kernel_names, NoGil(), doc::library_kernel_names)
      .def("variable", variable, "name"_a, "dtype"_a = "uint8", doc::variable);

  bound_class<Device>().def(
      "load",
      [](const Device& self, nb::handle image) {
        const nb::object code = nb::cast(read_code(image, self));
        return load({nb::inst_ptr<Compiled>(code), code});
      },
      "image"_a, doc::load);

  bound_class<Compiled>()
      .def(
          "library",
          [](CodeObject self, nb::handle device) { return load(self, device_or_none(device)); },
          "device"_a = nb::none(), doc::code_library)
      .def(
          "kernel",
          [](CodeObject self, std::string_view name, Text signature) {
            const Kernel kernel =
                without_gil([&] { return self.p->kernel(self.p->symbol_of(name)); });
            (void)load(self);
            return with_signature(kernel, signature);
          },
          "name"_a, "signature"_a = nb::none(), doc::kernel)
      .def(
          "variable",
          [](CodeObject self, std::string_view name, nb::handle dtype) {
            return variable(load(self), self.p->symbol_of(name), dtype);
          },
          "name"_a, "dtype"_a = "uint8", doc::variable);

  bind_kernel(module);
  bind_tensor_map(module);
}

}  // namespace tenure::python
