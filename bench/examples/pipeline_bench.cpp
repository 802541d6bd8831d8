/// The pipeline example, timed to completion.
#include <array>
#include <memory>
#include <vector>

#include "bench/paired.hpp"
// Last, since it imports.
#include "apps/examples/pipeline/pipeline.hpp"

namespace bench {
namespace {

using tenure::Device;

struct Stages {
  static pipeline::Streams three(tenure::StreamOptions options) {
    const Device gpu = Device::cuda(0);
    return {gpu.create_stream(options), gpu.create_stream(options), gpu.create_stream(options)};
  }

  Stages() {
    for (auto* events : {&uploaded, &computed, &downloaded}) {
      for (tenure::Event& event : *events) event = Device::cuda(0).create_event();
    }
  }

  pipeline::Job job{Device::cuda(0), 16, 1 << 22, 400};
  pipeline::Streams ordered = three({.ordered = true});
  pipeline::Streams plain = three({});
  /// One event of each kind for each of the two buffers.
  std::array<tenure::Event, 2> uploaded, computed, downloaded;
};

void in_order(const Stages& all) {
  all.job.run(all.ordered);
  all.ordered.download.synchronize();
}

void on_one_stream(const Stages& all) {
  all.job.run({all.plain.download, all.plain.download, all.plain.download});
  all.plain.download.synchronize();
}

void by_hand(const Stages& all) {
  const auto& [upload, compute, download] = all.plain;
  for (int chunk = 0; chunk < all.job.chunks; ++chunk) {
    const int side = chunk % 2;
    upload.wait(all.computed[side]);
    all.job.upload(upload, chunk);
    upload.record(all.uploaded[side]);
    compute.wait(all.uploaded[side]);
    compute.wait(all.downloaded[side]);
    all.job.compute(compute, chunk);
    compute.record(all.computed[side]);
    download.wait(all.computed[side]);
    all.job.download(download, chunk);
    download.record(all.downloaded[side]);
  }
  download.synchronize();
}

Row row(const char* name, const char* baseline, double target, void (*against)(const Stages&)) {
  return {.name = name, .baseline = baseline, .target = target, .pairs = 31, .set_up = [against] {
            const auto all = std::make_shared<Stages>();
            return Sides{timed(1, [all] { in_order(*all); }),
                         timed(1, [all, against] { against(*all); })};
          }};
}

}  // namespace

std::vector<Row> rows() {
  return {row("pipeline on ordered streams", "the same with events", 1.05, by_hand),
          row("pipeline, against one stream", "the same on one stream", 0, on_one_stream)};
}

}  // namespace bench
