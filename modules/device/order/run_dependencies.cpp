#include "modules/device/order/run_dependencies.hpp"

#include <bit>

namespace tenure::order {

RunDependencies::Set RunDependencies::add(std::size_t position,
                                          std::span<const ByteAccess> accesses) {
  if (accesses.size() > most_accesses) return add_serial(position);
  const Set command = Set{1} << position;
  Set conflicts = serial_;
  for (const ByteAccess& access : accesses) conflicts |= note(command, access);
  Set after = with_ancestors(conflicts & (command - 1));

  // The command extends a branch that it already follows. Failing that it begins a new branch or,
  // if there are `most_branches` already, extends the oldest.
  tips_ &= command - 1;
  if ((tips_ & after) == 0 && std::popcount(tips_) == most_branches)
    after |= with_ancestors(Set{1} << std::countr_zero(tips_));
  tips_ = (tips_ & ~std::bit_floor(tips_ & after)) | command;
  return ancestors_[position] = after;
}

RunDependencies::Set RunDependencies::add_serial(std::size_t position) noexcept {
  ranges_.clear();
  serial_ = tips_ = Set{1} << position;
  return ancestors_[position] = serial_ - 1;
}

void RunDependencies::clear() noexcept {
  ranges_.clear();
  serial_ = tips_ = 0;
}

RunDependencies::Set RunDependencies::note(Set command, const ByteAccess& access) {
  Set conflicts = 0;
  Range* same = nullptr;
  for (Range& range : ranges_) {
    if (range.begin >= access.end || access.begin >= range.end) continue;
    conflicts |= range.writers | (access.writes ? range.readers : 0);
    if (range.begin == access.begin && range.end == access.end) same = &range;
  }
  if (same == nullptr) same = &ranges_.emplace_back(Range{access.begin, access.end, 0, 0});
  (access.writes ? same->writers : same->readers) |= command;
  return conflicts;
}

RunDependencies::Set RunDependencies::with_ancestors(Set commands) const noexcept {
  Set all = 0;
  while (const Set left = commands & ~all) {
    all |= std::bit_floor(left) | ancestors_[std::bit_width(left) - 1];
  }
  return all;
}

}  // namespace tenure::order
