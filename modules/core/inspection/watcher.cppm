/// How the layers above hear of what only the core sees.
module;
#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
export module tenure.core:watcher;

import :interruption;
import :owner;

export namespace tenure::detail {

/// Follows the uses of memory, for ordered streams and the race check.
class Watcher {
 public:
  /// What a wait on the host is for: all of a timeline's work, all work, or an owner's.
  enum class Wait : std::uint8_t { timeline, everything, uses, producers };

  /// Of an owner that `watch` was given, just before its destructor. It may be inside a drop.
  virtual void released(Owner& owner) noexcept = 0;
  /// Calls `wait`, which says whether the work has ended. `subject` is null for `everything`.
  virtual bool waiting(Wait what, Owner* subject, const std::function<bool()>& wait) = 0;
  /// Such a wait has returned, with the work ended.
  virtual void waited(Wait what, Owner* subject) noexcept = 0;
  /// The host is given the address of memory.
  virtual void accessed(Owner& owner, MemoryRange memory, bool writes) = 0;

 protected:
  ~Watcher() = default;
};

/// Shows names and ranges to a profiler.
class Tracer {
 public:
  virtual void begin(std::string_view range) noexcept = 0;
  /// Of this thread's latest range.
  virtual void end() noexcept = 0;
  virtual void labelled(Owner& owner, std::string_view label) noexcept = 0;

 protected:
  ~Tracer() = default;
};

// Each is set once, and its object lasts for ever.
extern std::atomic<Watcher*> watcher;
extern std::atomic<Tracer*> tracer;

/// Whether the race check is on. Only then are `waiting` and `accessed` called.
extern std::atomic<bool> checking;
/// Whether an ordered stream has ever used memory. Only then is `waited` called.
extern std::atomic<bool> any_ordered;

/// Runs `wait` for the user, as opposed to a poll of Tenure's own.
template <class Wait>
bool wait_for_user(Watcher::Wait what, Owner* subject, const Wait& wait) {
  const bool ended = checking ? watcher.load()->waiting(what, subject, wait) : wait();
  if (ended && any_ordered) watcher.load()->waited(what, subject);
  if (any_interruption) throw_interruption(subject);
  return ended;
}

/// A range in the profiler, if there is one.
class Traced {
 public:
  inline explicit Traced(std::string_view range) noexcept : tracer_(tracer) {
    if (tracer_ != nullptr) tracer_->begin(range);
  }
  Traced(const Traced&) = delete;
  Traced& operator=(const Traced&) = delete;
  inline ~Traced() {
    if (tracer_ != nullptr) tracer_->end();
  }

 private:
  Tracer* tracer_;
};

// Unlike a handle's functions, these also work on an owner that is waiting for its release.
[[nodiscard]] std::string label_of(Owner& owner);
[[nodiscard]] bool keeps_others(Owner& owner) noexcept;
/// Visits what `keep_alive` named.
void for_each_kept(Owner& owner, const std::function<void(Owner&)>& visit);

/// For an owner that states no `memory_range`. Work that only retains it then counts as using this.
void note_adopted(Owner& owner, MemoryRange memory);
void for_each_adopted(Owner& owner, const std::function<void(MemoryRange)>& visit);

}  // namespace tenure::detail
