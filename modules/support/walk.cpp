#include "modules/support/walk.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "modules/support/sum_search.hpp"

namespace tenure::support {
namespace {

using std::int64_t;
using Axis = Walk::Axis;

template <std::size_t Bytes>
void copy_row(std::byte* to, const std::byte* from, int64_t to_at, int64_t from_at, Axis row) {
  constexpr auto size = static_cast<int64_t>(Bytes);
  if (row.to == 1 && row.from == 1) {
    std::memcpy(to + to_at * size, from + from_at * size, row.extent * size);
    return;
  }
  for (int64_t i = 0; i < row.extent; ++i) {
    std::memcpy(to + (to_at + i * row.to) * size, from + (from_at + i * row.from) * size, Bytes);
  }
}

void copy_bits(std::byte* to, const std::byte* from, int64_t to_at, int64_t from_at, Axis row) {
  for (int64_t i = 0; i < row.extent; ++i) {
    const int64_t source = from_at + i * row.from;
    const int64_t target = to_at + i * row.to;
    const std::byte bit = (from[source >> 3] >> (source & 7)) & std::byte{1};
    to[target >> 3] = (to[target >> 3] & ~(std::byte{1} << (target & 7))) | bit << (target & 7);
  }
}

template <class Visit>
void for_each_row(std::span<const Axis> axes, int64_t to, int64_t from, const Visit& visit) {
  if (axes.empty()) return visit(to, from);
  const Axis outer = axes.back();
  for (int64_t i = 0; i < outer.extent; ++i) {
    for_each_row(axes.first(axes.size() - 1), to + i * outer.to, from + i * outer.from, visit);
  }
}

}  // namespace

Walk::Walk(void* to, const void* from, std::vector<Axis> axes, int64_t element_bits)
    : to_(static_cast<std::byte*>(to)),
      from_(static_cast<const std::byte*>(from)),
      axes_(std::move(axes)) {
  std::erase_if(axes_,
                [&](Axis axis) { return axis.extent == 1 || (axis.to == 0 && from == nullptr); });
  for (Axis& axis : axes_) {
    axis.to *= element_bits;
    axis.from *= element_bits;
    const int64_t to_end = (axis.extent - 1) * axis.to;
    const int64_t from_end = (axis.extent - 1) * axis.from;
    if (axis.to < 0 && to_end % 8 == 0 && from_end % 8 == 0) {
      to_ += to_end / 8;
      from_ += from_end / 8;
      axis = {axis.extent, -axis.to, -axis.from};
    }
  }
  std::ranges::sort(axes_, {}, [](Axis axis) { return std::abs(axis.to); });
  axes_.insert(axes_.begin(), {element_bits, 1, 1});
  merge_axes();
  widen_unit();
}

void Walk::merge_axes() {
  const auto continues = [](int64_t extent, int64_t step, int64_t next) {
    int64_t end = 0;
    return !__builtin_mul_overflow(extent, step, &end) && end == next;
  };
  auto last = axes_.begin();
  for (auto next = last + 1; next != axes_.end(); ++next) {
    if (continues(last->extent, last->to, next->to) &&
        continues(last->extent, last->from, next->from)) {
      last->extent *= next->extent;
    } else {
      *++last = *next;
    }
  }
  axes_.erase(last + 1, axes_.end());
}

void Walk::widen_unit() {
  const auto outer = std::span(axes_).subspan(1);
  auto lengths = static_cast<std::uint64_t>(128 | axes_[0].extent);
  lengths |= 8 * (reinterpret_cast<std::uintptr_t>(to_) | reinterpret_cast<std::uintptr_t>(from_));
  for (const Axis axis : outer) lengths |= static_cast<std::uint64_t>(axis.to | axis.from);
  if (lengths % 8 == 0) unit_bits_ = static_cast<int>(lengths & -lengths);
  axes_[0].extent /= unit_bits_;
  for (Axis& axis : outer) axis = {axis.extent, axis.to / unit_bits_, axis.from / unit_bits_};
  if (axes_[0].extent == 1 && !outer.empty()) axes_.erase(axes_.begin());
}

bool Walk::is_one_run() const noexcept {
  return unit_bits_ >= 8 && axes_.size() == 1 && axes_[0].to == 1 && axes_[0].from == 1;
}

bool Walk::may_write_twice() const noexcept {
  int64_t reach = 0;
  for (const Axis axis : axes_) {
    if (std::abs(axis.to) <= reach) return true;
    reach += (axis.extent - 1) * std::abs(axis.to);
  }
  return false;
}

bool Walk::may_overlap() const {
  // The two views overlap if some sum of strides up from the destination's lowest unit meets some
  // sum of strides down from the source's highest.
  const auto bytes = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(from_) -
                                          reinterpret_cast<std::uintptr_t>(to_));
  int64_t distance = unit_bits_ == 1 ? bytes * 8 : bytes / (unit_bits_ / 8);
  int64_t reach = 0;
  for (const Axis axis : axes_) {
    distance +=
        (axis.extent - 1) * (std::max<int64_t>(axis.from, 0) - std::min<int64_t>(axis.to, 0));
    reach += (axis.extent - 1) * (std::abs(axis.to) + std::abs(axis.from));
  }
  if (distance < 0 || distance > reach) return false;
  std::map<int64_t, int64_t> times_by_step;
  for (const Axis axis : axes_) {
    times_by_step[std::abs(axis.to)] += axis.extent - 1;
    times_by_step[std::abs(axis.from)] += axis.extent - 1;
  }
  times_by_step.erase(0);
  return SumSearch(times_by_step).may_reach(distance);
}

void Walk::run(std::span<const std::byte> value) const noexcept {
  const auto row = unit_bits_ == 128  ? copy_row<16>
                   : unit_bits_ == 64 ? copy_row<8>
                   : unit_bits_ == 32 ? copy_row<4>
                   : unit_bits_ == 16 ? copy_row<2>
                   : unit_bits_ == 8  ? copy_row<1>
                                      : copy_bits;
  const std::byte* from = from_ != nullptr ? from_ : value.data();
  for_each_row(std::span(axes_).subspan(1), 0, 0,
               [&](int64_t to_at, int64_t from_at) { row(to_, from, to_at, from_at, axes_[0]); });
}

}  // namespace tenure::support
