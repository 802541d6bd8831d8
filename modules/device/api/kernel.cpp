/// Kernels, libraries and tensor maps.
module;
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "modules/support/names.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure {

using backend::Handles;

namespace {

/// A kernel with a stated signature. Its origin is the kernel that `typed` was called on.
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
  MemoryRange find_variable(const std::string& symbol) override {
    return plain().find_variable(symbol);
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
    throw UsageError(text("{}: the name contains a NUL character; remove it", operation));
  }
  require_outside_callback(operation);
  return std::string(name);
}

backend::Kernel& query(const Kernel& kernel, const char* operation) {
  require_outside_callback(operation);
  return Handles::get(kernel, operation);
}

Library wrap(const Device& device, void* native, backend::Ownership ownership) {
  if (native == nullptr)
    throw UsageError("use a native library: it is null; pass a valid CUlibrary");
  return Handles::wrap(
      Handles::gpu(device, "use a native library").wrap_library(native, ownership));
}

}  // namespace

backend::Kernel& Handles::get(const tenure::Kernel& kernel, const char* operation) {
  return static_cast<Kernel&>(kernel.checked(operation));
}

backend::Library& Handles::get(const tenure::Library& library, const char* operation) {
  return static_cast<Library&>(library.checked(operation));
}

Kernel Handles::wrap(Ref<Kernel> kernel) noexcept { return tenure::Kernel(std::move(kernel)); }
Library Handles::wrap(Ref<Library> library) noexcept { return tenure::Library(std::move(library)); }

Kernel Kernel::borrow(const Device& device, void* function, Handle owner) {
  if (function == nullptr)
    throw UsageError("use a native kernel: it is null; pass a valid CUfunction");
  return Handles::wrap(
      Handles::gpu(device, "use a native kernel").wrap_kernel(function, std::move(owner), {}));
}

Kernel Kernel::typed(Signature signature) const {
  backend::Kernel& plain = Handles::get(*this, "give a kernel a signature");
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
  const auto& inferred = Handles::get(*this, "get a kernel's signature").description().inferred;
  return inferred ? &*inferred : nullptr;
}

const std::string& Kernel::name() const {
  return Handles::get(*this, "get a kernel's name").description().name;
}

Device Kernel::device() const {
  return Handles::wrap(Handles::get(*this, "get a kernel's device").device());
}

const Signature* Kernel::signature() const {
  const auto& signature = Handles::get(*this, "get a kernel's signature").description().signature;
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
          text("cover {} threads with blocks of {}: that cannot be done; give a count of at least "
               "0 and a block of at least 1",
               count, each));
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
  backend::Library& library = Handles::get(*this, "get a kernel");
  Ref<backend::Kernel> found = library.kernel(symbol(name, "get a kernel"));
  found->learn(library.info());
  return Handles::wrap(std::move(found));
}

std::vector<std::string> Library::kernel_names() const {
  require_outside_callback("list kernels");
  std::vector<std::string> names = Handles::get(*this, "list kernels").kernel_names();
  std::ranges::sort(names);
  return names;
}

Buffer Library::global(std::string_view name) const {
  backend::Library& library = Handles::get(*this, "get a global");
  const Buffer variable = library.global(symbol(name, "get a global"));
  library.info()->add_global(support::symbol_of_variable(std::string(name)),
                             {variable.data(), variable.size()});
  return {
      make_owner<Global>(variable), variable.data(), variable.size(), {.place = variable.place()}};
}

