#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <vector>

namespace tenure::support {

/// Decides whether a number is a sum of steps, each taken a bounded number of times. If the search
/// takes too long, it gives up and answers true.
class SumSearch {
 public:
  explicit SumSearch(const std::map<std::int64_t, std::int64_t>& times_by_step) {
    Term below{};
    for (const auto& [step, times] : times_by_step) {
      below = terms_.emplace_back(
          Term{step, times, below.reach + step * times, std::gcd(below.divisor, step)});
    }
  }

  bool may_reach(std::int64_t sum) { return may_reach(sum, terms_.size()); }

 private:
  /// `reach` is the largest sum of this term and all those with shorter steps, and `divisor` is the
  /// greatest common divisor of their steps.
  struct Term {
    std::int64_t step;
    std::int64_t times;
    std::int64_t reach;
    std::int64_t divisor;
  };

  bool may_reach(std::int64_t sum, std::size_t terms) {
    if (terms == 0) return sum == 0;
    const Term& term = terms_[terms - 1];
    if (sum < 0 || sum > term.reach || sum % term.divisor != 0) return false;
    const std::int64_t rest = term.reach - term.step * term.times;
    for (std::int64_t times = std::min(term.times, sum / term.step);
         times >= 0 && sum - times * term.step <= rest; --times) {
      if (--patience_ < 0 || may_reach(sum - times * term.step, terms - 1)) return true;
    }
    return false;
  }

  std::vector<Term> terms_;
  int patience_ = 1 << 20;
};

}  // namespace tenure::support
