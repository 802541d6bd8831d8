/// Code that is compiled or loaded at run time, and its kernels.
module;
#include <tenure/tenure.h>

#include <cstddef>
#include <string>
#include <vector>
module tenure.c;

import :object;

using namespace tenure;
using namespace tenure::c;

namespace {

Strings strings_of(const char* const* list) {
  Strings all;
  for (; list != nullptr && *list != nullptr; ++list) all.emplace_back(*list);
  return all;
}

Kernel typed(const Kernel& kernel, const char* signature) {
  return signature != nullptr ? kernel.typed(Signature::parse(signature)) : kernel;
}

}  // namespace

extern "C" {

tenure_status tenure_compile(tenure_handle device, const char* source,
                             const tenure_compile_options* options, tenure_handle* code) {
  return produce(code, [&] {
    const tenure_compile_options chosen =
        read(options, offsetof(tenure_compile_options, early_start));
    const Target target = chosen.architecture == nullptr ? Target(get<Device>(device, "device"))
                          : device == nullptr
                              ? Target(chosen.architecture)
                              : Target(get<Device>(device, "device"), chosen.architecture);
    return compile(
        Source::cuda(given(source, "source"), chosen.name != nullptr ? chosen.name : "source.cu"),
        {.target = target,
         .names = strings_of(chosen.names),
         .defines = strings_of(chosen.defines),
         .include_paths = strings_of(chosen.include_paths),
         .early_start = chosen.early_start != 0,
         .flags = strings_of(chosen.flags)});
  });
}

tenure_status tenure_code_from_bytes(tenure_handle device, const void* bytes, size_t size,
                                     tenure_handle* code) {
  return produce(code, [&] {
    return Code::from_bytes({static_cast<const std::byte*>(given(bytes, "bytes")), size},
                            get<Device>(device, "device"));
  });
}

tenure_status tenure_global(tenure_handle code, const char* name, tenure_handle* buffer) {
  return produce(buffer, [&] { return get<Code>(code, "code").global(given(name, "name")); });
}

tenure_status tenure_kernel(tenure_handle code, const char* name, const char* signature,
                            tenure_handle* kernel) {
  return produce(kernel, [&] {
    return typed(get<Code>(code, "code").kernel(given(name, "name")), signature);
  });
}

tenure_status tenure_kernel_borrow(tenure_handle device, void* function, const char* signature,
                                   tenure_handle* kernel) {
  return produce(kernel, [&] {
    require_outside_callback("borrow a kernel");
    return typed(Kernel::borrow(get<Device>(device, "device"), given(function, "function")),
                 signature);
  });
}
}
