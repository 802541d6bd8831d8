/// What stream-ordered memory costs through Tenure: the host's time, and the peak memory when the
/// host runs far ahead of the device.
#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>

#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

constexpr std::size_t gibibyte = std::size_t{1} << 30U;
constexpr std::size_t small_bytes = 4096;
constexpr int batch = 128;

enum class Use : std::uint8_t { own_stream, borrowed_stream, two_streams };

const char* show(Use use) {
  if (use == Use::two_streams) return "two streams";
  return use == Use::own_stream ? "own stream" : "borrowed stream";
}

Kernel spin_kernel() {
  constexpr const char* source = R"(
      extern "C" __global__ void spin(char* memory, unsigned microseconds) {
        unsigned long long start, now;
        asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
        while (now - start < 1000ULL * microseconds);
        *memory = 1;
      })";
  return compile(Source::cuda(source), {.target = gpu()}).kernel("spin");
}

/// Memory is allocated on `home` and used on `user`, which may be the same stream.
struct Loop {
  explicit Loop(Use use) {
    if (use == Use::borrowed_stream) foreign = raw_stream();
    home = foreign ? Stream::borrow(device, *foreign) : device.create_stream();
    user = use == Use::two_streams ? device.create_stream() : home;
    raw_home = queue_of(home);
    raw_user = queue_of(user);
  }

  void drain() const {
    home.synchronize();
    user.synchronize();
  }

  void launch_raw(CUdeviceptr memory, unsigned microseconds) const {
    std::array<void*, 2> values{&memory, &microseconds};
    RAW(cuLaunchKernel, function, 1, 1, 1, 1, 1, 1, 0, raw_user, values.data(), nullptr);
  }

  void order(CUstream later, CUstream earlier) const {
    if (later == earlier) return;
    RAW(cuEventRecord, raw_event, earlier);
    RAW(cuStreamWaitEvent, later, raw_event, 0);
  }

  Device device = gpu();
  Kernel spin = spin_kernel();
  CUfunction function = spin.native<CUfunction>();
  Event event = device.create_event();
  CUevent raw_event = event.native<CUevent>();
  Owned<CUstream> foreign;
  Stream home;
  Stream user;
  CUstream raw_home = nullptr;
  CUstream raw_user = nullptr;
};

/// The first kernel is long, so that the host gets ahead even while it maps new memory.
struct Pace {
  int rounds;
  unsigned first_microseconds;

  [[nodiscard]] unsigned microseconds(int round) const {
    return round == 0 ? first_microseconds : 200;
  }
};

double peak_of(const MemoryResource& pool) {
  return static_cast<double>(pool.statistics().peak_reserved_bytes) / static_cast<double>(gibibyte);
}

double our_peak(const Loop& loop, Pace pace) {
  const MemoryResource pool = loop.device.create_pool();
  for (int round = 0; round < pace.rounds; ++round) {
    loop.user.launch(loop.spin, {}, loop.home.allocate(gibibyte, pool), pace.microseconds(round));
  }
  loop.drain();
  return peak_of(pool);
}

double raw_peak(const Loop& loop, Pace pace, CUstream freeing) {
  const MemoryResource pool = loop.device.create_pool();
  for (int round = 0; round < pace.rounds; ++round) {
    CUdeviceptr memory = 0;
    RAW(cuMemAllocFromPoolAsync, &memory, gibibyte, pool.native<CUmemoryPool>(), loop.raw_home);
    loop.order(loop.raw_user, loop.raw_home);
    loop.launch_raw(memory, pace.microseconds(round));
    loop.order(freeing, loop.raw_user);
    RAW(cuMemFreeAsync, memory, freeing);
  }
  RAW(cuStreamSynchronize, freeing);
  loop.drain();
  return peak_of(pool);
}

