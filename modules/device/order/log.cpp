#include "modules/device/order/log.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tenure::order {

auto Log::first_dense(Address address) const noexcept {
  auto entry = dense_.upper_bound(address);
  if (entry != dense_.begin() && std::prev(entry)->second->access.end > address) --entry;
  return entry;
}

auto Log::first_sparse(Address address) const noexcept {
  return sparse_.lower_bound(address - std::min<Address>(address, widest_sparse_));
}

bool Log::add(const Access& access, const Moment& moment) {
  if (access.lattice) return add_sparse(access, moment);
  // A loop uses the same ranges again, which needs no allocation.
  if (const auto same = dense_.find(access.begin);
      same != dense_.end() && same->second->access.end == access.end) {
    Use& use = *same->second;
    const bool moved_in = use.access.tenant != access.tenant;
    use.access = access;
    use.moment = moment;
    by_time_.splice(by_time_.end(), by_time_, same->second);
    return moved_in;
  }
  erase_bytes(access.begin, access.end);
  insert(by_time_.end(), {access, moment});
  return true;
}

void Log::insert(Uses::iterator next, const Use& use) {
  const Access& access = use.access;
  Uses made{use};
  index_.insert(access.begin, access.end, lane_);
  try {
    access.lattice ? (void)sparse_.emplace(access.begin, made.begin())
                   : (void)dense_.emplace(access.begin, made.begin());
  } catch (...) {
    index_.erase(access.begin, access.end, lane_);
    throw;
  }
  by_time_.splice(next, made);
}

void Log::erase_bytes(Address begin, Address end) {
  for (auto entry = first_dense(begin); entry != dense_.end() && entry->first < end;) {
    const Uses::iterator old = (entry++)->second;
    if (old->access.end > end) {
      Use rest = *old;
      rest.access.begin = end;
      insert(old, rest);
    }
    if (old->access.begin < begin) {
      index_.insert(old->access.begin, begin, lane_);
      index_.erase(old->access.begin, std::exchange(old->access.end, begin), lane_);
    } else {
      erase(old);
    }
  }
}

bool Log::add_sparse(const Access& access, const Moment& moment) {
  for (auto [entry, end] = sparse_.equal_range(access.begin); entry != end; ++entry) {
    if (*entry->second->access.lattice != *access.lattice) continue;
    erase(entry->second);
    break;
  }
  insert(by_time_.end(), {access, moment});
  widest_sparse_ = std::max<std::size_t>(widest_sparse_, access.end - access.begin);
  return true;
}

void Log::find(const Access& access, Position known, std::vector<const Use*>& found) const {
  if (last() <= known) return;
  const auto consider = [&](const Use& use) {
    if (use.moment.position > known && conflict(use.access, access)) found.push_back(&use);
  };
  const auto is_near = [&](const auto& index, auto entry) {
    return entry != index.end() && entry->first < access.end;
  };
  const auto dense = first_dense(access.begin);
  const auto sparse = first_sparse(access.begin);

  // Steps through both lists together, to learn which is the shorter.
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

void Log::erase(Uses::iterator use) noexcept {
  if (use->access.lattice) {
    const auto [first, end] = sparse_.equal_range(use->access.begin);
    sparse_.erase(
        std::find_if(first, end, [use](const auto& entry) { return entry.second == use; }));
    if (sparse_.empty()) widest_sparse_ = 0;
  } else {
    dense_.erase(use->access.begin);
  }
  index_.erase(use->access.begin, use->access.end, lane_);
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

void Log::erase_tenant(const void* tenant, Address begin, Address end) noexcept {
  const auto sweep = [&](const auto& index) {
    for (auto entry = index.lower_bound(begin); entry != index.end() && entry->first < end;) {
      if (const Uses::iterator use = (entry++)->second; use->access.tenant == tenant) erase(use);
    }
  };
  sweep(dense_);
  sweep(sparse_);
}

}  // namespace tenure::order
