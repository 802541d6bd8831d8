/// Rows that compare Tenure with a baseline. Each program runs its rows under Google Benchmark or,
/// with --paired, samples the two sides in alternation. Only alternation is fair, because the
/// driver's own speed drifts from second to second.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace bench {

/// Takes one sample, in the row's unit.
using Sample = std::function<double()>;

struct Sides {
  Sample ours;
  Sample baseline;
};

struct Row {
  std::string name{};
  std::string baseline{};
  /// The highest ratio, ours over the baseline's, that meets the target. Zero if there is none.
  double target = 0;
  bool needs_gpu = true;
  int pairs = 401;
  std::string unit = "ns";
  /// Called only if the row is run. The samples keep what they need alive.
  std::function<Sides()> set_up{};
};

/// The rows to run. Each benchmark program defines this function.
std::vector<Row> rows();

/// Nanoseconds for each of `calls` calls of `body`. `after` runs untimed.
template <class Body, class After = void (*)()>
Sample timed(int calls, Body body, After after = [] {}) {
  return [calls, body = std::move(body), after = std::move(after)]() mutable {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) body();
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
    after();
    return took.count() / calls;
  };
}

/// Medians, and the quartiles of the ratio.
struct Comparison {
  double ours = 0;
  double baseline = 0;
  double ratio = 0;
  double low = 0;
  double high = 0;
  /// The baseline against itself, which shows the noise.
  double control = 0;
};

Comparison compare(const Sides& sides, int pairs);

}  // namespace bench
