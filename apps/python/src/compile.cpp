/// Source to kernels.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"

namespace tenure::python {
namespace {

using Words = std::vector<std::string>;

Target to_target(nb::handle object) {
  if (nb::isinstance<Device>(object)) return nb::cast<const Device&>(object);
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string_view>(object);
  if (std::pair<Device, std::string_view> both; nb::try_cast(object, both)) {
    return {both.first, both.second};
  }
  throw nb::type_error("compile: the target must be a Device, a name such as 'sm_90', or both");
}

Code compile_cuda(std::string_view source, nb::handle target, std::string_view filename,
                  Words names, Words defines, Words include_paths,
                  const std::map<std::string, std::string>& headers, std::string standard,
                  bool precompile_headers, bool debug, bool line_info, std::optional<bool> optimize,
                  bool fast_math, bool fma, int max_registers, Words flags, bool cache) {
  CompileOptions options{.target = to_target(target),
                         .names = std::move(names),
                         .defines = std::move(defines),
                         .include_paths = std::move(include_paths),
                         .standard = std::move(standard),
                         .precompile_headers = precompile_headers,
                         .debug = debug,
                         .line_info = line_info,
                         .optimize = optimize,
                         .fast_math = fast_math,
                         .fma = fma,
                         .max_registers = max_registers,
                         .flags = std::move(flags),
                         .cache = cache};
  for (const auto& [header, contents] : headers) options.headers.push_back({header, contents});
  return without_gil([&] { return compile(Source::cuda(source, filename), options); });
}

}  // namespace

void bind_compile(nb::module_& module) {
  nb::class_<Code, Handle>(module, "Code")
      .def(
          "kernel",
          [](const Code& self, std::string_view name, std::optional<std::string_view> signature) {
            const Kernel kernel = without_gil([&] { return self.kernel(name); });
            return signature ? kernel.typed(Signature::parse(*signature)) : kernel;
          },
          "name"_a, "signature"_a = nb::none())
      .def_prop_ro("log",
                   [](const Code& self) {
                     const std::string_view log = self.log();
                     return nb::bytes(log.data(), log.size()).attr("decode")("utf-8", "replace");
                   })
      .def("__bytes__",
           [](const Code& self) { return nb::bytes(self.bytes().data(), self.bytes().size()); });

  module.def("compile", compile_cuda, "source"_a, "target"_a, nb::kw_only(),
             "filename"_a = "source.cu", "names"_a = nb::tuple(), "defines"_a = nb::tuple(),
             "include_paths"_a = nb::tuple(), "headers"_a = nb::dict(), "standard"_a = "",
             "precompile_headers"_a = false, "debug"_a = false, "line_info"_a = false,
             "optimize"_a = nb::none(), "fast_math"_a = false, "fma"_a = true,
             "max_registers"_a = 0, "flags"_a = nb::tuple(), "cache"_a = true);
}

}  // namespace tenure::python
