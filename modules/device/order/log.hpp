#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <vector>

#include "modules/device/order/access.hpp"
#include "modules/device/order/clock.hpp"
#include "modules/support/intervals.hpp"

namespace tenure::order {

struct Use {
  Access access;
  Moment moment;
};

/// Which lanes have uses at which addresses.
using LaneIndex = support::Intervals<Lane>;

/// One lane's latest reads, or its latest writes: of each byte only the last. They are listed both
/// by address and by time, so a search costs only as much as the shorter of its two lists.
class Log {
 public:
  /// It keeps `index` up to date with its uses.
  Log(Lane lane, LaneIndex& index) noexcept : lane_(lane), index_(index) {}

  [[nodiscard]] bool empty() const noexcept { return by_time_.empty(); }
  [[nodiscard]] std::size_t size() const noexcept { return by_time_.size(); }
  /// Zero if it is empty.
  [[nodiscard]] Position last() const noexcept {
    return empty() ? 0 : by_time_.back().moment.position;
  }

  /// `moment` is no earlier than any so far. False if it only renewed its tenant's like use.
  bool add(const Access& access, const Moment& moment);
  /// Appends the uses after `known` that conflict with `access`. They last until the next change.
  void find(const Access& access, Position known, std::vector<const Use*>& found) const;

  /// Gives the moment of the latest use that it erases, if any.
  Moment erase_through(Position position) noexcept;
  /// Takes these bytes from the uses that have no gaps.
  void erase_bytes(Address begin, Address end);
  /// All the tenant's uses lie between `begin` and `end`.
  void erase_tenant(const void* tenant, Address begin, Address end) noexcept;

 private:
  using Uses = std::list<Use>;

  /// Lists `use` before `next` in time. If that fails, nothing has changed.
  void insert(Uses::iterator next, const Use& use);
  bool add_sparse(const Access& access, const Moment& moment);
  void erase(Uses::iterator use) noexcept;
  /// The first that may reach `address`.
  [[nodiscard]] auto first_dense(Address address) const noexcept;
  [[nodiscard]] auto first_sparse(Address address) const noexcept;

  Lane lane_;
  LaneIndex& index_;
  Uses by_time_;
  /// Those that use all their bytes, which never overlap, by their first address.
  std::map<Address, Uses::iterator> dense_;
  /// The rest, which may.
  std::multimap<Address, Uses::iterator> sparse_;
  std::size_t widest_sparse_ = 0;
};

}  // namespace tenure::order
