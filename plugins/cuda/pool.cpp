/// Stream-ordered device memory.
module;
#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>

#include "modules/support/paths.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

void trim_pool(CUcontext context, CUmemoryPool pool, CUstream housekeeping, std::size_t keep) {
  const RelaxedScope api(context);
  // A trim takes only memory whose free the host has waited for. A query of an event behind the
  // free is not enough.
  check(api->cuStreamSynchronize(housekeeping), "trim a pool");
  check(api->cuMemPoolTrimTo(pool, keep), "trim a pool");
}

bool has_pools(const Device& device) {
  return device.context.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0;
}

/// How much of a pool has been given out during the current interval of expiry.
class Demand {
 public:
  struct Span {
    std::size_t least = 0;
    std::size_t most = 0;
  };

  void add(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    span_.most = std::max(span_.most, now_ += bytes);
  }
  void remove(std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    span_.least = std::min(span_.least, now_ -= bytes);
  }
  /// Begins a new interval, and returns the demand in the one that has ended.
  Span begin_interval() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(span_, {now_, now_});
  }

 private:
  detail::Mutex<detail::Lock::leaf> mutex_;
  std::size_t now_ = 0;
  Span span_;
};

class Pool final : public Resource, detail::Expiring {
 public:
  /// A pool is stamped with each queued free, so that it outlasts them, and is destroyed after its
  /// last use. That stamp costs a fence on an exposed stream.
  ///
  /// The default pool is spared the stamp. It lasts as long as its device, so it can wait until the
  /// device is idle, and each buffer's last use keeps the device busy. The pool may then be
  /// destroyed a moment before a free has run, which the driver allows.
  Pool(Device& device, const PoolOptions& options, bool is_default)
      : Resource(device, Space::cuda, Release::in_order, is_default,
                 {.is_pool = true,
                  .reuses = options.reuse && options.release_threshold_bytes == unlimited &&
                            support::is_on("TENURE_REUSE", true),
                  .max_bytes = options.max_bytes}),
        Expiring(static_cast<Owner&>(*this)),
        is_default_(is_default),
        always_kept_(
            options.release_threshold_bytes == unlimited ? 0 : options.release_threshold_bytes) {
    allow_weak_access();
    const RelaxedScope api(context.get());
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = access_for(context.ordinal).location;
    // The driver reserves addresses for the whole of a limit. So a limit beyond the device's memory
    // is left out.
    if (options.max_bytes < device_bytes) properties.maxSize = options.max_bytes;
    check(api->cuStreamCreateWithPriority(&housekeeping_, CU_STREAM_NON_BLOCKING, 0),
          "create a memory pool");
    Undo destroy_stream([&] { api->cuStreamDestroy(housekeeping_); });
    check(api->cuMemPoolCreate(&pool_, &properties), "create a memory pool");
    Undo destroy([&] { api->cuMemPoolDestroy(pool_); });
    cuuint64_t threshold = options.release_threshold_bytes;
    check(api->cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold),
          "set a pool's release threshold");
    list();
    destroy.dismiss();
    destroy_stream.dismiss();
  }

  ~Pool() override {
    detail::forget_cached(*this);
    unlist();
    release_quietly([this] {
      clean_up_later(holdings(), [current = context.get(), pool = pool_, stream = housekeeping_] {
        release_quietly([&] { trim_pool(current, pool, stream, 0); });
        release_quietly(
            [&] { check(RelaxedScope(current)->cuMemPoolDestroy(pool), "destroy a memory pool"); });
        check(RelaxedScope(current)->cuStreamDestroy(stream), "destroy a memory pool");
      });
    });
  }

  void* native() override { return pool_; }

  void* allocate(std::size_t bytes, void* stream) override {
    if (bytes > device_bytes) return nullptr;
    const RelaxedScope api(stream != nullptr ? context_for(stream, context.get()) : context.get());
    CUdeviceptr memory = 0;
    const CUresult result = api->cuMemAllocFromPoolAsync(&memory, bytes, pool_, or_ours(stream));
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "allocate");
    if (stream == nullptr) {
      Undo free([&] { api->cuMemFreeAsync(memory, housekeeping_); });
      check(api->cuStreamSynchronize(housekeeping_), "allocate");
      free.dismiss();
    }
    demand_.add(bytes);
    schedule_expiry();
    return pointer(memory);
  }

  void deallocate(void* data, std::size_t bytes, void* stream) override {
    const CUresult result = RelaxedScope(context_for(stream, context.get()))
                                ->cuMemFreeAsync(address(data), or_ours(stream));
    check_unless_dead(result, "free memory");
    demand_.remove(bytes);
  }

  void trim(std::size_t keep) override {
    if (keep != unlimited) detail::free_cached(*this);
    trim_pool(context.get(), pool_, housekeeping_, keep);
  }

  MemoryStatistics statistics() override {
    const RelaxedScope api(context.get());
    const auto read = [&](CUmemPool_attribute which) {
      cuuint64_t value = 0;
      check(api->cuMemPoolGetAttribute(pool_, which, &value), "get a pool's statistics");
      return value;
    };
    const std::size_t given = read(CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
    return {.used_bytes = given - std::min(given, detail::idle_bytes(*this)),
            .reserved_bytes = read(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT),
            .peak_reserved_bytes = read(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)};
  }

 private:
  [[nodiscard]] std::size_t reserved_bytes() const {
    cuuint64_t bytes = 0;
    check_unless_dead(
        RelaxedScope(context.get())
            ->cuMemPoolGetAttribute(pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes),
        "get a pool's size");
    return bytes;
  }

  /// Each pool takes addresses for twice the device's memory, so a process has room for only some
  /// hundreds. The pending budget therefore counts dropped pools, and `create_pool` waits while too
  /// many are pending.
  [[nodiscard]] const void* as_scarce() const noexcept { return is_default_ ? nullptr : pool_; }

  [[nodiscard]] detail::Holdings holdings() const noexcept override {
    detail::Holdings held{.scarce = as_scarce()};
    release_quietly([&] { held.memory.bytes = reserved_bytes(); });
    return held;
  }

  [[nodiscard]] detail::Holdings occupied_by(MemoryRange given) const noexcept override {
    return {.memory = given, .scarce = as_scarce()};
  }

  bool expire() override {
    const auto [least, most] = demand_.begin_interval();
    const std::size_t expired = detail::free_expired(*this);
    if (expired != 0) (void)demand_.begin_interval();
    // The pool keeps its peak use in the interval, plus half of what came and went. A steady loop
    // leaves gaps between its buffers, and would need that memory again at once.
    const std::size_t needed = most - std::min(most, expired) + (most - least) / 2;
    const std::size_t keep = std::max(needed, always_kept_);
    const std::size_t reserved = reserved_bytes();
    if (reserved > keep) trim_pool(context.get(), pool_, housekeeping_, keep);
    return reserved > always_kept_;
  }

  void open_to(int ordinal) override {
    const CUmemAccessDesc access = access_for(ordinal);
    check(RelaxedScope(context.get())->cuMemPoolSetAccess(pool_, &access, 1),
          "open a pool to a peer");
  }

  CUstream or_ours(void* stream) {
    return stream != nullptr ? static_cast<CUstream>(stream) : housekeeping_;
  }

  const bool is_default_;
  /// The release threshold that the user has set, or zero.
  const std::size_t always_kept_;
  Demand demand_;
  CUmemoryPool pool_ = nullptr;
  /// The stream for allocations and frees that name no stream. Each pool has its own, because the
  /// driver makes an allocation from a full pool wait for a free, which holds up all later work on
  /// that stream.
  CUstream housekeeping_ = nullptr;
};

}  // namespace

Ref<Allocator> make_default_pool(Device& device) {
  if (!has_pools(device)) return make_direct(device, Space::cuda);
  return make_owner<Pool>(device, PoolOptions{}, true);
}

Ref<Allocator> Device::create_pool(const PoolOptions& options) {
  if (!has_pools(*this)) {
    throw Unavailable("create a memory pool: " + properties().name +
                      " has none, as some virtual GPUs do not; use device.memory()");
  }
  detail::wait_for_scarce();
  const auto create = [&]() -> Ref<Allocator> { return make_owner<Pool>(*this, options, false); };
  try {
    return create();
  } catch (const OutOfMemory&) {
    if (detail::inside_enqueue()) throw;
  }
  detail::reclaim();  // Dropped pools may hold the addresses.
  return create();
}

}  // namespace tenure::cuda
