/// Tenure's memory for libraries that ask for it by address, such as Thrust and CUB.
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

/// The buffers that are out as bare addresses.
class Lent {
 public:
  /// Raw work that is then put on the stream may use it.
  void* allocate(const Stream& stream, std::size_t bytes) {
    const Buffer buffer = stream.allocate(bytes != 0 ? bytes : 1);
    const std::scoped_lock lock(mutex_);
    return buffers_.emplace(buffer.data(), buffer).first->first;
  }

  /// It outlives the stream's work so far, whoever queued that.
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
  // `std::make_shared` has a static variable. See <tenure/cu.hpp>.
  return std::shared_ptr<Lent>(new Lent);  // NOLINT(modernize-make-shared)
}

}  // namespace detail

/// Temporaries in one stream's order. Copies share what they have given out.
///
///     stream.lend_briefly({x}, [&](void* native) {
///       thrust::sort(thrust::cuda::par(ThrustAllocator(stream)).on(cudaStream_t(native)), first,
///       last);
///     });
class ThrustAllocator {
 public:
  using value_type = char;  // NOLINT(readability-identifier-naming): the standard's name.

  explicit ThrustAllocator(Stream stream) : stream_(std::move(stream)) {}

  [[nodiscard]] char* allocate(std::size_t bytes) {
    return static_cast<char*>(lent_->allocate(stream_, bytes));
  }
  /// Thrust calls it from destructors, so a failure is left for the stream's next wait to report.
  void deallocate(char* data, std::size_t /*bytes*/) noexcept try {
    lent_->deallocate(stream_, data);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }

  friend bool operator==(const ThrustAllocator& a, const ThrustAllocator& b) noexcept {
    return a.lent_ == b.lent_;
  }
  friend bool operator!=(const ThrustAllocator& a, const ThrustAllocator& b) noexcept {
    return !(a == b);
  }

 private:
  Stream stream_;
  std::shared_ptr<detail::Lent> lent_ = detail::make_lent();
};

}  // namespace tenure::cu
