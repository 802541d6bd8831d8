module;
#include <concepts>
#include <cstddef>
#include <utility>
export module tenure.device:memory;

import tenure.tensor;
import :buffer;

export namespace tenure {

struct MemoryStatistics {
  /// Given out and not yet returned.
  std::size_t used_bytes = 0;
  /// Held from the system, in use or not.
  std::size_t reserved_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
};

struct AllocatorOptions {
  Place place{};
  /// `in_order` if it allocates and frees in stream order, `when_idle` if freeing stalls the
  /// device.
  Release release = Release::after_use;
  /// Released after the allocator: its device, or the resource that it draws on.
  Handle keeps_alive{};
  /// Its destructor stalls the device, so it too waits until that is idle.
  bool stalls_when_destroyed = false;
};

namespace detail {

/// What the built-in plugins and this module keep between them about one allocator.
struct AllocatorState {
  Kind buffer_kind;
  // A pool of Tenure's own sets these in its constructor.
  bool is_pool = false;
  /// Whether streams may keep what they drop: see reuse.cppm.
  bool reuses = false;
  std::size_t max_bytes = unlimited;
  /// Set if other processes can map its memory. It gives a new descriptor for an allocation.
  int (*open_descriptor)(Owner& allocator, void* data) = nullptr;
};

}  // namespace detail

/// Derive from this to supply memory, and use it through `MemoryResource(make_owner<Mine>(...))`.
/// It outlives its buffers. It is called on any thread, never in a callback, and never for 0 bytes.
///
/// `stream` is null unless the release rule is `in_order`. If not null, it is a native stream that
/// is not being captured, and the call takes effect in its order.
class Allocator : public Owner {
 public:
  /// Memory aligned to 256 bytes. If there is not enough it gives null, or throws `OutOfMemory`.
  virtual void* allocate(std::size_t bytes, void* stream) = 0;
  /// With no stream, no work uses the memory any more.
  virtual void deallocate(void* data, std::size_t bytes, void* stream) = 0;
  /// Makes an allocation at least `bytes` long where it is; false if there is not enough memory.
  /// `deallocate` then gets the largest size. Unless overridden it throws `UsageError`.
  virtual bool grow(void* data, std::size_t bytes);
  /// Returns unused memory to the system, keeping up to `keep` bytes in all.
  virtual void trim(std::size_t keep);
  [[nodiscard]] virtual MemoryStatistics statistics();

  [[nodiscard]] inline Place place() const noexcept { return place_; }
  /// What `when_idle` waits for: the device that `keeps_alive` is or draws on, or else all devices.
  [[nodiscard]] const void* domain() const noexcept override;

 protected:
  explicit Allocator(AllocatorOptions options);
  ~Allocator() override;

  /// For the message when memory runs out: the bytes that the system has free, if known.
  [[nodiscard]] virtual std::size_t free_bytes();

 private:
  friend class MemoryResource;
  friend inline detail::Holdings holdings_for(const Allocator& self, MemoryRange given) noexcept {
    return self.occupied_by(given);
  }
  friend inline detail::AllocatorState& state_of(Allocator& self) noexcept { return self.state_; }

  /// What an allocation really takes, for the pending budget. Unless overridden, `given` itself.
  [[nodiscard]] virtual detail::Holdings occupied_by(MemoryRange given) const noexcept;

  Place place_;
  detail::AllocatorState state_;
};

/// A source of buffers. See also `Stream::allocate`.
class MemoryResource : public Handle {
 public:
  MemoryResource() noexcept = default;
  template <std::derived_from<Allocator> T>
  explicit MemoryResource(Ref<T> allocator) noexcept : Handle(std::move(allocator)) {}

  /// Uninitialised memory that any stream can use at once. If there is not enough, it waits for
  /// what has been dropped, tries again, and only then throws `OutOfMemory`. For more than the
  /// resource could ever hold, it throws at once.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;
  [[nodiscard]] Tensor empty(Dims shape, DType dtype) const;

  /// The first `bytes` of the allocation that `buffer` begins, which is extended in place if it is
  /// shorter. Addresses, contents, views and work in flight are unaffected. Throws `UsageError`
  /// unless the buffer is from this resource, and that is one of virtual memory or the like.
  [[nodiscard]] Buffer grow(const Buffer& buffer, std::size_t bytes) const;

  [[nodiscard]] Place place() const;
  /// Zeros if the resource keeps none.
  [[nodiscard]] MemoryStatistics statistics() const;
  /// Returns unused memory to the system, keeping up to `keep` bytes in all. For pinned memory that
  /// waits for the device, and holds up other threads' launches meanwhile.
  void trim(std::size_t keep = 0) const;

 private:
  friend class Stream;

  [[nodiscard]] Allocator& allocator(const char* operation) const;
  /// In the order of `stream`, if that is not null and the allocator can.
  [[nodiscard]] Buffer allocate_on(Timeline* stream, std::size_t bytes) const;
  [[noreturn]] static void give_up(Allocator& source, std::size_t bytes);
};

}  // namespace tenure
