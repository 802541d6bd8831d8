/// How a batch fits in: work that has its tick and its stamps, but is not on the queue yet.
module;
#include <span>
export module tenure.core:withholding;

import :owner;
import :progress;
import :timeline;

export namespace tenure::detail {

/// Keeps such work. Until it is flushed no fence covers it, so all that it uses stays alive.
/// Whatever needs the queue's real position flushes first. A drop or a poll never does.
class Withheld {
 public:
  /// Puts the work on the queue, in order, and leaves out what fails. The timeline is locked.
  virtual void flush() noexcept = 0;

 protected:
  ~Withheld() = default;
};

/// A `Work` that does not flush as it begins. If work is withheld, its tick is too.
class PatientWork : private Work {
 public:
  inline PatientWork(Timeline& timeline, std::span<Owner* const> uses)
      : Work(timeline, nullptr, uses, Flushing::never) {}
  inline PatientWork(Timeline& timeline, Owner& product)
      : Work(timeline, &product, {}, Flushing::never) {}

  using Work::commit;
  using Work::diverted;

  // These need a work that is not diverted.

  /// Call it before `commit`. `keeper` has the work, and must last until it has been flushed.
  void withhold(Withheld& keeper) noexcept;
  void flush();
};

// These take no lock.
[[nodiscard]] bool is_exposed(Timeline& timeline) noexcept;
[[nodiscard]] bool withholds(Timeline& timeline) noexcept;
/// Whether releases are waiting for the timeline's next enqueue.
[[nodiscard]] bool has_releases_to_queue(Timeline& timeline) noexcept;

void flush(Timeline& timeline);
/// Flushes each timeline on which withheld work uses `owner`, by any route.
void flush_uses(Owner& owner);

}  // namespace tenure::detail