namespace {

// The driver answers every fault in a tensor map with one code, so the rules are checked here.

constexpr std::int64_t alignment = 16;

[[noreturn]] void refuse(const std::string& cause) {
  throw UsageError("make a tensor map: " + cause);
}

bool all_within(const Dims& values, std::size_t rank, std::int64_t highest) {
  return values.size() == rank && std::ranges::all_of(values, [&](std::int64_t value) {
           return value >= 1 && value <= highest;
         });
}

void check_tensor(const Tensor& tensor, std::int64_t element) {
  const std::size_t rank = tensor.rank();
  // The driver takes axes of up to 2^32, but past 2^31 the first copy kills the context.
  if (rank < 1 || rank > 5 || !all_within(tensor.shape(), rank, std::int64_t{1} << 31U)) {
    refuse(text("the shape is {}, but must have 1 to 5 axes of 1 to 2^31 elements",
                to_string(tensor.shape())));
  }
  if (reinterpret_cast<std::uintptr_t>(tensor.data()) % alignment != 0) {
    refuse("the first element is not aligned to 16 bytes; slice at a multiple of that");
  }
  for (std::size_t axis = 0; axis < rank; ++axis) {
    if (tensor.shape()[axis] == 1) continue;
    const std::int64_t stride = tensor.strides()[axis];
    const bool fits = axis + 1 == rank ? stride == 1
                                       : stride >= 0 && stride * element % alignment == 0 &&
                                             stride * element < std::int64_t{1} << 40U;
    if (!fits) {
      refuse(
          text("the strides are {}, but the last must be 1 and the others multiples of 16 bytes "
               "from 0 to 2^40; pad the rows",
               to_string(tensor.strides())));
    }
  }
}

void check_options(const TensorMapOptions& options, std::size_t rank, std::int64_t element) {
  if (!all_within(options.box, rank, 256) || options.box[rank - 1] * element % alignment != 0) {
    refuse(
        text("the box is {}, but must have {} axes of 1 to 256 elements, the last a multiple of "
             "16 bytes",
             to_string(options.box), rank));
  }
  if (!options.steps.empty() &&
      (!all_within(options.steps, rank, 8) || options.steps[rank - 1] != 1)) {
    refuse(text("the steps are {}, but must be {} numbers from 1 to 8, the last 1",
                to_string(options.steps), rank));
  }
  const int swizzle = options.swizzle_bytes;
  const std::int64_t row = options.box[rank - 1] * element;
  if (swizzle != 0 && ((swizzle != 32 && swizzle != 64 && swizzle != 128) || row > swizzle)) {
    refuse(
        text("swizzle_bytes is {}, but must be 0, or 32, 64 or 128 and hold a row of the box, "
             "which is {} bytes",
             swizzle, row));
  }
  if (const int fetch = options.l2_fetch_bytes;
      fetch != 0 && fetch != 64 && fetch != 128 && fetch != 256) {
    refuse(text("l2_fetch_bytes is {}, but must be 0, 64, 128 or 256", fetch));
  }
}

}  // namespace

TensorMap::TensorMap(const Device& device, const Tensor& tensor, const TensorMapOptions& options)
    : Handle(tensor), tensor_(tensor) {
  (void)checked("make a tensor map");
  require_outside_callback("make a tensor map");
  backend::Device& target = backend::Handles::get(device, "make a tensor map");
  if (target.properties().architecture < 90) {
    refuse(text("{} has no Tensor Memory Accelerator; that needs compute capability 9.0",
                to_string(target.place())));
  }
  if (!target.can_reach(tensor.place())) {
    refuse(text("the tensor is in {} memory, which {} cannot reach; copy it there first",
                to_string(tensor.place()), to_string(target.place())));
  }
  const int bits = tensor.dtype().storage_bits();
  if (bits != 8 && bits != 16 && bits != 32 && bits != 64) {
    refuse(text("the dtype is {}, but elements must be 1, 2, 4 or 8 bytes; reinterpret the tensor",
                to_string(tensor.dtype())));
  }
  check_tensor(tensor, bits / 8);
  check_options(options, tensor.rank(), bits / 8);
  bytes_ = target.gpu("make a tensor map").encode(tensor, options);
}

TensorMap::Descriptor to_kernel_argument(const TensorMap& map, Binder& bind) {
  bind.address<const void>(address_of(map.tensor_));
  // Nothing shows whether a kernel stores through the map, so assume that it does.
  if (!map.tensor_.is_read_only()) detail::mark_last(bind, detail::Mode::writes);
  return {map.bytes_};
}

}  // namespace tenure
