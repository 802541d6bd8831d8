/// Kernels: compiled at run time, or linked by nvcc into the program or a shared object.
module;
#include <link.h>
#include <tenure/tenure.h>

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include "modules/support/per_process.hpp"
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

using namespace tenure;
using namespace tenure::c;

namespace {

/// The program or a shared object, as the loader has mapped it.
struct Object {
  [[nodiscard]] bool has(std::uintptr_t address, std::size_t bytes) const {
    for (const Elf64_Phdr& segment : segments) {
      const std::uintptr_t offset = address - base - segment.p_vaddr;
      if (segment.p_type == PT_LOAD && offset < segment.p_memsz &&
          bytes <= segment.p_memsz - offset) {
        return true;
      }
    }
    return false;
  }
  [[nodiscard]] bool is_program() const { return path != nullptr && *path == '\0'; }

  /// Null if no object has the symbol.
  const char* path = nullptr;
  std::uintptr_t base = 0;
  std::span<const Elf64_Phdr> segments;
};

Object object_with(const void* symbol) {
  std::pair<const void*, Object> search{symbol, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* context) {
        auto& [wanted, found] = *static_cast<std::pair<const void*, Object>*>(context);
        const Object object{info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}};
        if (!object.has(reinterpret_cast<std::uintptr_t>(wanted), 1)) return 0;
        found = object;
        return 1;
      },
      &search);
  return search.second;
}

/// How many shared objects this process has unloaded so far.
std::uint64_t count_unloads() {
  std::uint64_t count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* result) {
        *static_cast<std::uint64_t*>(result) = info->dlpi_subs;
        return 1;
      },
      &count);
  return count;
}

/// The object's device code. Only its file says where that is, so this is empty if the file cannot
/// be read.
std::span<const std::byte> fatbins_of(const Object& object) {
  if (object.path == nullptr) return {};
  std::ifstream file(object.is_program() ? "/proc/self/exe" : object.path, std::ios::binary);
  const auto read = [&](auto& value, std::uint64_t offset) {
    file.seekg(static_cast<std::streamoff>(offset));
    return file.read(reinterpret_cast<char*>(&value), sizeof value).good();
  };
  Elf64_Ehdr header{};
  Elf64_Shdr names{};
  Elf64_Shdr section{};
  if (!read(header, 0) || !read(names, header.e_shoff + header.e_shstrndx * sizeof names))
    return {};
  for (std::size_t index = 0; index < header.e_shnum; ++index) {
    std::string name;
    if (!read(section, header.e_shoff + index * sizeof section)) return {};
    file.seekg(static_cast<std::streamoff>(names.sh_offset + section.sh_name));
    std::getline(file, name, '\0');
    const std::uintptr_t address = object.base + section.sh_addr;
    if (name == ".nv_fatbin" && object.has(address, section.sh_size)) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      return {reinterpret_cast<const std::byte*>(address), section.sh_size};
    }
  }
  return {};
}

class Linked {
 public:
  /// A host symbol, and a device's ordinal.
  using Key = std::pair<const void*, int>;

  /// The table is never destroyed, since a global's destructor may launch.
  static Linked& instance() {
    // So that the leak report does not list the kernels.
    static const struct AtExit {
      ~AtExit() { support::per_process<Linked>().forget_all(); }
    } at_exit;
    return support::per_process<Linked>();
  }

  /// Null if the kernel is unknown. The caller drops the result.
  tenure_handle find(Key key) {
    const DeferralScope deferral;
    const std::scoped_lock lock(mutex_);
    if (const auto found = of_program_.find(key); found != of_program_.end())
      return tenure_share(found->second.get());
    forget_if_unloaded();
    const auto found = of_objects_.find(key);
    return found != of_objects_.end() ? tenure_share(found->second.get()) : nullptr;
  }

  /// If another thread was first, its kernel is the one that everybody gets.
  tenure_handle add(Key key, Kernel kernel, bool in_program) {
    const DeferralScope deferral;
    Held added(wrap(std::move(kernel)), tenure_drop);
    const std::scoped_lock lock(mutex_);
    forget_if_unloaded();
    Kernels& kernels = in_program ? of_program_ : of_objects_;
    return tenure_share(kernels.try_emplace(key, std::move(added)).first->second.get());
  }

 private:
  using Held = std::unique_ptr<tenure_object, void (*)(tenure_handle)>;
  using Kernels = std::map<Key, Held>;

  /// Another object may now have the same addresses, and the loader does not say which has gone.
  void forget_if_unloaded() {
    const std::uint64_t unloads = count_unloads();
    if (std::exchange(unloads_, unloads) != unloads) of_objects_.clear();
  }

  void forget_all() {
    const DeferralScope deferral;
    const std::scoped_lock lock(mutex_);
    of_program_.clear();
    of_objects_.clear();
  }

  detail::Mutex<detail::Lock::leaf> mutex_;
  Kernels of_program_;
  Kernels of_objects_;
  std::uint64_t unloads_ = 0;
};

}  // namespace

extern "C" {

tenure_status tenure_linked_find(const void* symbol, int ordinal, tenure_handle* kernel) {
  return guarded(
      [&] { *given(kernel, "the result") = Linked::instance().find({symbol, ordinal}); });
}

tenure_status tenure_linked_add(const void* symbol, int ordinal, void* function,
                                const char* signature, tenure_handle* kernel) {
  return guarded([&] {
    *given(kernel, "the result") = nullptr;
    require_outside_callback("borrow a kernel");
    const Signature stated = Signature::parse(given(signature, "signature"));
    const Device gpu = Device::cuda(ordinal);
    // Counting the parameters would take a call that compute-sanitizer reports as an error.
    Ref<backend::Kernel> plain = backend::Handles::gpu(gpu, "borrow a kernel")
                                     .wrap_kernel(given(function, "function"), {}, stated.size());
    const Object object = object_with(symbol);
    plain->learn(std::make_shared<backend::CodeInfo>(
        nullptr, backend::survey(fatbins_of(object), plain->description().name)));
    *kernel = Linked::instance().add({symbol, ordinal},
                                     backend::Handles::wrap(std::move(plain)).typed(stated),
                                     object.is_program());
  });
}
}
