#include <benchmark/benchmark.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "bench/paired.hpp"
#include "modules/support/paths.hpp"
#include "modules/support/text.hpp"

import tenure;

namespace {

struct Options {
  bool paired = false;
  std::string filter;
  /// The file to which a line of JSON is appended for each row.
  std::string json;
};

bool can_run(const bench::Row& row) { return !row.needs_gpu || tenure::Device::cuda_count() > 0; }

bool run_paired(const bench::Row& row, const Options& options) {
  nlohmann::json record{{"name", row.name}, {"against", row.baseline}, {"unit", row.unit}};
  if (row.target != 0) record["target"] = row.target;
  std::string line;
  bool ok = true;
  try {
    if (can_run(row)) {
      const bench::Comparison found = bench::compare(row.set_up(), row.pairs);
      record.update({{"ours", found.ours},
                     {"baseline", found.baseline},
                     {"ratio", found.ratio},
                     {"low", found.low},
                     {"high", found.high},
                     {"control", found.control},
                     {"pairs", row.pairs}});
      line = text("{:10.1f} /{:10.1f} {:3} = {:6.3f} [{:.3f}, {:.3f}] control {:.3f}", found.ours,
                  found.baseline, row.unit, found.ratio, found.low, found.high, found.control);
      if (row.target != 0) {
        line += text(" target {} {}", row.target, found.ratio <= row.target ? "met" : "MISSED");
      }
    } else {
      record["skipped"] = line = "needs a GPU";
      ok = tenure::support::environment("TENURE_REQUIRE_GPU").empty();
    }
  } catch (const std::exception& error) {
    record["failed"] = line = error.what();
    ok = false;
  }
  std::puts(text("{:44} {}", row.name, line).c_str());
  std::fflush(stdout);
  if (!options.json.empty() && !(std::ofstream(options.json, std::ios::app) << record << '\n')) {
    std::fputs(text("cannot write {}\n", options.json).c_str(), stderr);
    return false;
  }
  return ok;
}

void register_sides(const bench::Row& row) {
  for (const auto side : {&bench::Sides::ours, &bench::Sides::baseline}) {
    const std::string name = row.name + (side == &bench::Sides::ours ? "/tenure" : "/baseline");
    benchmark::RegisterBenchmark(name, [row, side](benchmark::State& state) {
      if (!can_run(row)) return state.SkipWithMessage("needs a GPU");
      const bench::Sample sample = row.set_up().*side;
      double sum = 0;
      for ([[maybe_unused]] const auto iteration : state) sum += sample();
      state.counters[row.unit + " each"] = {sum, benchmark::Counter::kAvgIterations};
    })->Iterations(row.pairs);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  // The user's cache is left alone, and the rows that need one set up their own.
  unsetenv("TENURE_CACHE");
  tenure::set_cache_options({.enabled = false});
  benchmark::Initialize(&argc, argv, [] {
    std::puts("--paired [--filter=TEXT] [--json=FILE], or Google Benchmark's options:");
    benchmark::PrintDefaultHelp();
  });
  Options options;
  for (const std::string_view argument : std::span(argv, argc).subspan(1)) {
    if (argument == "--paired") {
      options.paired = true;
    } else if (argument.starts_with("--filter=")) {
      options.filter = argument.substr(argument.find('=') + 1);
    } else if (argument.starts_with("--json=")) {
      options.json = argument.substr(argument.find('=') + 1);
    } else {
      std::fputs(text("unknown option {}; see --help\n", argument).c_str(), stderr);
      return 2;
    }
  }
  bool ok = true;
  for (const bench::Row& row : bench::rows()) {
    if (row.name.find(options.filter) == std::string::npos) continue;
    if (options.paired) {
      ok &= run_paired(row, options);
    } else {
      register_sides(row);
    }
  }
  if (!options.paired) benchmark::RunSpecifiedBenchmarks();
  return ok ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
