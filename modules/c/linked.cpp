/// The kernels and variables that nvcc has linked into the program or a shared object.
module;
#include <link.h>
#include <tenure/tenure.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <boost/container_hash/hash.hpp>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <tenure/cu/library_support.hpp>
#include <utility>
#include <vector>

#include "modules/support/per_process.hpp"
module tenure.c;

import :object;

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

/// The object's device code. Only the section headers in its file say where the code is, so the
/// result is empty if the file cannot be read.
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
  static Linked& instance() { return support::per_process<Linked>(); }

  /// Null if the symbol is unknown. The caller drops the result.
  tenure_handle find(Key key) {
    std::atomic<const Symbols::value_type*>& recent =
        recent_[boost::hash<Key>()(key) % recent_.size()];
    if (const auto* known = recent.load(); known != nullptr && known->first == key)
      return known->second.handle.get();
    const DeferralScope deferral;
    const std::scoped_lock lock(mutex_);
    if (const auto found = of_program_.find(key); found != of_program_.end())
      return (recent = &*found)->second.handle.get();
    forget_if_unloaded();
    const Symbol* found = find_in(of_objects_, key);
    return found != nullptr ? tenure_share(found->handle.get()) : nullptr;
  }

  /// Takes over the handle of a kernel or a variable. `constants` has the addresses of the
  /// constants that a kernel may read. If another thread has added the key first, returns that
  /// thread's handle.
  tenure_handle add(Key key, tenure_handle handle, std::vector<const void*> constants) {
    const DeferralScope deferral;
    Symbol added{{handle, tenure_drop}, std::move(constants), {}};
    static const Kind kind = detail::Kinds::kept_by_tenure("linked symbol");
    added.reason = own(0, OwnOptions{.kind = kind, .keeps_alive = any(handle, "handle")});
    const bool in_program = object_with(key.first).is_program();
    const std::scoped_lock lock(mutex_);
    forget_if_unloaded();
    if (get_if<Buffer>(handle) != nullptr) {
      for (const Symbols* symbols : {&of_program_, &of_objects_}) {
        for (const auto& [other_key, other] : *symbols) {
          if (other_key.second == key.second) connect(other, added);
        }
      }
      variables_.insert(key);
    } else {
      for (const Key& other_key : variables_) {
        const Symbol* variable = find_in(of_program_, other_key);
        if (variable == nullptr) variable = find_in(of_objects_, other_key);
        if (variable != nullptr && other_key.second == key.second) connect(added, *variable);
      }
    }
    const auto [entry, is_new] =
        (in_program ? of_program_ : of_objects_).try_emplace(key, std::move(added));
    if (is_new) handle->is_permanent = in_program;
    return tenure_share(entry->second.handle.get());
  }

 private:
  struct Symbol {
    std::unique_ptr<tenure_object, void (*)(tenure_handle)> handle;
    std::vector<const void*> constants;
    /// Tells snapshots that Tenure keeps the symbol, so that the leak report leaves it out.
    Handle reason;
  };
  using Symbols = std::map<Key, Symbol>;

  static const Symbol* find_in(const Symbols& symbols, Key key) {
    const auto found = symbols.find(key);
    return found != symbols.end() ? &found->second : nullptr;
  }

  /// Makes a kernel's launches count as uses of a variable, if its code may read the variable as a
  /// constant or is unknown. The kernel already knows the `__device__` variables that it refers to.
  static void connect(const Symbol& user, const Symbol& used) {
    const auto* kernel = get_if<Kernel>(user.handle.get());
    const auto* variable = get_if<Buffer>(used.handle.get());
    if (kernel == nullptr || variable == nullptr) return;
    const auto& code = backend::Handles::get(*kernel, "find a variable").description();
    if (!code.surveyed || std::ranges::count(user.constants, variable->data()) != 0)
      code.library->add_global({}, {variable->data(), variable->size()});
  }

  /// Forgets the symbols of all shared objects once any has been unloaded. Another object may have
  /// taken its addresses, and the loader does not say which object has gone.
  void forget_if_unloaded() {
    const std::uint64_t unloads = count_unloads();
    if (std::exchange(unloads_, unloads) != unloads) of_objects_.clear();
  }

  detail::Mutex<detail::Lock::kernel_loading> mutex_;
  /// The program's own symbols. They are never erased, so a launch finds them in `recent_` with no
  /// lock and no reference counting.
  Symbols of_program_;
  std::array<std::atomic<const Symbols::value_type*>, 1024> recent_{};
  Symbols of_objects_;
  /// The keys that have been added as variables, including those that have since been forgotten.
  std::set<Key> variables_;
  std::uint64_t unloads_ = 0;
};

