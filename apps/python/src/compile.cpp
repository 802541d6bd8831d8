/// Source to code, and the cache.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "api.hpp"
#include "docstrings/compile.hpp"
#include "sys_path.hpp"

import tenure.compile;

namespace tenure::python {
namespace {

using Words = std::vector<std::string>;

constexpr std::array format_names{"cubin", "ptx", "ltoir", "fatbin", "object", "archive"};
static_assert(format_names.size() == static_cast<std::size_t>(Format::archive) + 1);

nb::handle compiler_type;
nb::handle cache_options_type;
nb::handle cache_statistics_type;

Format to_format(std::string_view name) {
  return static_cast<Format>(choose("option format", name, std::span(format_names).first(3)));
}

const char* format_of(const Compiled& code) {
  return format_names.at(static_cast<std::size_t>(code.format()));
}

Target to_target(nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string_view>(object);
  if (const Device device = try_device(object)) return device;
  if (std::pair<nb::object, std::string> both; nb::try_cast(object, both)) {
    if (const Device device = try_device(both.first)) return {device, both.second};
  }
  throw nb::type_error(
      "compile: the target must be a Device or torch.device, a name such as 'sm_90', or both");
}

Source to_source(nb::handle object, std::optional<std::string_view> language, nb::handle filename) {
  Source source;
  if (is_path_like(object)) {
    const std::string path = to_path(object);
    if (language)
      throw UsageError("compile: a file's extension gives its language; leave that out");
    source = without_gil([&] { return Source::file(path); });
  } else {
    constexpr std::array languages{"cuda", "nvvm", "ptx"};
    constexpr std::array names{"source.cu", "source.ll", "source.ptx"};
    const std::size_t which = choose("compile: the language", language.value_or("cuda"), languages);
    source = {static_cast<Language>(which), to_bytes(object), names.at(which)};
  }
  if (!filename.is_none()) source.name = to_path(filename);
  return source;
}

/// The items of an option. One string would be taken for a list of letters.
nb::list items_of(nb::handle object, const char* option) {
  if (nb::isinstance<nb::str>(object) || nb::isinstance<nb::bytes>(object) ||
      !nb::isinstance<nb::iterable>(object)) {
    throw nb::type_error(
        text("{} must be a list, not {}", option, nb::repr(object).c_str()).c_str());
  }
  return nb::list(object);
}

Words to_defines(nb::handle object) {
  const bool mapping = nb::hasattr(object, "keys");
  Words defines;
  for (const nb::handle name : items_of(object, "compile: defines")) {
    if (!nb::isinstance<nb::str>(name)) {
      detail::refuse_type("compile: a name in defines must be a str, not %R", name.ptr());
    }
    std::string& define = defines.emplace_back(to_bytes(name));
    const nb::object value = mapping ? nb::object(object[name]) : nb::none();
    if (value.is_none()) continue;
    // "True" would be an unknown name, which `#if` silently takes for zero.
    const std::string spelt = to_bytes(nb::str(value));
    const bool truth = !nb::isinstance<nb::str>(value) && (spelt == "True" || spelt == "False");
    define += "=" + (!truth ? spelt : spelt == "True" ? "1" : "0");
  }
  return defines;
}

Compiled compile_source(nb::handle source, nb::handle target,
                        std::optional<std::string_view> language, nb::handle filename,
                        std::string_view format, bool relocatable, Words names, nb::handle defines,
                        nb::handle include_paths, const std::map<std::string, std::string>& headers,
                        std::string standard, bool precompile_headers, bool debug, bool line_info,
                        std::optional<bool> optimize, bool fast_math, bool fma, int max_registers,
                        bool early_start, Words flags, bool cache) {
  CompileOptions options{.target = to_target(target),
                         .format = to_format(format),
                         .relocatable = relocatable,
                         .names = std::move(names),
                         .defines = to_defines(defines),
                         .standard = std::move(standard),
                         .precompile_headers = precompile_headers,
                         .debug = debug,
                         .line_info = line_info,
                         .optimize = optimize,
                         .fast_math = fast_math,
                         .fma = fma,
                         .max_registers = max_registers,
                         .early_start = early_start,
                         .flags = std::move(flags),
                         .cache = cache};
  for (const nb::handle path : items_of(include_paths, "compile: include_paths")) {
    options.include_paths.push_back(to_path(path));
  }
  for (const auto& [header, contents] : headers) options.headers.push_back({header, contents});
  const Source input = to_source(source, language, filename);
  share_sys_path();
  Compiled code{without_gil([&] { return compile(input, options); }), options.target.device};
  for (const std::string& name : options.names) code.symbols[name] = code.symbol(name);
  code.messages = code.log();
  return code;
}

Compiled link_code(nb::handle inputs, nb::handle target, std::string_view format, bool debug,
                   bool line_info, std::optional<bool> optimize, bool fast_math, bool fma,
                   int max_registers, Words flags, bool cache) {
  const CompileOptions options{.target = to_target(target),
                               .format = to_format(format),
                               .debug = debug,
                               .line_info = line_info,
                               .optimize = optimize,
                               .fast_math = fast_math,
                               .fma = fma,
                               .max_registers = max_registers,
                               .flags = std::move(flags),
                               .cache = cache};
  std::vector<Code> parts;
  decltype(Compiled::symbols) symbols;
  for (const nb::handle input : items_of(inputs, "link: the inputs")) {
    if (!nb::isinstance<Compiled>(input) && !is_path_like(input)) {
      detail::refuse_type("link: an input must be a Code or a pathlib.Path, not %R", input.ptr());
    }
    Compiled part = is_path_like(input) ? read_code(input, {}) : nb::cast<const Compiled&>(input);
    symbols.merge(part.symbols);
    parts.push_back(part);
  }
  share_sys_path();
  Compiled code{without_gil([&] { return tenure::link(parts, options); }), options.target.device,
                std::move(symbols)};
  code.messages = code.log();
  return code;
}

Compiled read_file(nb::handle file, const Device& device) {
  const std::string path = to_path(file);
  return {without_gil([&] { return Code::from_file(path, device); }), device};
}

nb::bytes bytes_of(const Compiled& code) {
  return nb::bytes(code.bytes().data(), code.bytes().size());
}

void bind_code(nb::module_& module) {
  nb::class_<Compiled, Handle> code(module, "Code", doc::code, nb::is_weak_referenceable());
  code.def_static(
          "from_bytes",
          [](nb::handle image, nb::handle device) {
            return read_code(image, device_or_none(device));
          },
          "image"_a, "device"_a = nb::none(), doc::from_bytes)
      .def_static(
          "from_file",
          [](nb::handle path, nb::handle device) {
            return read_file(path, device_or_none(device));
          },
          "path"_a, "device"_a = nb::none(), doc::from_file)
      .def(
          "save",
          [](const Compiled& self, nb::handle file) {
            const std::string path = to_path(file);
            without_gil([&] { self.save(path); });
          },
          "path"_a, doc::save)
      .def_prop_ro("format", format_of,
                   "The format: 'cubin', 'ptx', 'ltoir', 'fatbin', 'object' or 'archive'.")
      .def_prop_ro(
          "log", [](const Compiled& self) { return from_text(self.messages); },
          "The compiler's warnings, also after a cache hit.")
      .def("symbol", &Compiled::symbol_of, "name"_a, doc::symbol)
      .def(
          "kernel_names", [](const Compiled& self) { return self.kernel_names(); }, NoGil(),
          doc::kernel_names)
      .def("__bytes__", bytes_of)
      .def("__getstate__",
           [](const Compiled& self) {
             return nb::make_tuple(bytes_of(self), self.device ? nb::cast(self.device) : nb::none(),
                                   self.symbols, from_text(self.messages),
                                   without_gil(backend::types_of(self)));
           })
      .def("__setstate__",
           [](Compiled* self, nb::handle state) {
             const std::string bytes = to_bytes(state[0]);
             const Device device = device_or_none(state[1]);
             // The first release's pickles have no types.
             std::string types = nb::len(state) > 4 ? to_bytes(state[4]) : "";
             Compiled read{backend::code_with_types(std::as_bytes(std::span(bytes)),
                                                    std::move(types), device),
                           device};
             read.symbols = nb::cast<decltype(read.symbols)>(state[2]);
             read.messages = to_bytes(state[3]);
             ::new (self) Compiled(std::move(read));
           })
      .def("__repr__", [](nb::pointer_and_handle<Compiled> self) {
        return describe(self.h, text("{}, {} bytes", format_of(*self.p), self.p->bytes().size()));
      });
  make_copyable(code);
}

void bind_cache(nb::module_& module) {
  cache_options_type = add_record(module, "CacheOptions",
                                  "The settings of the compile cache, from `cache_options`.");
  cache_statistics_type = add_record(
      module, "CacheStatistics",
      "What the compile cache has done in this process and holds, from `cache_statistics`.");
  module.def(
      "cache_options",
      [] {
        const CacheOptions all = without_gil(cache_options);
        return cache_options_type("enabled"_a = all.enabled, "folder"_a = from_path(all.folder),
                                  "disk_bytes"_a = all.disk_bytes,
                                  "memory_bytes"_a = all.memory_bytes);
      },
      doc::cache_options);
  module.def(
      "set_cache_options",
      [](std::optional<bool> enabled, nb::handle folder, std::optional<std::size_t> disk_bytes,
         std::optional<std::size_t> memory_bytes) {
        const CacheOptions old = without_gil(cache_options);
        const CacheOptions options{.enabled = enabled.value_or(old.enabled),
                                   .folder = folder.is_none() ? old.folder : to_path(folder),
                                   .disk_bytes = disk_bytes.value_or(old.disk_bytes),
                                   .memory_bytes = memory_bytes.value_or(old.memory_bytes)};
        without_gil([&] { set_cache_options(options); });
      },
      nb::kw_only(), "enabled"_a = nb::none(), "folder"_a = nb::none(), "disk_bytes"_a = nb::none(),
      "memory_bytes"_a = nb::none(), doc::set_cache_options);
  module.def(
      "cache_statistics",
      [] {
        const CacheStatistics all = without_gil(cache_statistics);
        return cache_statistics_type("memory_hits"_a = all.memory_hits,
                                     "disk_hits"_a = all.disk_hits, "misses"_a = all.misses,
                                     "uncacheable"_a = all.uncacheable, "entries"_a = all.entries,
                                     "bytes"_a = all.bytes, "problem"_a = from_text(all.problem));
      },
      doc::cache_statistics);
  module.def("clear_cache", clear_cache, NoGil(), doc::clear_cache);
}

}  // namespace

Compiled read_code(nb::handle image, const Device& device) {
  if (is_path_like(image)) return read_file(image, device);
  const std::string bytes = to_bytes(image);
  if (nb::isinstance<nb::str>(image) && bytes.find(".version") == std::string::npos) {
    throw UsageError(
        "read code: a str must be PTX; give a file as a pathlib.Path, or compile source");
  }
  return {Code::from_bytes(std::as_bytes(std::span(bytes)), device), device};
}

void bind_compile(nb::module_& module) {
  bind_code(module);
  bind_cache(module);
  module.def("compile", compile_source, "source"_a, "target"_a, nb::kw_only(),
             "language"_a = nb::none(), "filename"_a = nb::none(), "format"_a = "cubin",
             "relocatable"_a = false, "names"_a = nb::tuple(), "defines"_a = nb::tuple(),
             "include_paths"_a = nb::tuple(), "headers"_a = nb::dict(), "standard"_a = "",
             "precompile_headers"_a = false, "debug"_a = false, "line_info"_a = false,
             "optimize"_a = nb::none(), "fast_math"_a = false, "fma"_a = true,
             "max_registers"_a = 0, "early_start"_a = false, "flags"_a = nb::tuple(),
             "cache"_a = true, doc::compile);
  module.def("link", link_code, "inputs"_a, "target"_a, nb::kw_only(), "format"_a = "cubin",
             "debug"_a = false, "line_info"_a = false, "optimize"_a = nb::none(),
             "fast_math"_a = false, "fma"_a = true, "max_registers"_a = 0, "flags"_a = nb::tuple(),
             "cache"_a = true, doc::link);

  compiler_type =
      add_record(module, "CompilerInfo", "One of NVIDIA's compiler libraries, from `compilers`.");
  module.def(
      "compilers",
      [] {
        share_sys_path();
        nb::list all;
        for (const CompilerInfo& each : without_gil(compilers)) {
          nb::list resources;
          for (const std::string& path : each.resources) resources.append(from_path(path));
          all.append(compiler_type("name"_a = each.name, "version"_a = each.version,
                                   "path"_a = from_path(each.path), "resources"_a = resources,
                                   "problem"_a = from_text(each.problem)));
        }
        return all;
      },
      doc::compilers);
}

}  // namespace tenure::python