Row peak_row(Use use, double target) {
  return {.name = text("peak of 200 x 1 GiB, {}", show(use)),
          .baseline = "cuMemFreeAsync on the allocating stream",
          .target = target,
          .pairs = 3,
          .unit = "GiB",
          .set_up = [use] {
            const auto loop = std::make_shared<Loop>(use);
            static constexpr Pace pace{.rounds = 200, .first_microseconds = 40'000};
            return Sides{[loop] { return our_peak(*loop, pace); },
                         [loop] { return raw_peak(*loop, pace, loop->raw_home); }};
          }};
}

/// The baseline is the alternative way to free memory that two streams used: a private third stream
/// waits for the last use, and frees. Tenure does not do that. It leaves the host free to run ahead
/// while the pool can reuse nothing, so the peak grows with the loop. It would also let the pool
/// make a user's stream wait on a late fence.
Row private_stream_row() {
  return {.name = "peak of 40 x 1 GiB, two streams",
          .baseline = "cuMemFreeAsync on a private stream",
          .pairs = 1,
          .unit = "GiB",
          .set_up = [] {
            const auto loop = std::make_shared<Loop>(Use::two_streams);
            static constexpr Pace pace{.rounds = 40, .first_microseconds = 300'000};
            return Sides{[loop] { return our_peak(*loop, pace); },
                         [loop, third = raw_stream()] { return raw_peak(*loop, pace, *third); }};
          }};
}

/// Sixteen buffers at a time, whose sizes are spread evenly over the doublings from 256 B.
template <class Replace>
void trace(const Loop& loop, const Replace& replace) {
  std::mt19937 random(1);
  for (int round = 0; round < 4000; ++round) {
    const std::size_t slot = random() % 16;
    const std::size_t least = std::size_t{256} << random() % 20;
    replace(slot, least + random() % least);
  }
  loop.drain();
}

Row trace_row() {
  return {.name = "peak of a trace, 256 B to 256 MiB",
          .baseline = "the driver's pool",
          .target = 1.25,
          .pairs = 1,
          .unit = "GiB",
          .set_up = [] {
            const auto loop = std::make_shared<Loop>(Use::own_stream);
            const auto ours = [loop] {
              const MemoryResource pool = loop->device.create_pool();
              std::array<Buffer, 16> live;
              trace(*loop, [&](std::size_t slot, std::size_t bytes) {
                live[slot] = {};
                live[slot] = loop->home.allocate(bytes, pool);
                loop->home.launch(loop->spin, {}, live[slot], 0U);
              });
              return peak_of(pool);
            };
            const auto raw = [loop] {
              const MemoryResource pool = loop->device.create_pool();
              std::array<CUdeviceptr, 16> live{};
              trace(*loop, [&](std::size_t slot, std::size_t bytes) {
                if (live[slot] != 0) RAW(cuMemFreeAsync, live[slot], loop->raw_home);
                RAW(cuMemAllocFromPoolAsync, &live[slot], bytes, pool.native<CUmemoryPool>(),
                    loop->raw_home);
                loop->launch_raw(live[slot], 0);
              });
              for (const CUdeviceptr memory : live) RAW(cuMemFreeAsync, memory, loop->raw_home);
              loop->drain();
              return peak_of(pool);
            };
            return Sides{ours, raw};
          }};
}

/// The temporaries of GPT-2's forward pass over 512 tokens, in float32.
void forward_pass(const Loop& loop) {
  constexpr std::size_t row = 512 * sizeof(float);
  const auto make = [&](std::size_t columns, const Buffer& from) {
    Buffer out = loop.home.allocate(row * columns);
    loop.home.launch(loop.spin, {.retain = from}, out, 0U);
    return out;
  };
  Buffer x = make(768, {});
  for (int layer = 0; layer < 12; ++layer) {
    const Buffer qkv = make(2304, make(768, x));
    x = make(768, make(768, make(6144, make(6144, qkv))));
    x = make(768, make(3072, make(3072, make(768, x))));
  }
  (void)make(50257, make(768, x));
}

/// Measures the peak by the device's free memory, which counts a pool's memory and a capture's
/// alike.
Row capture_row() {
  return {.name = "peak of a capture that reuses memory",
          .baseline = "the same code on a stream",
          .target = 1.25,
          .pairs = 1,
          .unit = "GiB",
          .set_up = [] {
            const auto loop = std::make_shared<Loop>(Use::own_stream);
            const auto taken_by = [loop](bool captured) {
              return [loop, captured] {
                synchronize();
                loop->device.memory().trim();
                const auto before = static_cast<double>(loop->device.free_bytes());
                const auto body = [&] { forward_pass(*loop); };
                Graph graph;
                captured ? void(graph = capture(loop->home, body, {.reuse_memory = true})) : body();
                return (before - static_cast<double>(loop->device.free_bytes())) / gibibyte;
              };
            };
            return Sides{taken_by(true), taken_by(false)};
          }};
}

/// Makes the baseline's pool keep its memory across a synchronize, as Tenure's does.
void keep_default_pool() {
  CUmemoryPool pool = nullptr;
  cuuint64_t threshold = UINT64_MAX;
  RAW(cuDeviceGetDefaultMemPool, &pool, 0);
  RAW(cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
}

/// The block's last use is still queued, so each buffer must take over that stamp.
Row busy_row(Use use) {
  return {.name = text("allocate + drop behind work, {}", show(use)),
          .baseline = "cuMemAllocAsync + cuMemFreeAsync",
          .set_up = [use] {
            const auto loop = std::make_shared<Loop>(use);
            keep_default_pool();
            const auto behind_work = [loop](auto pair) -> Sample {
              return [loop, sample = timed(batch, std::move(pair), [loop] { loop->drain(); })] {
                loop->home.launch(loop->spin, {}, loop->home.allocate(small_bytes), 200U);
                return sample();
              };
            };
            return Sides{behind_work([loop] { (void)loop->home.allocate(small_bytes); }),
                         behind_work([loop] {
                           CUdeviceptr memory = 0;
                           RAW(cuMemAllocAsync, &memory, small_bytes, loop->raw_home);
                           RAW(cuMemFreeAsync, memory, loop->raw_home);
                         })};
          }};
}

Row time_row(Use use, bool launches, double target) {
  return {.name = text("allocate{} + drop, {}", launches ? " + launch" : "", show(use)),
          .baseline = launches ? "cuMemAllocAsync + cuLaunchKernel + cuMemFreeAsync"
                               : "cuMemAllocAsync + cuMemFreeAsync",
          .target = target,
          .set_up = [use, launches] {
            const auto loop = std::make_shared<Loop>(use);
            keep_default_pool();
            const auto ours = [loop, launches] {
              const Buffer buffer = loop->home.allocate(small_bytes);
              if (launches) loop->user.launch(loop->spin, {}, buffer, 0U);
            };
            const auto raw = [loop, launches] {
              CUdeviceptr memory = 0;
              RAW(cuMemAllocAsync, &memory, small_bytes, loop->raw_home);
              if (launches) {
                loop->order(loop->raw_user, loop->raw_home);
                loop->launch_raw(memory, 0);
                loop->order(loop->raw_home, loop->raw_user);
              }
              RAW(cuMemFreeAsync, memory, loop->raw_home);
            };
            const auto drain = [loop] { loop->drain(); };
            return Sides{timed(batch, ours, drain), timed(batch, raw, drain)};
          }};
}

}  // namespace

std::vector<Row> rows() {
  return {time_row(Use::own_stream, false, 0.25),
          time_row(Use::borrowed_stream, false, 0.5),
          busy_row(Use::own_stream),
          busy_row(Use::borrowed_stream),
          time_row(Use::own_stream, true, 0),
          time_row(Use::borrowed_stream, true, 0),
          time_row(Use::two_streams, true, 0),
          peak_row(Use::own_stream, 1.1),
          peak_row(Use::borrowed_stream, 0),
          peak_row(Use::two_streams, 0),
          private_stream_row(),
          trace_row(),
          capture_row()};
}

}  // namespace bench
