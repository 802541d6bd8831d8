module;
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "modules/support/names.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure {

using backend::Access;

namespace {

/// A kernel with a signature. It depends on the one without.
class TypedKernel final : public backend::Kernel {
 public:
  TypedKernel(backend::Kernel& plain, Description description)
      : Kernel(plain.kind(), Handle::share(plain), plain.device(), std::move(description)) {}

  void permit(const LaunchOptions& options) override { plain().permit(options); }
  KernelAttributes attributes() override { return plain().attributes(); }
  int blocks_per_multiprocessor(int block_threads, std::size_t shared_bytes) override {
    return plain().blocks_per_multiprocessor(block_threads, shared_bytes);
  }
  LaunchOptions full_occupancy(std::size_t shared_bytes) override {
    return plain().full_occupancy(shared_bytes);
  }

 private:
  [[nodiscard]] backend::Kernel& plain() const { return *static_cast<backend::Kernel*>(origin()); }
};

/// A variable of a library. Its native handle is its address, like any other buffer's.
class Global final : public Owner {
 public:
  explicit Global(const Buffer& variable)
      : Owner(Kind("global"), Handle(variable)), memory_{variable.data(), variable.size()} {}

  void* native() override { return const_cast<void*>(memory_.address); }
  [[nodiscard]] MemoryRange memory_range() const noexcept override { return memory_; }

 private:
  MemoryRange memory_;
};

std::string symbol(std::string_view name, const char* operation) {
  if (name.find('\0') != std::string_view::npos) {
    throw UsageError(text("{}: its name contains a NUL character", operation));
  }
  require_outside_callback(operation);
  return std::string(name);
}

backend::Kernel& query(const Kernel& kernel, const char* operation) {
  require_outside_callback(operation);
  return Access::get(kernel, operation);
}

Library wrap(const Device& device, void* native, backend::Ownership ownership) {
  if (native == nullptr) throw UsageError("use a native library: it is null");
  return Access::handle(
      Access::get(device, "use a native library").wrap_library(native, ownership));
}

}  // namespace

Kernel Kernel::borrow(const Device& device, void* function, Handle owner) {
  if (function == nullptr) throw UsageError("use a native kernel: it is null");
  return Access::handle(
      Access::get(device, "use a native kernel").wrap_kernel(function, std::move(owner)));
}

Kernel Kernel::typed(Signature signature) const {
  backend::Kernel& plain = Access::get(*this, "give a kernel a signature");
  backend::Kernel::Description description = plain.description();
  const std::vector<std::size_t>& sizes = description.parameter_sizes;
  if (signature.size() != sizes.size()) {
    throw UsageError(text("signature of '{}': it has {} parameters, but the kernel has {}", name(),
                          signature.size(), sizes.size()));
  }
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (signature[index].size != sizes[index]) {
      throw UsageError(text("signature of '{}': parameter {} is {} bytes, but the kernel's is {}",
                            name(), index, signature[index].size, sizes[index]));
    }
  }
  description.signature = std::move(signature);
  detail::merge_signatures(description);
  return Kernel(make_owner<TypedKernel>(plain, std::move(description)));
}

Kernel Kernel::strict() const {
  const Signature* inferred = inferred_signature();
  if (inferred == nullptr) {
    throw UsageError(
        text("make '{}' strict: its source is unknown; give it a signature instead", name()));
  }
  return typed(*inferred);
}

const Signature* Kernel::inferred_signature() const {
  const auto& inferred = Access::get(*this, "get a kernel's signature").description().inferred;
  return inferred ? &*inferred : nullptr;
}

const std::string& Kernel::name() const {
  return Access::get(*this, "get a kernel's name").description().name;
}

Device Kernel::device() const {
  return Access::handle(Access::get(*this, "get a kernel's device").device());
}

const Signature* Kernel::signature() const {
  const auto& signature = Access::get(*this, "get a kernel's signature").description().signature;
  return signature ? &*signature : nullptr;
}

KernelAttributes Kernel::attributes() const {
  return query(*this, "get a kernel's attributes").attributes();
}

int Kernel::blocks_per_multiprocessor(int block_threads, std::size_t shared_bytes) const {
  backend::Kernel& kernel = query(*this, "get a kernel's occupancy");
  if (block_threads < 1) {
    throw UsageError(text("get the occupancy of '{}': block_threads is {}; it must be at least 1",
                          name(), block_threads));
  }
  if (block_threads > kernel.description().max_block_threads) return 0;
  return kernel.blocks_per_multiprocessor(block_threads, shared_bytes);
}

LaunchOptions Kernel::full_occupancy(std::size_t shared_bytes) const {
  return query(*this, "get a kernel's occupancy").full_occupancy(shared_bytes);
}

LaunchOptions cover(Dim3 threads, Dim3 block) {
  const auto blocks = [](std::int64_t count, std::int64_t each) {
    if (count < 0 || each < 1)
      throw UsageError(
          text("cover {} threads with blocks of {}: that cannot be done", count, each));
    return count / each + (count % each != 0 ? 1 : 0);
  };
  return {
      .grid = {blocks(threads.x, block.x), blocks(threads.y, block.y), blocks(threads.z, block.z)},
      .block = block};
}

Library Library::borrow(const Device& device, void* native) {
  return wrap(device, native, backend::Ownership::borrowed);
}

Library Library::adopt(const Device& device, void* native) {
  return wrap(device, native, backend::Ownership::adopted);
}

Kernel Library::kernel(std::string_view name) const {
  backend::Library& library = Access::get(*this, "get a kernel");
  Ref<backend::Kernel> found = library.kernel(symbol(name, "get a kernel"));
  if (!found->description().facts->library) found->learn(facts_of(library));
  return Access::handle(std::move(found));
}

std::vector<std::string> Library::kernel_names() const {
  require_outside_callback("list kernels");
  std::vector<std::string> names = Access::get(*this, "list kernels").kernel_names();
  std::ranges::sort(names);
  return names;
}

Buffer Library::global(std::string_view name) const {
  backend::Library& library = Access::get(*this, "get a global");
  const Buffer variable = library.global(symbol(name, "get a global"));
  detail::LibraryFacts& facts = *facts_of(library);
  const bool tracked = facts.tracks(support::symbol_of_variable(std::string(name)));
  const auto is_listed = [&](const detail::LibraryFacts::Global& global) {
    return global.memory.address == variable.data();
  };
  if (const std::scoped_lock lock(facts.mutex); std::ranges::none_of(facts.globals, is_listed)) {
    facts.globals.push_back({{variable.data(), variable.size()}, tracked});
    facts.has_globals = true;
  }
  return {
      make_owner<Global>(variable), variable.data(), variable.size(), {.place = variable.place()}};
}

}  // namespace tenure
