/// Memory that other processes can map. Each buffer is one physical allocation, which is never
/// handed out again: only the driver knows when the last process has let go of it.
module;
#include <cuda.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "modules/support/descriptor_tag.hpp"
#include "modules/support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {

/// This process's one mapping of a physical allocation, which all its imports share. The destructor
/// undoes as much as has been set up, and takes the context's sharing mutex.
struct Mapping {
  Mapping(Context& in, std::size_t bytes, std::uint64_t tagged)
      : context(in), size(bytes), tag(tagged) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  ~Mapping() {
    {
      const std::scoped_lock lock(context.sharing.mutex);
      const auto listed = context.sharing.mappings.find(tag);
      if (listed != context.sharing.mappings.end() && listed->second.expired()) {
        context.sharing.mappings.erase(listed);
      }
    }
    if (descriptor >= 0) close(descriptor);
    // One failure does not keep the rest from being given back.
    const auto undo = [this](bool done, const char* operation, const auto& call) {
      if (done) release_quietly([&] { check(call(RelaxedScope(context.get())), operation); });
    };
    undo(mapped, "unmap memory", [this](const auto& api) { return api->cuMemUnmap(base, size); });
    undo(memory != 0, "release memory",
         [this](const auto& api) { return api->cuMemRelease(memory); });
    undo(base != 0, "free addresses",
         [this](const auto& api) { return api->cuMemAddressFree(base, size); });
  }

  Context& context;
  /// In bytes, and a whole number of pages.
  const std::size_t size;
  /// What every descriptor of the allocation carries: see descriptor_tag.hpp.
  const std::uint64_t tag;
  CUmemGenericAllocationHandle memory = 0;
  CUdeviceptr base = 0;
  bool mapped = false;
  /// The driver cannot export what it has imported, so an import keeps one to pass on.
  int descriptor = -1;
};

namespace {

constexpr CUmemAllocationHandleType by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

int duplicate(int descriptor, const char* operation) {
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (copy >= 0) return copy;
  if (errno == EBADF) throw UsageError(text("{}: {} is no open descriptor", operation, descriptor));
  throw Error(text("{}: {}; raise the limit with ulimit -n", operation,
                   std::generic_category().message(errno)));
}

/// Hands out the mappings that a derived class obtains.
class Mapper : public Resource {
 public:
  void* allocate(std::size_t bytes, void* /*stream*/) final {
    if (bytes > device_bytes) return nullptr;
    if (context.attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) == 0) {
      throw Unavailable("share memory: this device cannot do so by file descriptor");
    }
    const RelaxedScope api(context.get());
    const CUmemAllocationProp wanted = properties();
    std::size_t page = 0;
    check(api->cuMemGetAllocationGranularity(&page, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
          "share memory");
    page_ = page;
    const std::shared_ptr<Mapping> mapping = obtain(api, bytes);

    const std::scoped_lock lock(context.sharing.mutex);
    for (const int peer : context.sharing.peers) allow(api, mapping->base, mapping->size, peer);
    mappings_.emplace(mapping->base, mapping);
    tally_.add(mapping->size);
    return pointer(mapping->base);
  }

  void deallocate(void* data, std::size_t /*bytes*/, void* /*stream*/) final {
    std::unique_lock lock(context.sharing.mutex);
    const auto entry = mappings_.extract(address(data));
    lock.unlock();
    tally_.remove(entry.mapped()->size);
  }

  MemoryStatistics statistics() final { return tally_.statistics(); }

 protected:
  explicit Mapper(Device& device) : Resource(device, Space::cuda, Release::after_use, false) {
    state_of(*this).buffer_kind = kinds.mapped;
    state_of(*this).open_descriptor = [](Owner& self, void* data) {
      return static_cast<Mapper&>(self).open_descriptor(data);
    };
  }

  virtual std::shared_ptr<Mapping> obtain(const ContextScope& api, std::size_t bytes) = 0;

  [[nodiscard]] std::size_t in_pages(std::size_t bytes) const { return round_up(bytes, page_); }

  /// Maps `mapping.memory` for this device. `check_mapped` gets the result of `cuMemMap`.
  template <class Check>
  void map(const ContextScope& api, Mapping& mapping, const Check& check_mapped) const {
    CUdeviceptr base = 0;
    check(api->cuMemAddressReserve(&base, mapping.size, page_, 0, 0), "reserve addresses");
    mapping.base = base;
    check_mapped(api->cuMemMap(base, mapping.size, 0, mapping.memory, 0));
    mapping.mapped = true;
    allow(api, base, mapping.size, context.ordinal);
  }

  /// Lists a mapping for later imports to find. If its tag has one already, gives that instead.
  [[nodiscard]] std::shared_ptr<Mapping> publish(const std::shared_ptr<Mapping>& mapping) const {
    const std::scoped_lock lock(context.sharing.mutex);
    std::weak_ptr<Mapping>& listed = context.sharing.mappings[mapping->tag];
    if (std::shared_ptr<Mapping> earlier = listed.lock()) return earlier;
    listed = mapping;
    return mapping;
  }

  [[nodiscard]] CUmemAllocationProp properties() const {
    CUmemAllocationProp all{};
    all.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    all.requestedHandleTypes = by_descriptor;
    all.location = access_for(context.ordinal).location;
    return all;
  }

