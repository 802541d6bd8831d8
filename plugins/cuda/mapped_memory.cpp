/// The two resources that map memory themselves.
///
/// Virtual memory has buffers that grow in place. Each reserves addresses, and maps memory into
/// them as it is needed.
///
/// Shareable memory can be mapped by other processes. Each buffer is one physical allocation, which
/// is never handed out again. So the driver's own count of mappings and descriptors is the memory's
/// lifetime across processes. A shared pool would expose all its memory, and would have to be freed
/// by its importers first.
///
/// Unmapping is slow but waits for no work, so both free a buffer after its last use, on a
/// background thread.
module;
#include <cuda.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

class VirtualMemory final : public Resource {
 public:
  VirtualMemory(Device& device, std::size_t capacity)
      : Resource(device, Space::cuda, Release::after_use, false, {.frees_slowly = true}),
        capacity_(capacity) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = access_for(context.ordinal).location;
    check(RelaxedScope(context.get())
              ->cuMemGetAllocationGranularity(&page_, &properties_,
                                              CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "create virtual memory");
    list();
  }

  ~VirtualMemory() override { unlist(); }

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    check_capacity("allocate", bytes);
    const RelaxedScope api(context.get());
    CUdeviceptr base = 0;
    const CUresult result = api->cuMemAddressReserve(&base, in_pages(capacity_), page_, 0, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "reserve addresses");
    Undo free([&] { deallocate(pointer(base), 0, nullptr); });
    if (!grow(pointer(base), bytes)) return nullptr;
    free.dismiss();
    return pointer(base);
  }

  bool grow(void* data, std::size_t bytes) override {
    check_capacity("grow a buffer to", bytes);
    const RelaxedScope api(context.get());
    const std::scoped_lock lock(context.sharing.mutex);
    Range& range = ranges_[address(data)];
    if (bytes <= range.mapped) return true;
    if (bytes > device_bytes) return false;
    const CUdeviceptr end = address(data) + range.mapped;
    const std::size_t size = in_pages(bytes) - range.mapped;

    CUmemGenericAllocationHandle memory = 0;
    const CUresult result = api->cuMemCreate(&memory, size, &properties_, 0);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return false;
    check(result, "allocate");
    // The mapping holds the memory from here on.
    const Undo release([&] { check(api->cuMemRelease(memory), "release memory"); });
    check(api->cuMemMap(end, size, 0, memory, 0), "map memory");
    Undo unmap([&] { api->cuMemUnmap(end, size); });
    allow(api, end, size, context.ordinal);
    for (const int peer : context.sharing.peers) allow(api, end, size, peer);
    range.pieces.push_back(size);
    unmap.dismiss();
    range.mapped += size;
    tally_.add(size);
    return true;
  }

  void deallocate(void* data, std::size_t /*bytes*/, void* /*stream*/) override {
    std::unique_lock lock(context.sharing.mutex);
    auto entry = ranges_.extract(address(data));
    lock.unlock();
    const Range range = entry ? std::move(entry.mapped()) : Range{};
    tally_.remove(range.mapped);
    const RelaxedScope api(context.get());
    // One failure does not keep the rest from being given back.
    CUdeviceptr next = address(data);
    for (const std::size_t size : range.pieces) {
      release_quietly([&] { check(api->cuMemUnmap(next, size), "unmap memory"); });
      next += size;
    }
    release_quietly([&] {
      check(api->cuMemAddressFree(address(data), in_pages(capacity_)), "free addresses");
    });
  }

  MemoryStatistics statistics() override { return tally_.statistics(); }

 private:
  struct Range {
    std::size_t mapped = 0;
    std::vector<std::size_t> pieces;
  };

  [[nodiscard]] detail::Holdings occupied_by(MemoryRange given) const noexcept override {
    return {{given.address, in_pages(given.bytes)}};
  }

  void open_to(int ordinal) override {
    const RelaxedScope api(context.get());
    for (const auto& [base, range] : ranges_) {
      if (range.mapped != 0) allow(api, base, range.mapped, ordinal);
    }
  }

  [[nodiscard]] std::size_t in_pages(std::size_t bytes) const { return round_up(bytes, page_); }

  void check_capacity(const char* operation, std::size_t bytes) const {
    if (bytes <= capacity_) return;
    throw UsageError(text("{} {} bytes: the resource's capacity is {}; create one with more",
                          operation, bytes, capacity_));
  }

  std::size_t capacity_;
  std::size_t page_ = 0;
  CUmemAllocationProp properties_{};
  backend::Tally tally_;
  std::map<CUdeviceptr, Range> ranges_;  // Guarded by the context's sharing mutex.
};

}  // namespace

Ref<Allocator> Device::create_virtual_memory(std::size_t capacity) {
  return make_owner<VirtualMemory>(*this, capacity);
}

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
  /// The number that every descriptor of the allocation carries: see `set_tag`.
  const std::uint64_t tag;
  CUmemGenericAllocationHandle memory = 0;
  CUdeviceptr base = 0;
  bool mapped = false;
  /// The driver cannot export memory that it has imported, so an import keeps a descriptor to pass
  /// on.
  int descriptor = -1;
};

