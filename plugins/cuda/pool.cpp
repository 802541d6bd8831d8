/// Stream-ordered device memory.
module;
#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <utility>
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

class Pool final : public Allocator {
 public:
  Pool(Context& context, std::size_t release_threshold)
      : Allocator({.place = {.space = Space::cuda, .ordinal = context.ordinal},
                   .release = Release::in_order,
                   .depends_on = Handle::share(context)}),
        context_(context) {
    const RelaxedScope api(context_.get());
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = context.ordinal;
    (void)context_.housekeeping();  // Now, so that a release needs nothing that can fail.
    check(api->cuMemPoolCreate(&pool_, &properties), "create a memory pool");
    Undo destroy([&] { api->cuMemPoolDestroy(pool_); });
    cuuint64_t threshold = release_threshold;
    check(api->cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold),
          "set a pool's release threshold");
    destroy.dismiss();
  }

  ~Pool() override {
    release_quietly([this] {
      check(RelaxedScope(context_.get())->cuMemPoolDestroy(pool_), "destroy a memory pool");
    });
  }

  void* native() override { return pool_; }

  void* allocate(std::size_t bytes, void* stream) override {
    const RelaxedScope api(context_.get());
    CUdeviceptr memory = 0;
    const CUresult result = api->cuMemAllocFromPoolAsync(&memory, bytes, pool_, or_ours(stream));
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "allocate");
    if (stream == nullptr) {
      Undo free([&] { api->cuMemFreeAsync(memory, context_.housekeeping()); });
      check(api->cuStreamSynchronize(context_.housekeeping()), "allocate");
      free.dismiss();
    }
    return pointer(memory);
  }

  void deallocate(void* data, std::size_t /*bytes*/, void* stream) override {
    const CUresult result =
        RelaxedScope(context_.get())->cuMemFreeAsync(address(data), or_ours(stream));
    if (!ends_all_work(result)) check(result, "free memory");
  }

  void trim(std::size_t keep) override {
    const RelaxedScope api(context_.get());
    // The pool gives back only what the host has seen to be free.
    check(api->cuStreamSynchronize(context_.housekeeping()), "trim a pool");
    check(api->cuMemPoolTrimTo(pool_, keep), "trim a pool");
  }

  MemoryStatistics statistics() override {
    const RelaxedScope api(context_.get());
    const auto read = [&](CUmemPool_attribute which) {
      cuuint64_t value = 0;
      check(api->cuMemPoolGetAttribute(pool_, which, &value), "get a pool's statistics");
      return value;
    };
    return {.used = read(CU_MEMPOOL_ATTR_USED_MEM_CURRENT),
            .reserved = read(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT),
            .peak_reserved = read(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)};
  }

 private:
  std::size_t free_bytes() override { return context_.free_bytes(); }

  CUstream or_ours(void* stream) {
    return stream != nullptr ? static_cast<CUstream>(stream) : context_.housekeeping();
  }

  Context& context_;
  CUmemoryPool pool_ = nullptr;
};

}  // namespace

MemoryResource make_pool(Context& context, std::size_t release_threshold) {
  return MemoryResource(make_owner<Pool>(context, release_threshold));
}

}  // namespace tenure::cuda
