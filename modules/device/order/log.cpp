#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "modules/device/order/log.hpp"
#include "modules/support/sum_search.hpp"

namespace tenure::order {

bool conflict(const ByteAccess& a, const ByteAccess& b) {
  if (!(a.writes || b.writes) || a.begin >= b.end || b.begin >= a.end) return false;
  if (a.exclusive && b.exclusive && a.allocation != b.allocation) return false;
  if (!a.lattice && !b.lattice) return true;
  // Two layouts overlap if some sum of strides up from the lowest byte of `a` meets some sum of
  // strides down from the highest byte of `b`.
  std::map<std::int64_t, std::int64_t> times_by_step;
  for (const ByteAccess* each : {&a, &b}) {
    const auto span = static_cast<std::int64_t>(each->end - each->begin);
    times_by_step[1] += (each->lattice ? each->lattice->element_bytes : span) - 1;
    if (!each->lattice) continue;
    for (const Lattice::Axis axis : each->lattice->axes)
      times_by_step[axis.step] += axis.extent - 1;
  }
  times_by_step.erase(0);
  return support::SumSearch(times_by_step)
      .may_reach(static_cast<std::int64_t>(b.end - 1 - a.begin));
}

auto Log::first_dense(Address address) const noexcept {
  auto entry = dense_.upper_bound(address);
  if (entry != dense_.begin() && std::prev(entry)->second->access.end > address) --entry;
  return entry;
}

auto Log::first_sparse(Address address) const noexcept {
  return sparse_.lower_bound(address - std::min<Address>(address, widest_sparse_));
}

bool Log::add(const ByteAccess& access, const Moment& moment) {
  if (access.lattice) return add_sparse(access, moment);
  // A loop uses the same ranges again and again. Renewing the entry in place allocates nothing.
  if (const auto same = dense_.find(access.begin);
      same != dense_.end() && same->second->access.end == access.end) {
    Entry& use = *same->second;
    const bool moved_in = use.access.allocation != access.allocation;
    use.access = access;
    use.moment = moment;
    by_time_.splice(by_time_.end(), by_time_, same->second);
    return moved_in;
  }
  erase_bytes(access.begin, access.end);
  insert(by_time_.end(), {access, moment});
  return true;
}

void Log::insert(Entries::iterator next, const Entry& use) {
  const ByteAccess& access = use.access;
  Entries made{use};
  index_.insert(access.begin, access.end, queue_);
  try {
    access.lattice ? (void)sparse_.emplace(access.begin, made.begin())
                   : (void)dense_.emplace(access.begin, made.begin());
  } catch (...) {
    index_.erase(access.begin, access.end, queue_);
    throw;
  }
  by_time_.splice(next, made);
}

void Log::erase_bytes(Address begin, Address end) {
  for (auto entry = first_dense(begin); entry != dense_.end() && entry->first < end;) {
    const Entries::iterator old = (entry++)->second;
    if (old->access.end > end) {
      Entry rest = *old;
      rest.access.begin = end;
      insert(old, rest);
    }
    if (old->access.begin < begin) {
      index_.insert(old->access.begin, begin, queue_);
      index_.erase(old->access.begin, std::exchange(old->access.end, begin), queue_);
    } else {
      erase(old);
    }
  }
}

bool Log::add_sparse(const ByteAccess& access, const Moment& moment) {
  for (auto [entry, end] = sparse_.equal_range(access.begin); entry != end; ++entry) {
    if (*entry->second->access.lattice != *access.lattice) continue;
    erase(entry->second);
    break;
  }
  insert(by_time_.end(), {access, moment});
  widest_sparse_ = std::max<std::size_t>(widest_sparse_, access.end - access.begin);
  return true;
}

void Log::find(const ByteAccess& access, Position known, std::vector<const Entry*>& found) const {
  if (last() <= known) return;
  const auto consider = [&](const Entry& use) {
    if (use.moment.position > known && conflict(use.access, access)) found.push_back(&use);
  };
  const auto is_near = [&](const auto& index, auto entry) {
    return entry != index.end() && entry->first < access.end;
  };
  const auto dense = first_dense(access.begin);
  const auto sparse = first_sparse(access.begin);

  // Steps through the entries by time and by address together, and searches whichever list ends
  // first.
  auto recent = by_time_.rbegin();
  for (auto [one, other] = std::pair(dense, sparse);
       is_near(dense_, one) || is_near(sparse_, other);) {
    if (recent == by_time_.rend() || recent->moment.position <= known) {
      std::for_each(by_time_.rbegin(), recent, consider);
      return;
    }
    ++recent;
    is_near(dense_, one) ? (void)++one : (void)++other;
  }
  for (auto entry = dense; is_near(dense_, entry); ++entry) consider(*entry->second);
  for (auto entry = sparse; is_near(sparse_, entry); ++entry) consider(*entry->second);
}

void Log::erase(Entries::iterator use) noexcept {
  if (use->access.lattice) {
    const auto [first, end] = sparse_.equal_range(use->access.begin);
    sparse_.erase(
        std::find_if(first, end, [use](const auto& entry) { return entry.second == use; }));
    if (sparse_.empty()) widest_sparse_ = 0;
  } else {
    dense_.erase(use->access.begin);
  }
  index_.erase(use->access.begin, use->access.end, queue_);
  by_time_.erase(use);
}

Moment Log::erase_through(Position position) noexcept {
  Moment latest;
  while (!empty() && by_time_.front().moment.position <= position) {
    latest = std::move(by_time_.front().moment);
    erase(by_time_.begin());
  }
  return latest;
}

void Log::erase_allocation(const void* allocation, Address begin, Address end) noexcept {
  const auto sweep = [&](const auto& index) {
    for (auto entry = index.lower_bound(begin); entry != index.end() && entry->first < end;) {
      if (const Entries::iterator use = (entry++)->second; use->access.allocation == allocation)
        erase(use);
    }
  };
  sweep(dense_);
  sweep(sparse_);
}

}  // namespace tenure::order
