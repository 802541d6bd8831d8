#include "modules/device/backend/run_cutter.hpp"

#include <algorithm>
#include <bit>

namespace tenure::detail {

RunCutter::RunCutter() { recent_.reserve(longest + 1); }

void RunCutter::begin_batch() noexcept {
  recent_.clear();
  periods_ = streak_ = wanted_length_ = 0;
}

bool RunCutter::cuts_before(std::uintptr_t name) noexcept {
  // The device has nothing to do until the first run ends.
  const std::size_t limit = wanted_length_ == 0 ? longest / 2 : longest;
  if (length_ < shortest || (length_ < limit && !is_boundary(name))) return false;
  wanted_length_ = std::min(3 * length_, longest);
  return true;
}

bool RunCutter::is_boundary(std::uintptr_t name) const noexcept {
  const std::size_t period = std::countr_zero(periods_) + 1;
  if (periods_ != 0 && streak_ >= std::max(period, shortest)) {
    return length_ + period > wanted_length_ && length_ % period == 0 &&
           (distances_of(name) >> (period - 1) & 1U) != 0;
  }
  const auto first = std::ranges::find_if(recent_, [name](const Recent& each) {
    return std::popcount(each.distances) + (each.name == name ? 1 : 0) > 1;
  });
  return first != recent_.end() && first->name == name;
}

RunCutter::Distances RunCutter::distances_of(std::uintptr_t name) const noexcept {
  const auto known = std::ranges::find(recent_, name, &Recent::name);
  return known != recent_.end() ? known->distances : 0;
}

void RunCutter::add(std::uintptr_t name) noexcept {
  Distances seen = 0;
  for (Recent& each : recent_) {
    const bool is_this = each.name == name;
    seen |= is_this ? each.distances : 0;
    each.distances = each.distances << 1U | (is_this ? 1 : 0);
  }
  if (seen == 0) {
    std::erase_if(recent_, [](const Recent& each) { return each.distances == 0; });
    if (distances_of(name) == 0) recent_.push_back({name, 1});
  }
  const bool continues = (periods_ & seen) != 0;
  periods_ = continues ? periods_ & seen : seen;
  streak_ = continues ? streak_ + 1 : 1;
  ++length_;
}

}  // namespace tenure::detail
