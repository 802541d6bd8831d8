#pragma once

#include <algorithm>
#include <boost/container/small_vector.hpp>
#include <boost/intrusive/list.hpp>
#include <chrono>

namespace tenure::detail {

/// The releases that threads have taken from the collector and not yet finished. `synchronize`
/// promises that owners whose work has finished are released, so it waits for the releases that
/// concern its timeline.
///
/// The collector's lock guards the list.
class Releases {
 public:
  using Clock = std::chrono::steady_clock;

  /// Nobody waits for a release that is older than this. It may need a lock that the waiting thread
  /// holds, such as Python's GIL, or may never end.
  static constexpr std::chrono::milliseconds patience{250};

  /// Lives on the releasing thread's stack.
  struct Entry : boost::intrusive::list_base_hook<> {
    Clock::time_point began = Clock::now();
    /// The timelines that the release concerns. If the list is empty, it concerns all.
    boost::container::small_vector<const void*, 4> timelines;
  };

  void add(Entry& entry) noexcept { entries_.push_back(entry); }
  void remove(Entry& entry) noexcept { entries_.erase(entries_.iterator_to(entry)); }

  /// Whether any release that began by `asked` is still worth waiting for at `now`. With a null
  /// `timeline`, every release counts.
  [[nodiscard]] bool worth_waiting(const void* timeline, Clock::time_point asked,
                                   Clock::time_point now) const noexcept {
    return std::ranges::any_of(entries_, [&](const Entry& entry) {
      return entry.began <= asked && now - entry.began < patience &&
             (timeline == nullptr || entry.timelines.empty() ||
              std::ranges::count(entry.timelines, timeline) != 0);
    });
  }

 private:
  boost::intrusive::list<Entry> entries_;
};

}  // namespace tenure::detail
