module;
#include <memory>
#include <vector>
module tenure.core;

import :track;

namespace tenure::detail {

void PatientWork::withhold(Withheld& keeper) noexcept { track_.withhold(keeper); }
void PatientWork::flush() { track_.flush(); }

bool is_exposed(Timeline& timeline) noexcept { return Track::of(timeline).exposed(); }
bool withholds(Timeline& timeline) noexcept { return Track::of(timeline).withholds(); }

bool has_releases_to_queue(Timeline& timeline) noexcept {
  return Track::of(timeline).requested(Track::release_in_order);
}

void flush(Timeline& timeline) { Track::of(timeline).lock_and_flush(); }

void flush_uses(Owner& owner) {
  if (edges_of(owner).has_dependents()) gather_stamps(owner);
  if (stamps_of(owner).known_unused()) return;
  for (const Point& use : stamps_of(owner).unfinished_uses()) {
    Track::of(*use.timeline).lock_and_flush();
  }
}

}  // namespace tenure::detail