 private:
  [[nodiscard]] detail::Holdings occupied_by(MemoryRange given) const noexcept override {
    return {{given.address, in_pages(given.bytes)}};
  }

  int open_descriptor(void* data) {
    std::unique_lock lock(context.sharing.mutex);
    const std::shared_ptr<Mapping> mapping = mappings_.at(address(data));
    lock.unlock();
    if (mapping->descriptor >= 0) return duplicate(mapping->descriptor, "export memory");
    (void)publish(mapping);
    int descriptor = -1;
    check(RelaxedScope(context.get())
              ->cuMemExportToShareableHandle(&descriptor, mapping->memory, by_descriptor, 0),
          "export memory");
    // A program that this one starts would otherwise hold the memory without knowing.
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    support::set_tag(descriptor, mapping->tag);
    return descriptor;
  }

  void open_to(int ordinal) final {
    const RelaxedScope api(context.get());
    for (const auto& [base, mapping] : mappings_) allow(api, base, mapping->size, ordinal);
  }

  /// Known from the first allocation on.
  std::atomic<std::size_t> page_{1};
  Tally tally_;
  /// Guarded by the context's sharing mutex.
  std::map<CUdeviceptr, std::shared_ptr<Mapping>> mappings_;
};

class Shareable final : public Mapper {
 public:
  explicit Shareable(Device& device) : Mapper(device) { list(); }
  ~Shareable() override { unlist(); }

 private:
  std::shared_ptr<Mapping> obtain(const ContextScope& api, std::size_t bytes) override {
    auto mapping = std::make_shared<Mapping>(context, in_pages(bytes), support::random_tag());
    const CUmemAllocationProp wanted = properties();
    CUmemGenericAllocationHandle memory = 0;
    check(api->cuMemCreate(&memory, mapping->size, &wanted, 0), "allocate shareable memory");
    mapping->memory = memory;
    map(api, *mapping, [](CUresult result) { check(result, "map memory"); });
    return mapping;
  }
};

/// One import of an allocation. The caller keeps the descriptor open until it has allocated.
class Imported final : public Mapper {
 public:
  Imported(Device& device, int descriptor) : Mapper(device), given_(descriptor) { list(); }
  ~Imported() override { unlist(); }

 private:
  [[nodiscard]] detail::Holdings occupied_by(MemoryRange given) const noexcept override {
    // The address stands for the mapping's descriptor.
    return {.memory = {given.address, in_pages(given.bytes)}, .scarce = given.address};
  }

  std::shared_ptr<Mapping> obtain(const ContextScope& api, std::size_t bytes) override {
    const std::optional<std::uint64_t> tag = support::tag_of(given_);
    if (std::shared_ptr<Mapping> known = tag ? find(*tag) : nullptr) {
      if (known->size != in_pages(bytes)) refuse_size(bytes);
      return known;
    }
    const auto mapping =
        std::make_shared<Mapping>(context, in_pages(bytes), tag ? *tag : support::random_tag());
    mapping->descriptor = duplicate(given_, "import memory");
    import_into(api, *mapping);
    map(api, *mapping, [bytes](CUresult result) {
      if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED) {
        refuse_size(bytes);
      }
      check(result, "map memory");
    });
    if (!tag) support::set_tag(given_, mapping->tag);  // Another library has exported it.
    return publish(mapping);
  }

  [[nodiscard]] std::shared_ptr<Mapping> find(std::uint64_t tag) const {
    const std::scoped_lock lock(context.sharing.mutex);
    const auto listed = context.sharing.mappings.find(tag);
    return listed != context.sharing.mappings.end() ? listed->second.lock() : nullptr;
  }

  void import_into(const ContextScope& api, Mapping& mapping) const {
    CUmemGenericAllocationHandle memory = 0;
    const CUresult result =
        api->cuMemImportFromShareableHandle(&memory, pointer(given_), by_descriptor);
    // Which error a foreign descriptor gets is not documented.
    if (result == CUDA_ERROR_OUT_OF_MEMORY || ends_all_work(result)) fail(result, "import memory");
    if (result != CUDA_SUCCESS) {
      throw UsageError(
          text("import memory: descriptor {} is not of GPU memory that this process can map "
               "(driver error {}); pass the one of export_memory, through a Unix socket or by "
               "inheritance, and check CUDA_VISIBLE_DEVICES",
               given_, static_cast<int>(result)));
    }
    mapping.memory = memory;
    CUmemAllocationProp found{};
    check(api->cuMemGetAllocationPropertiesFromHandle(&found, memory), "import memory");
    if (found.location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
      throw UsageError(text("import memory: descriptor {} is not of a GPU's own memory", given_));
    }
    if (found.location.id != context.ordinal) {
      throw UsageError(text("import memory: it is on cuda:{}, not cuda:{}; import it there",
                            found.location.id, context.ordinal));
    }
  }

  [[noreturn]] static void refuse_size(std::size_t bytes) {
    throw UsageError(
        text("import memory: the allocation is not of {} bytes; give the size that export_memory "
             "did, which is that of the whole",
             bytes));
  }

  int given_;
};

}  // namespace

MemoryResource make_shareable(Device& device) {
  return MemoryResource(make_owner<Shareable>(device));
}

MemoryResource Device::imported_memory(int descriptor) {
  return MemoryResource(make_owner<Imported>(*this, descriptor));
}

}  // namespace tenure::cuda
