// Tenure's memory for libraries that allocate by address, such as Thrust and CUB.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <tenure/cu/stream.hpp>
#include <unordered_map>
#include <utility>

namespace tenure::cu {
namespace detail {

/// Holds the buffers whose addresses a library has been given and has not yet returned.
class Lent {
 public:
  /// Allocates in stream order, so raw work that is queued on the stream afterwards may use the
  /// memory.
  void* allocate(const Stream& stream, std::size_t bytes) {
    const Buffer buffer = stream.allocate(bytes != 0 ? bytes : 1);
    const std::scoped_lock lock(mutex_);
    return buffers_.emplace(buffer.data(), buffer).first->first;
  }

  /// Frees the memory after all the work queued on the stream so far, including raw work.
  void deallocate(const Stream& stream, void* data) {
    std::unique_lock lock(mutex_);
    const auto buffer = buffers_.extract(data);
    lock.unlock();
    if (buffer) stream.retain(buffer.mapped());
  }

 private:
  std::mutex mutex_;
  std::unordered_map<void*, Buffer> buffers_;
};

inline std::shared_ptr<Lent> make_lent() {
  // `std::make_shared` has a static variable, which prevents unloading. See <tenure/cu.hpp>.
  return std::shared_ptr<Lent>(new Lent);  // NOLINT(modernize-make-shared)
}

}  // namespace detail

/// An allocator that gives Thrust its temporary memory from Tenure's pool, in one stream's order.
///
/// Use it inside `Stream::lend_briefly`. Copies of an allocator may free each other's memory.
///
/// ```cuda
/// // At namespace scope.
/// #include <thrust/execution_policy.h>
/// #include <thrust/sort.h>
///
/// void sort_values(const cu::Tensor& values) {
///   float* first = values.native<float*>();
///   stream.lend_briefly({values}, [&](void* native) {
///     cu::ThrustAllocator allocator(stream);
///     thrust::sort(thrust::cuda::par(allocator).on(cudaStream_t(native)), first,
///                  first + values.size());
///   });
/// }
/// ```
class ThrustAllocator {
 public:
  /// The unit of allocation, which Thrust requires to be a byte.
  using value_type = char;  // NOLINT(readability-identifier-naming): the standard's name.

  /// Makes an allocator for work on `stream`.
  ///
  /// Throws nothing.
  explicit ThrustAllocator(Stream stream) : stream_(std::move(stream)) {}

  /// Allocates uninitialised memory for work that is queued on the stream afterwards.
  ///
  /// @throws Error with `TENURE_OUT_OF_MEMORY` if there is no room, even after queued work has
  ///   finished.
  /// @throws Error with `TENURE_USAGE_ERROR` if it is called inside `enqueue` or `invoke`.
  /// @throws Error with `TENURE_DEVICE_ERROR` if the driver refuses the call.
  [[nodiscard]] char* allocate(std::size_t bytes) {
    return static_cast<char*>(lent_->allocate(stream_, bytes));
  }

  /// Frees memory once the work queued on the stream so far has finished, without waiting.
  ///
  /// Thrust calls this from destructors, so a device failure is left for the stream's next wait to
  /// report.
  void deallocate(char* data, std::size_t /*bytes*/) noexcept try {
    lent_->deallocate(stream_, data);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }

  /// True if the allocators are copies of one original, and so can free each other's memory.
  friend bool operator==(const ThrustAllocator& a, const ThrustAllocator& b) noexcept {
    return a.lent_ == b.lent_;
  }
  /// True if the allocators cannot free each other's memory.
  friend bool operator!=(const ThrustAllocator& a, const ThrustAllocator& b) noexcept {
    return !(a == b);
  }

 private:
  Stream stream_;
  std::shared_ptr<detail::Lent> lent_ = detail::make_lent();
};

}  // namespace tenure::cu
