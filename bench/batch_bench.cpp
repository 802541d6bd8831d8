/// A batch's time on the host and its time to completion, against plain launches and a frozen
/// graph.
#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>

#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

constexpr int commands = 128;

/// Launches with three buffers and an int. The int differs at every launch.
struct Loop {
  Loop() {
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      addresses[i] = (buffers[i] = stream.allocate(1024)).data();
      values[i] = &addresses[i];
    }
    values.back() = &number;
    for (Buffer& output : outputs) output = stream.allocate(1024);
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
  Kernel reader = empty_kernel("float*, const float*, const float*, int");
  CUfunction function = kernels[0].native<CUfunction>();
  std::array<Buffer, 3> buffers;
  std::array<Buffer, 8> outputs;
  std::array<void*, 3> addresses{};
  std::array<void*, 4> values{};
  int number = 0;
  std::mt19937 random{1};
};

using Command = std::function<void(Loop&, int)>;

enum class Until : std::uint8_t { queued, ended };
enum class Batched : std::uint8_t { no, plainly, in_parallel };

/// Measures the time for each command.
Sample sample(const std::shared_ptr<Loop>& loop, Batched batched, Until until, Command command) {
  const auto all = [loop, batched, until, command = std::move(command)] {
    const auto body = [&] {
      for (int i = 0; i < commands; ++i) command(*loop, i);
    };
    batched == Batched::no
        ? body()
        : batch(loop->stream, body, {.parallel = batched == Batched::in_parallel});
    if (until == Until::ended) RAW(cuStreamSynchronize, loop->queue);
  };
  return [whole = timed(1, all, [loop] { loop->stream.synchronize(); })] {
    return whole() / commands;
  };
}

Row row(std::string name, std::string baseline, double target, Until until, Command ours,
        Command theirs, Batched batched = Batched::plainly) {
  return {.name = std::move(name),
          .baseline = std::move(baseline),
          .target = target,
          .set_up = [until, batched, ours = std::move(ours), theirs = std::move(theirs)] {
            const auto loop = std::make_shared<Loop>();
            return Sides{sample(loop, batched, until, ours),
                         sample(loop, Batched::no, until, theirs)};
          }};
}

/// Times a step of 24 layers to completion. Each layer has 7 tiny kernels of its own, and then 1 to
/// 4 more that are chosen at random from `experts` kernels.
Sides varying_layers(std::size_t experts) {
  constexpr std::size_t fixed = 7;
  const auto loop = std::make_shared<Loop>();
  std::string source;
  for (std::size_t i = 0; i < fixed + experts; ++i) {
    source += text("extern \"C\" __global__ void k{}(float*, const float*, int) {{}}\n", i);
  }
  const Code code = compile(Source::cuda(source), {.target = gpu()});
  std::vector<Kernel> kernels;
  while (kernels.size() < fixed + experts)
    kernels.push_back(code.kernel(text("k{}", kernels.size())));
  std::vector<Buffer> weights;
  while (weights.size() < 24) weights.push_back(loop->stream.allocate(1024));

  const auto side = [=](bool batched) {
    // Both sides make the same choices.
    return timed(4, [=, random = std::mt19937(1)]() mutable {
      const auto step = [&] {
        for (const Buffer& layer : weights) {
          const auto launch = [&](std::size_t kernel, std::size_t number) {
            loop->stream.launch(kernels[kernel], {.block = 32}, loop->buffers[0], layer,
                                static_cast<int>(number));
          };
          for (std::size_t i = 0; i < fixed; ++i) launch(i, 0);
          for (std::size_t left = 1 + random() % 4; left != 0; --left)
            launch(fixed + random() % experts, random() % 64);
        }
      };
      batched ? batch(loop->stream, step) : step();
      loop->stream.synchronize();
    });
  };
  return {side(true), side(false)};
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
      // Each pattern of launches and fills is a shape of its own.
      const auto run = [&] {
        for (unsigned bit = 0; bit < 8; ++bit) {
          (number / 2 >> bit & 1U) != 0 ? loop->stream.zero(loop->buffers[0])
                                        : loop->launch(loop->kernels[0]);
        }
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
  // Eight launches in a row write different buffers.
  const Command independent = [](Loop& loop, int i) {
    loop.stream.launch(loop.reader, {.block = 32}, loop.outputs[i % loop.outputs.size()],
                       loop.buffers[1], loop.buffers[2], ++loop.number);
  };
  // Of each `period` commands, the last is another library's launch.
  const auto with_enqueue = [](int period) -> Command {
    return [period](Loop& loop, int i) {
      if (i % period != period - 1) return loop.launch(loop.kernels[0]);
      loop.stream.enqueue({loop.buffers[0]}, [&](void*) { loop.launch_raw(); });
    };
  };
  return {
      // This row comes first, since the driver waits only when more executables exist than ever
      // before.
      {.name = "batches that build, beside a long kernel",
       .baseline = "no batch",
       .target = 3,
       .pairs = 3,
       .set_up = building_beside_a_kernel},
      row("batched launch, arguments changing", "cuLaunchKernel", 0.15, Until::queued, launch, raw),
      row("launch in a parallel batch, dependent", "cuLaunchKernel", 0.25, Until::queued, launch,
          raw, Batched::in_parallel),
      row("launch in a parallel batch, independent", "cuLaunchKernel", 0.25, Until::queued,
          independent, raw, Batched::in_parallel),
      row("batched launch, to the end", "cuLaunchKernel", 0, Until::ended, launch, raw),
      row(
          "batched launch, grids changing too", "cuLaunchKernel", 0, Until::queued,
          [grid](Loop& loop, int) { loop.launch(loop.kernels[0], grid(loop)); },
          [grid](Loop& loop, int) { loop.launch_raw(grid(loop)); }),
      row("batched allocate + launch + drop", "cuLaunchKernel", 0, Until::queued, with_temporary,
          raw),
      row("batched launch, never recurring", "no batch", 1.10, Until::queued, either, either),
      row("batch, an enqueue after every second launch", "cuLaunchKernel", 1.08, Until::ended,
          with_enqueue(3), raw),
      row("batch, an enqueue after every launch", "cuLaunchKernel", 0, Until::ended,
          with_enqueue(2), raw),
      {.name = "24 varying layers, 1 kernel for all experts",
       .baseline = "no batch",
       .target = 0.5,
       .pairs = 101,
       .set_up = [] { return varying_layers(1); }},
      {.name = "24 varying layers, 8 experts' kernels",
       .baseline = "no batch",
       .target = 0.5,
       .pairs = 101,
       .set_up = [] { return varying_layers(8); }}};
}

}  // namespace bench
