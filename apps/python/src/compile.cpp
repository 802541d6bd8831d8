/// Source to kernels.
#include "binding.hpp"

namespace tenure::python {

void bind_compile(nb::module_& module) {
  nb::class_<Code, Handle>(module, "Code")
      .def(
          "kernel",
          [](const Code& self, std::string_view name, std::optional<std::string_view> signature) {
            const Kernel kernel = without_gil([&] { return self.kernel(name); });
            return signature ? kernel.typed(parse_signature(*signature)) : kernel;
          },
          "name"_a, "signature"_a = nb::none())
      .def("__bytes__",
           [](const Code& self) { return nb::bytes(self.bytes().data(), self.bytes().size()); });

  module.def(
      "compile",
      [](const std::string& source, nb::handle target, const std::string& name) {
        if (!nb::isinstance<Device>(target) && !nb::isinstance<nb::str>(target)) {
          throw nb::type_error("compile: the target must be a Device, or a name such as 'sm_90'");
        }
        const CompileOptions options{.target = nb::isinstance<Device>(target)
                                                   ? Target(nb::cast<const Device&>(target))
                                                   : Target(nb::cast<const char*>(target))};
        return without_gil([&] { return compile(Source::cuda(source, name), options); });
      },
      "source"_a, "target"_a, nb::kw_only(), "name"_a = "source.cu");
}

}  // namespace tenure::python