/// The addresses of the constants that a kernel may read.
std::vector<const void*> constants_of(backend::Kernel& kernel,
                                      std::span<const backend::KernelSurvey> surveys) {
  std::set<std::string> names;
  for (const backend::KernelSurvey& code : surveys)
    names.insert(code.constants.begin(), code.constants.end());
  std::vector<const void*> addresses;
  addresses.reserve(names.size());
  for (const std::string& name : names) addresses.push_back(kernel.find_variable(name).address);
  return addresses;
}

/// A struct may be shorter on the device than on the host: see `size_on_device`.
Signature with_sizes_of(const backend::Kernel& kernel, const Signature& stated) {
  std::vector<Parameter> parameters;
  for (const std::size_t size : kernel.description().parameter_sizes) {
    Parameter& parameter = parameters.emplace_back(stated[parameters.size()]);
    if (parameter.form == Parameter::Form::value && parameter.dtype.bits == 0)
      parameter.size = std::min(parameter.size, size);
  }
  return Signature(std::move(parameters));
}

}  // namespace

extern "C" {

tenure_status tenure_linked_find(const void* symbol, int ordinal, tenure_handle* found) {
  return guarded([&] { *given(found, "the result") = Linked::instance().find({symbol, ordinal}); });
}

tenure_status tenure_linked_add_kernel(const void* symbol, int ordinal, void* function,
                                       const char* signature, tenure_handle* kernel) {
  return guarded([&] {
    *given(kernel, "the result") = nullptr;
    require_outside_callback("borrow a kernel");
    const Signature stated = Signature::parse(given(signature, "signature"));
    const Device gpu = Device::cuda(ordinal);
    // Counting the parameters would take a call that compute-sanitizer reports as an error.
    Ref<backend::Kernel> plain = backend::Handles::gpu(gpu, "borrow a kernel")
                                     .wrap_kernel(given(function, "function"), {}, stated.size());
    std::vector<backend::KernelSurvey> surveys =
        backend::survey(fatbins_of(object_with(symbol)), plain->description().name);
    std::vector<const void*> constants = constants_of(*plain, surveys);
    plain->learn(std::make_shared<backend::CodeInfo>(nullptr, std::move(surveys)));
    const Signature sized = with_sizes_of(*plain, stated);
    tenure_handle typed = wrap(backend::Handles::wrap(std::move(plain)).typed(sized));
    *kernel = Linked::instance().add({symbol, ordinal}, typed, std::move(constants));
  });
}

tenure_status tenure_linked_add_variable(const void* symbol, int ordinal, void* address,
                                         size_t bytes, tenure_handle* buffer) {
  return guarded([&] {
    *given(buffer, "the result") = nullptr;
    require_outside_callback("find a variable");
    const Device gpu = Device::cuda(ordinal);
    Place place = gpu.place();
    if (backend::Handles::gpu(gpu, "find a variable").place_of(address).space == Space::managed)
      place.space = Space::managed;
    tenure_handle variable =
        wrap(Buffer(own(0, OwnOptions{.keeps_alive = gpu}), address, bytes, {.place = place}));
    *buffer = Linked::instance().add({symbol, ordinal}, variable, {});
  });
}
}
