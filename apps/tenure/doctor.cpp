#include <cstdio>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "apps/tenure/commands.hpp"
#include "apps/tenure/versions.hpp"
#include "modules/support/text.hpp"

import tenure;

namespace cli {
namespace {

class Report {
 public:
  static void ok(std::string_view part, std::string_view what) { print("ok", part, what); }
  static void note(std::string_view what) { print("", "", what); }

  /// Prints a problem or a warning. `what` must end with the fix, as Tenure's own errors do.
  void fault(bool serious, std::string_view part, std::string_view what) {
    print(serious ? "PROBLEM" : "warning", part, what);
    problems_ += serious ? 1 : 0;
  }

  [[nodiscard]] int problems() const { return problems_; }

 private:
  static void print(std::string_view status, std::string_view part, std::string_view what) {
    std::puts(text("{:7} {:9} {}", status, part, what).c_str());
    std::fflush(stdout);  // The next check may hang in a broken driver.
  }

  int problems_ = 0;
};

/// Reports on the plugins. Returns why the driver is unusable, according to the cuda plugin, or an
/// empty string.
std::string check_plugins(Report& report) {
  std::string names;
  std::string driver_problem = "the cuda plugin is missing; install Tenure again";
  for (const tenure::PluginInfo& plugin : tenure::plugins()) {
    if (plugin.services.empty() && !plugin.problem.empty()) {
      report.fault(true, "plugins", plugin.problem);
      continue;
    }
    names += (names.empty() ? "" : ", ") + plugin.name;
    if (plugin.name == "cuda") driver_problem = plugin.problem;
  }
  if (!names.empty()) Report::ok("plugins", names);
  return driver_problem;
}

Versions check_compilers(Report& report) {
  Versions versions;
  for (const tenure::CompilerInfo& compiler : tenure::compilers()) {
    if (!compiler.problem.empty()) {
      // CUDA C++ needs only NVRTC.
      report.fault(compiler.name == "nvrtc", compiler.name, compiler.problem);
      continue;
    }
    Report::ok(compiler.name, text("{}, {}", dotted(compiler.version), compiler.path));
    for (const std::string& resource : compiler.resources) Report::note("with " + resource);
    if (compiler.name == "nvrtc") versions.nvrtc = compiler.version;
    if (compiler.name == "nvjitlink") versions.nvjitlink = compiler.version;
  }
  return versions;
}

void check_device(Report& report, int ordinal, Versions& versions) {
  const std::string part = text("cuda:{}", ordinal);
  try {
    const tenure::Device device = tenure::Device::cuda(ordinal);
    const tenure::DeviceProperties& gpu = device.properties();
    if (versions.driver == 0) Report::ok("driver", "supports CUDA " + dotted(gpu.driver_version));
    versions.driver = gpu.driver_version;
    Report::ok(part, text("{}, sm_{}, {} of {} MiB free", gpu.name, gpu.architecture,
                          device.free_bytes() >> 20U, gpu.memory_bytes >> 20U));
    if (versions.nvrtc == 0) return;
    const auto source = tenure::Source::cuda(R"(extern "C" __global__ void nothing() {})");
    const tenure::Stream stream = device.create_stream();
    stream.launch(tenure::compile(source, {.target = device}).kernel("nothing"), {});
    stream.synchronize();
    Report::ok(part, "compiles and runs a kernel");
  } catch (const std::exception& error) {
    report.fault(true, part, error.what());
  }
}

}  // namespace

int doctor(Words words) {
  if (!words.empty()) throw BadUsage("doctor takes no arguments");
  Report report;
  const std::string driver_problem = check_plugins(report);
  Versions versions = check_compilers(report);
  if (!driver_problem.empty()) report.fault(true, "driver", driver_problem);
  for (int ordinal = 0; ordinal < tenure::Device::cuda_count(); ++ordinal) {
    check_device(report, ordinal, versions);
  }
  if (versions.nvrtc != 0) Report::ok("toolkit", reason_for_toolkit(versions));
  for (const Mismatch& mismatch : mismatches(versions)) {
    report.fault(mismatch.serious, "versions", text("{}. Fix: {}", mismatch.what, mismatch.fix));
  }
  if (const std::string problem = tenure::cache_statistics().problem; !problem.empty()) {
    report.fault(false, "cache", problem);
  }
  return report.problems() == 0 ? 0 : 1;
}

}  // namespace cli
