/// Gives back the memory that resources keep for later allocations, once the program has stopped
/// using it. Time is cut into intervals of 5 seconds, and what was unused for a whole one goes.
export module tenure.device:expiry;

import tenure.tensor;

export namespace tenure::detail {

/// Ends the current interval for every resource. A background thread calls it.
void expire_unused_memory() noexcept;

/// A second base class for an `Allocator` that keeps memory in reserve.
class Expiring {
 public:
  Expiring(const Expiring&) = delete;
  Expiring& operator=(const Expiring&) = delete;

 protected:
  /// `self` is the allocator, which must call `allow_weak_access`.
  explicit Expiring(Owner& self) noexcept;
  virtual ~Expiring();

  /// Call it when the reserve may have grown.
  void schedule_expiry() noexcept;

 private:
  friend void expire_unused_memory() noexcept;

  /// Ends an interval, and gives back what was unused throughout. If it returns false or throws, it
  /// is not called again until after `schedule_expiry`.
  virtual bool expire() = 0;

  Owner& self_;
};

}  // namespace tenure::detail
