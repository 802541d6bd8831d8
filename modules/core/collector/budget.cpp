#include "modules/core/collector/budget.hpp"

#include <algorithm>
#include <array>
#include <cassert>
#include <iterator>
#include <limits>
#include <new>
#include <utility>

namespace tenure::detail {

Budget::Coverage& Budget::Account::exact() {
  auto first = claims.end();
  while (first != claims.begin() && !std::prev(first)->covered) --first;
  for (; first != claims.end(); ++first) {
    coverage.add(first->range);
    first->covered = true;
  }
  return coverage;
}

Budget::Charge Budget::add(Claim claim) noexcept {
  if (claim.range.bytes == 0 && claim.scarce == nullptr) return {};
  try {
    Account& account = accounts_[claim.domain];
    if (spares_.empty()) spares_.emplace_back();
    if (claim.scarce != nullptr) ++scarce_[claim.scarce];
    const auto added = spares_.begin();
    *added = claim;
    account.claims.splice(account.claims.end(), spares_, added);
    account.sum += claim.range.bytes;
    if (account.sum > limit_) review();
    return {claim.range, added};
  } catch (const std::bad_alloc&) {
    return {};
  }
}

void Budget::remove(const Charge& charge) noexcept {
  if (!charge.claim) return;
  const auto claim = *charge.claim;
  if (claim->scarce != nullptr) {
    const auto thing = scarce_.find(claim->scarce);
    if (--thing->second == 0) scarce_.erase(thing);
  }
  const auto found = accounts_.find(claim->domain);
  assert(found != accounts_.end());
  Account& account = found->second;
  if (claim->covered) account.coverage.remove(charge.range);
  account.sum -= charge.range.bytes;
  constexpr std::size_t most_spares = 512;
  spares_.splice(spares_.begin(), account.claims, claim);
  if (spares_.size() > most_spares) spares_.pop_back();
  if (account.claims.empty() && accounts_.size() > 1) accounts_.erase(found);
  if (exceeded_) review();
}

std::size_t Budget::set_limit(std::size_t bytes) noexcept {
  const std::size_t previous = std::exchange(limit_, bytes);
  review();
  return previous;
}

std::size_t Budget::pending_bytes() {
  if (accounts_.size() == 1) return accounts_.begin()->second.exact().bytes();
  Coverage all;
  for (auto& [domain, account] : accounts_) all.add_all(account.exact());
  return all.bytes();
}

void Budget::review() noexcept {
  try {
    exceeded_ = std::ranges::any_of(accounts_, [this](auto& entry) {
      return entry.second.sum > limit_ && entry.second.exact().bytes() > limit_;
    });
  } catch (const std::bad_alloc&) {
    exceeded_ = true;  // Enqueues then ask `holds_up`, which can throw.
  }
}

bool Budget::holds_up(const void* domain, std::span<const Range> uses) {
  return std::ranges::any_of(std::array<const void*, 2>{domain, nullptr}, [&](const void* key) {
    const auto found = accounts_.find(key);
    return found != accounts_.end() && holds_up(found->second.exact(), uses);
  });
}

bool Budget::holds_up_scarce() const noexcept {
  return scarce_.size() >= most_scarce && limit_ != std::numeric_limits<std::size_t>::max();
}

bool Budget::holds_up(Coverage& pending, std::span<const Range> uses) const {
  if (pending.bytes() <= limit_) return false;
  // The memory that is pending but not in `uses` is the union of the two, less the memory of
  // `uses`.
  Coverage used;
  for (const Range range : uses) used.add(range);
  std::size_t added = 0;
  const auto restore = [&] {
    for (const Range range : uses.first(added)) pending.remove(range);
  };
  try {
    for (; added < uses.size(); ++added) pending.add(uses[added]);
  } catch (...) {
    restore();
    throw;
  }
  const bool over = pending.bytes() - used.bytes() > limit_ && pending.pieces() > used.pieces() + 1;
  restore();
  return over;
}

}  // namespace tenure::detail
