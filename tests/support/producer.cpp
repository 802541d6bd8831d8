#include <numeric>

#include "tests/support/producer.hpp"

namespace tenure::test {
namespace {

template <class Managed>
struct Gift {
  Managed managed{};
  Description description;
  std::function<void()> release;
  Probe probe;
};

template <class Managed>
Managed* wrap(void* data, Description&& description, std::function<void()>&& release,
              const Probe& probe) {
  auto* gift = new Gift<Managed>{
      .description = std::move(description), .release = std::move(release), .probe = probe};
  Description& kept = gift->description;
  gift->managed.dl_tensor = {.data = data,
                             .device = kept.device,
                             .ndim = static_cast<std::int32_t>(kept.shape.size()),
                             .dtype = kept.dtype,
                             .shape = kept.shape.empty() ? nullptr : kept.shape.data(),
                             .strides = kept.strides.empty() ? nullptr : kept.strides.data(),
                             .byte_offset = kept.byte_offset};
  gift->managed.manager_ctx = gift;
  gift->managed.deleter = [](Managed* managed) {
    const std::unique_ptr<Gift<Managed>> mine(static_cast<Gift<Managed>*>(managed->manager_ctx));
    if (mine->release) mine->release();
    mine->probe.count();
  };
  return &gift->managed;
}

}  // namespace

DLManagedTensorVersioned* Producer::give(void* data, Description description,
                                         std::function<void()> release) const {
  const std::uint64_t flags = description.flags;
  auto* managed =
      wrap<DLManagedTensorVersioned>(data, std::move(description), std::move(release), deleter);
  managed->version = {DLPACK_MAJOR_VERSION, 1};
  managed->flags = flags;
  return managed;
}

DLManagedTensor* Producer::give_legacy(void* data, Description description,
                                       std::function<void()> release) const {
  return wrap<DLManagedTensor>(data, std::move(description), std::move(release), deleter);
}

DLManagedTensorVersioned* Producer::give_counting(std::vector<std::int64_t> shape) const {
  const auto count = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
  auto values = std::make_shared<std::vector<int>>(count);
  std::iota(values->begin(), values->end(), 0);
  return give(values->data(), {.shape = std::move(shape)},
              [values] { std::ranges::fill(*values, -1); });
}

DLManagedTensorVersioned* Producer::give(const Buffer& storage) const {
  const Place place = storage.place();
  const DLDeviceType type = place.space == Space::cuda     ? kDLCUDA
                            : place.space == Space::pinned ? kDLCUDAHost
                                                           : kDLCPU;
  return give(storage.data(),
              {.shape = {static_cast<std::int64_t>(storage.size() / sizeof(int))},
               .device = {type, place.ordinal}},
              [storage] {});
}

}  // namespace tenure::test