namespace {

constexpr CUmemAllocationHandleType by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// A tag is a number that travels with a file descriptor, through `dup`, `fork` and Unix sockets.
//
// The driver cannot say whether two descriptors belong to one allocation: each export opens the
// same device file afresh, and each import gives a new handle, buffer id and block id. So the
// exporter tags its descriptors with a random number. A tag is a shared lock on one byte, whose
// offset is the number. Such a lock belongs to the open file description, blocks nobody, and ends
// with the last descriptor.

/// Tags lie far beyond the end of any file, where no real lock would be.
constexpr std::uint64_t least_tag = std::uint64_t{1} << 62U;

[[nodiscard]] inline std::uint64_t random_tag() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>(least_tag, 2 * least_tag - 2)(entropy);
}

/// Tags a descriptor. Does nothing if the operating system lacks open file description locks.
void set_tag(int descriptor, std::uint64_t tag) noexcept {
  struct flock byte{};
  byte.l_type = F_RDLCK;
  byte.l_whence = SEEK_SET;
  byte.l_start = static_cast<off_t>(tag);
  byte.l_len = 1;
  fcntl(descriptor, F_OFD_SETLK, &byte);
}

[[nodiscard]] inline std::optional<std::uint64_t> tag_of(int descriptor) {
  // A line is like "lock: 1: OFDLCK ADVISORY READ -1 00:05:108 FIRST LAST".
  std::ifstream info("/proc/self/fdinfo/" + std::to_string(descriptor));
  for (std::string line; std::getline(info, line);) {
    if (line.find(" OFDLCK ") == std::string::npos) continue;
    const std::uint64_t last = std::strtoull(line.c_str() + line.rfind(' '), nullptr, 10);
    if (last >= least_tag) return last;
  }
  return std::nullopt;
}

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
      throw Unavailable(
          "share memory: this device cannot export or import memory by file descriptor");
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
  explicit Mapper(Device& device)
      : Resource(device, Space::cuda, Release::after_use, false,
                 {.frees_slowly = true, .shareable = true}) {}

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

  /// Lists a mapping for later imports to find. If a mapping with the same tag is listed already,
  /// returns that one instead.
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

  int open_descriptor(void* data) override {
    std::unique_lock lock(context.sharing.mutex);
    const std::shared_ptr<Mapping> mapping = mappings_.at(address(data));
    lock.unlock();
    if (mapping->descriptor >= 0) return duplicate(mapping->descriptor, "export memory");
    (void)publish(mapping);
    int descriptor = -1;
    check(RelaxedScope(context.get())
              ->cuMemExportToShareableHandle(&descriptor, mapping->memory, by_descriptor, 0),
          "export memory");
    // Otherwise a program that this process starts would inherit the descriptor, and keep the
    // memory allocated.
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    set_tag(descriptor, mapping->tag);
    return descriptor;
  }

  void open_to(int ordinal) final {
    const RelaxedScope api(context.get());
    for (const auto& [base, mapping] : mappings_) allow(api, base, mapping->size, ordinal);
  }

  /// The page size, which is known from the first allocation on.
  std::atomic<std::size_t> page_{1};
  backend::Tally tally_;
  /// Guarded by the context's sharing mutex.
  std::map<CUdeviceptr, std::shared_ptr<Mapping>> mappings_;
};

class Shareable final : public Mapper {
 public:
  explicit Shareable(Device& device) : Mapper(device) { list(); }
  ~Shareable() override { unlist(); }

 private:
  std::shared_ptr<Mapping> obtain(const ContextScope& api, std::size_t bytes) override {
    auto mapping = std::make_shared<Mapping>(context, in_pages(bytes), random_tag());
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
    // An import keeps a descriptor, of which a process has few. The address identifies the
    // descriptor to the pending budget.
    return {.memory = {given.address, in_pages(given.bytes)}, .scarce = given.address};
  }

  std::shared_ptr<Mapping> obtain(const ContextScope& api, std::size_t bytes) override {
    const std::optional<std::uint64_t> tag = tag_of(given_);
    if (std::shared_ptr<Mapping> known = tag ? find(*tag) : nullptr) {
      if (known->size != in_pages(bytes)) refuse_size(bytes);
      return known;
    }
    const auto mapping =
        std::make_shared<Mapping>(context, in_pages(bytes), tag ? *tag : random_tag());
    mapping->descriptor = duplicate(given_, "import memory");
    import_into(api, *mapping);
    map(api, *mapping, [bytes](CUresult result) {
      if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED) {
        refuse_size(bytes);
      }
      check(result, "map memory");
    });
    if (!tag) set_tag(given_, mapping->tag);  // Another library has exported it.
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
      throw UsageError(text(
          "import memory: descriptor {} is not of GPU memory that this process can map "
          "(driver error {}); pass the descriptor from export_memory, through a Unix socket or by "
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
      throw UsageError(text(
          "import memory: it is on cuda:{}, not cuda:{}; import it on the device that it is on",
          found.location.id, context.ordinal));
    }
  }

  [[noreturn]] static void refuse_size(std::size_t bytes) {
    throw UsageError(
        text("import memory: the allocation is not of {} bytes; give the size that export_memory "
             "returned, which is the size of the whole allocation",
             bytes));
  }

  int given_;
};

}  // namespace

Ref<Allocator> make_shareable(Device& device) { return make_owner<Shareable>(device); }

Ref<Allocator> Device::imported_memory(int descriptor) {
  return make_owner<Imported>(*this, descriptor);
}

}  // namespace tenure::cuda
