/// What a batch costs the host and takes to its end, against launches and a frozen graph.
#include <cstdint>
#include <functional>
#include <random>

#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

constexpr int commands = 128;

/// Three buffers and an int, which differs at every launch.
struct Loop {
  Loop() {
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      addresses[i] = (buffers[i] = stream.allocate(1024)).data();
      values[i] = &addresses[i];
    }
    values.back() = &number;
  }

  void launch(const Kernel& kernel, int grid = 1) {
    stream.launch(kernel, {.grid = grid, .block = 32}, buffers[0], buffers[1], buffers[2],
                  ++number);
  }

  void launch_raw(unsigned grid = 1) {
    ++number;
    RAW(cuLaunchKernel, function, grid, 1, 1, 32, 1, 1, 0, queue, values.data(), nullptr);
  }

  Stream stream = gpu().create_stream();
  CUstream queue = queue_of(stream);
  std::array<Kernel, 2> kernels{empty_kernel("float*, float*, float*, int"),
                                empty_kernel("float*, float*, float*, unsigned")};
  CUfunction function = kernels[0].native<CUfunction>();
  std::array<Buffer, 3> buffers;
  std::array<void*, 3> addresses{};
  std::array<void*, 4> values{};
  int number = 0;
  std::mt19937 random{1};
};

using Command = std::function<void(Loop&, int)>;

enum class Until : std::uint8_t { queued, ended };

/// The time for each command.
Sample sample(const std::shared_ptr<Loop>& loop, bool batched, Until until, Command command) {
  const auto all = [loop, batched, until, command = std::move(command)] {
    const auto body = [&] {
      for (int i = 0; i < commands; ++i) command(*loop, i);
    };
    batched ? batch(loop->stream, body) : body();
    if (until == Until::ended) RAW(cuStreamSynchronize, loop->queue);
  };
  return [whole = timed(1, all, [loop] { loop->stream.synchronize(); })] {
    return whole() / commands;
  };
}

Row row(std::string name, std::string baseline, double target, Until until, Command ours,
        Command theirs) {
  return {.name = std::move(name),
          .baseline = std::move(baseline),
          .target = target,
          .set_up = [until, ours = std::move(ours), theirs = std::move(theirs)] {
            const auto loop = std::make_shared<Loop>();
            return Sides{sample(loop, true, until, ours), sample(loop, false, until, theirs)};
          }};
}

/// Each sample gives 32 new runs twice, so that a batch builds an executable for each, while a 50
/// ms kernel runs on another stream. An instantiation that waited for the device would take that
/// long.
Sides building_beside_a_kernel() {
  const auto loop = std::make_shared<Loop>();
  const char* source = R"(extern "C" __global__ void spin() {
    for (const long long start = clock64(); clock64() - start < 100000000;) {}
  })";
  const Kernel spin = compile(Source::cuda(source), {.target = gpu()}).kernel("spin");
  const auto side = [loop, spin, other = gpu().create_stream()](bool batched) -> Sample {
    return [=, number = 0U]() mutable {
      const auto run = [&] {
        for (unsigned bit = 0; bit < 16; ++bit) loop->launch(loop->kernels[number / 2 >> bit & 1U]);
      };
      other.launch(spin, {});
      const auto each = [&] {
        batched ? batch(loop->stream, run) : run();
        ++number;
      };
      return timed(64, each, [] { synchronize(); })();
    };
  };
  return {side(true), side(false)};
}

}  // namespace

std::vector<Row> rows() {
  const Command launch = [](Loop& loop, int) { loop.launch(loop.kernels[0]); };
  const Command raw = [](Loop& loop, int) { loop.launch_raw(); };
  const auto grid = [](const Loop& loop) { return 1 + loop.number % 3; };
  const Command either = [](Loop& loop, int) { loop.launch(loop.kernels[loop.random() % 2]); };
  const Command with_temporary = [](Loop& loop, int) {
    loop.stream.launch(loop.kernels[0], {.block = 32}, loop.stream.allocate(1024), loop.buffers[1],
                       loop.buffers[2], ++loop.number);
  };
  return {
      // First, since the driver waits only when more executables exist than ever before.
      {.name = "batches that build, beside a long kernel",
       .baseline = "no batch",
       .target = 3,
       .pairs = 3,
       .set_up = building_beside_a_kernel},
      row("batched launch, arguments changing", "cuLaunchKernel", 0.20, Until::queued, launch, raw),
      row("batched launch, to the end", "cuLaunchKernel", 0, Until::ended, launch, raw),
      row(
          "batched launch, grids changing too", "cuLaunchKernel", 0, Until::queued,
          [grid](Loop& loop, int) { loop.launch(loop.kernels[0], grid(loop)); },
          [grid](Loop& loop, int) { loop.launch_raw(grid(loop)); }),
      row("batched allocate + launch + drop", "cuLaunchKernel", 0, Until::queued, with_temporary,
          raw),
      row("batched launch, never recurring", "no batch", 1.10, Until::queued, either, either)};
}

}  // namespace bench
