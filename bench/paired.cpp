#include "bench/paired.hpp"

#include <algorithm>
#include <array>
#include <cstddef>

namespace bench {
namespace {

double quantile(std::vector<double> values, double fraction) {
  std::ranges::sort(values);
  return values[static_cast<std::size_t>(fraction * static_cast<double>(values.size() - 1))];
}

}  // namespace

Comparison compare(const Sides& sides, int pairs) {
  for (int i = 0; i < 1 + pairs / 20; ++i) {
    sides.ours();
    sides.baseline();
  }
  std::vector<double> ours;
  std::vector<double> baseline;
  std::vector<double> ratios;
  std::vector<double> controls;
  // Samples Tenure, the baseline and the baseline again, cycling through all six orders.
  std::array order{0, 1, 2};
  for (int i = 0; i < pairs; ++i) {
    std::array<double, 3> samples{};
    for (const int side : order) samples[side] = side == 0 ? sides.ours() : sides.baseline();
    std::ranges::next_permutation(order);
    ours.push_back(samples[0]);
    baseline.push_back(samples[1]);
    ratios.push_back(samples[0] / samples[1]);
    controls.push_back(samples[2] / samples[1]);
  }
  return {.ours = quantile(ours, 0.5),
          .baseline = quantile(baseline, 0.5),
          .ratio = quantile(ratios, 0.5),
          .low = quantile(ratios, 0.25),
          .high = quantile(ratios, 0.75),
          .control = quantile(controls, 0.5)};
}

}  // namespace bench
