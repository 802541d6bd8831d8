/// An all-reduce between two processes, against NCCL's own call on the same communicator.
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <stdexcept>

#include "modules/support/local_ranks.hpp"
#include "modules/support/paths.hpp"
#include "plugins/nccl/abi.hpp"
// Last, because it imports.
#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

constexpr const char* as_second_rank = "TENURE_BENCH_SECOND_RANK";

/// What rank 0 is about to do. An order of zero calls means that rank 0 has finished.
struct Order {
  std::int64_t elements = 0;
  std::int64_t calls = 0;
};

struct Rank {
  /// Returns rank 0's order on both ranks.
  [[nodiscard]] Order agree(Order order) const {
    const Tensor message = stream.upload(std::array{order});
    world.broadcast(stream, message, 0);
    return stream.download<Order>(message)[0];
  }

  [[nodiscard]] Tensor zeros(std::int64_t elements) const {
    Tensor values = stream.empty<float>({elements});
    stream.zero(values);
    stream.synchronize();
    return values;
  }

  Device device =
      Communicator::local_rank() == 0 ? gpu() : Device::cuda(Communicator::local_rank());
  Communicator world = Communicator::from_environment(device);
  Stream stream = device.create_stream();
};

/// The other rank's loop, which makes the calls that match rank 0's.
void follow() {
  const Rank rank;
  Tensor values;
  for (Order order; (order = rank.agree({})).calls != 0;) {
    if (values.size() != order.elements) values = rank.zeros(order.elements);
    for (int i = 0; i < order.calls; ++i) rank.world.all_reduce(rank.stream, values, values);
  }
}

struct Pair {
  ~Pair() {
    try {
      (void)first.agree({});
      others.wait();
    } catch (const Error&) {
      report_current_exception();
    }
  }

  support::LocalRanks others{2, Device::cuda_count(), {"--paired"}};
  Rank first;
};

Sides all_reduce(std::int64_t elements, int calls, bool to_the_end) {
  setenv(as_second_rank, "1", 1);
  const auto pair = std::make_shared<Pair>();
  const Rank& rank = pair->first;
  const std::string chosen = support::environment("TENURE_NCCL_LIBRARY");
  void* library = dlopen(chosen.empty() ? "libnccl.so.2" : chosen.c_str(), RTLD_NOW | RTLD_NOLOAD);
  const auto raw = reinterpret_cast<decltype(&ncclAllReduce)>(dlsym(library, "ncclAllReduce"));
  const Tensor values = rank.zeros(elements);
  CUstream queue = queue_of(rank.stream);

  const auto sample = [=](const auto& call) -> Sample {
    const auto finish = [queue] { RAW(cuStreamSynchronize, queue); };
    const auto body = [=] {
      call();
      if (to_the_end) finish();
    };
    return [=, measure = timed(calls, body, finish)] {
      (void)pair->first.agree({.elements = elements, .calls = calls});
      return measure();
    };
  };
  return {sample([&rank, values] { rank.world.all_reduce(rank.stream, values, values); }),
          sample([=, comm = rank.world.native<ncclComm*>(), data = values.data()] {
            if (raw(data, data, elements, ncclFloat32, ncclSum, comm, queue) == ncclSuccess) return;
            throw std::runtime_error(text("ncclAllReduce has failed on {}", to_string(values)));
          })};
}

}  // namespace

std::vector<Row> rows() {
  if (!support::environment(as_second_rank).empty()) {
    follow();
    return {};
  }
  return {{.name = "all-reduce, 1 KiB, host time",
           .baseline = "ncclAllReduce",
           .target = 1.15,
           .pairs = 61,
           .set_up = [] { return all_reduce(256, 16, false); }},
          {.name = "all-reduce, 256 MiB, to the end",
           .baseline = "ncclAllReduce",
           .target = 1.02,
           .pairs = 13,
           .set_up = [] { return all_reduce(std::int64_t{64} << 20U, 1, true); }}};
}

}  // namespace bench
