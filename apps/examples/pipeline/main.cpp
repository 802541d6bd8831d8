/// pipeline [--unordered] [--small]: uploads, computes and downloads in chunks on three ordered
/// streams, with double buffers and no events. With --unordered the streams are ordinary ones, and
/// the race check reports the races that result.
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <string_view>
#include <vector>

#include "apps/examples/pipeline/pipeline.hpp"

namespace {

constexpr int skipped = 77;

double milliseconds_of(const pipeline::Job& job, const pipeline::Streams& streams) {
  const auto start = std::chrono::steady_clock::now();
  job.run(streams);
  streams.download.synchronize();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string_view> flags(argv + 1, argv + argc);
  const bool ordered = std::erase(flags, "--unordered") == 0;
  const bool small = std::erase(flags, "--small") != 0;
  if (!flags.empty()) {
    std::fputs("usage: pipeline [--unordered] [--small]\n", stderr);
    return 2;
  }
  if (tenure::Device::cuda_count() == 0) {
    std::puts("skipped: this example needs a GPU");
    return skipped;
  }
  if (!ordered) tenure::check_races(true);

  const tenure::Device device = tenure::Device::cuda(0);
  const auto stream = [&](const char* name) {
    tenure::Stream made = device.create_stream({.ordered = ordered});
    made.set_label(name);
    return made;
  };
  const pipeline::Streams three{stream("upload"), stream("compute"), stream("download")};
  const pipeline::Job job(device, 16, small ? 100 : 1 << 22, small ? 3 : 400);

  job.run(three);
  tenure::synchronize();
  const std::size_t wrong = job.count_wrong();
  std::printf("%zu of the results that were checked are wrong\n", wrong);
  if (!ordered) return 0;
  const double overlapped = milliseconds_of(job, three);
  const double serial = milliseconds_of(job, {three.download, three.download, three.download});
  std::printf("three ordered streams take %.1f ms, and one stream %.1f ms\n", overlapped, serial);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "pipeline: %s\n", error.what());
  return 1;
}
