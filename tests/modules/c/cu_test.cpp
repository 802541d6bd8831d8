/// <tenure/cu.hpp>, beside the modules.
#include <tenure/cu.hpp>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

class Wrapper : public CudaTest {
 protected:
  using Add = void(int*, const int*, int);

  [[nodiscard]] cu::Kernel<Add> add() const {
    return cu::Code(to_c(compile_kernels())).kernel<Add>("add");
  }
};

TEST_F(Wrapper, RefusesAnEmptyHostCallAtOnce) {
  EXPECT_THROW(cu::Stream(to_c(stream)).call({}), cu::Error);
}

TEST_F(Wrapper, HasTheVersionOfTheLibraryAndTheModules) {
  EXPECT_EQ(tenure_version(), version());
  EXPECT_EQ(version(),
            text("{}.{}.{}", TENURE_VERSION_MAJOR, TENURE_VERSION_MINOR, TENURE_VERSION_PATCH));
}

TEST_F(Wrapper, LaunchesInBatchesAndGraphsOnTheModulesObjects) {
  const cu::Stream queue(to_c(stream));
  const auto kernel = add();
  const cu::Tensor x = queue.upload(Ints{1, 2, 3, 4});
  const cu::Tensor sum = queue.empty<int>({x.size()});
  queue.zero(sum);
  const auto step = [&] { queue.launch(kernel, cu::cover(1, 1), sum, x, x.size()); };
  for (int turn = 0; turn < 4; ++turn) {
    cu::batch(queue, [&] {
      for (int i = 0; i < 6; ++i) step();
    });
  }
  queue.launch(cu::capture(queue, step).instantiate());
  queue.launch(kernel, {{1, 0}, 1}, sum, x, n);
  EXPECT_GT(stream.batch_statistics().replayed, 0U);
  EXPECT_EQ(queue.download<int>(sum.slice(0, 0, 4, 2)), (Ints{25, 75}));
  EXPECT_EQ(stream.download<int>(from_c<Tensor>(sum.get())), (Ints{25, 50, 75, 100}));
}

struct Setter {
  unsigned value;
  int calls = 0;
};

void set(CUstream queue, Setter& setter, int* to, int more) {
  ++setter.calls;
  if (more < 0) throw std::range_error("negative");
  RAW(cuMemsetD32Async, reinterpret_cast<CUdeviceptr>(to), setter.value + more, 1, queue);
}

TEST_F(Wrapper, InvokesAFunctionWithAnOwnedHandle) {
  const cu::Stream queue(to_c(stream));
  const auto kernel = add();
  const Probe probe;
  cu::Owned<Setter> setter = cu::own(Setter{10}, [&](Setter&) { probe.count(); });
  const cu::Tensor word = queue.empty<int>({1});
  const cu::Tensor sum = queue.upload(Ints{0});
  const auto step = [&] {
    queue.invoke(set, setter, word, std::size_t{1});
    queue.launch(kernel, {1, 1}, sum, word, 1);
  };
  for (int turn = 0; turn < 4; ++turn) cu::batch(queue, step, {.parallel = true});
  EXPECT_EQ(setter->calls, 1);
  setter->value = 100;
  cu::batch(queue, step);
  queue.launch(cu::capture(queue, step).instantiate());
  EXPECT_EQ(queue.download<int>(sum), Ints{4 * 11 + 2 * 101});
  EXPECT_EQ(queue.batch_statistics().captured, 2U);

  EXPECT_THROW(cu::batch(queue, [&] { queue.invoke(set, setter, word, -1); }), std::range_error);
  EXPECT_EQ(queue.batch_statistics().why_direct.not_captured, 1U);
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.invoke(set, setter, queue.empty<float>({1}), 0); },
                                 {"invoke", "argument 1", "float32"}));
  setter = {};
  EXPECT_TRUE(probe.released());
}

TEST_F(Wrapper, ABriefLoanAllocatesAndLeavesTheStreamBatching) {
  const cu::Stream queue(to_c(stream));
  const auto kernel = add();
  const cu::Tensor one = queue.upload(Ints{1});
  const cu::Tensor sum = queue.upload(Ints{0});
  const Current current(device);
  const auto work = [&](void* native) {
    cu::ThrustAllocator allocator(queue);
    char* const temporary = allocator.allocate(4);
    RAW(cuMemsetD32Async, reinterpret_cast<CUdeviceptr>(temporary), 10, 1,
        static_cast<CUstream>(native));
    RAW(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(sum.data()),
        reinterpret_cast<CUdeviceptr>(temporary), 4, static_cast<CUstream>(native));
    allocator.deallocate(temporary, 4);
  };
  for (int turn = 0; turn < 3; ++turn) {
    cu::batch(queue, [&] {
      queue.launch(kernel, {1, 1}, sum, one, 1);
      queue.lend_briefly({sum}, work);
      for (int i = 0; i < 4; ++i) queue.launch(kernel, {1, 1}, sum, one, 1);
    });
  }
  EXPECT_EQ(queue.download<int>(sum), Ints{14});
  EXPECT_EQ(queue.batch_statistics().replayed, 8U);
  EXPECT_EQ(queue.batch_statistics().why_direct.enqueued, 3U);
}

TEST_F(Wrapper, RawWorkInALoanOvertakesNothingThatABatchHolds) {
  const cu::Stream queue(to_c(stream));
  const cu::Tensor one = queue.upload(Ints{1});
  const cu::Tensor sum = queue.upload(Ints{0});
  const Current current(device);
  const auto work = [&](void* native) {
    queue.launch(add(), {1, 1}, sum, one, 1);
    RAW(cuMemsetD32Async, reinterpret_cast<CUdeviceptr>(sum.data()), 10, 1,
        static_cast<CUstream>(native));
  };
  cu::batch(queue, [&] { queue.lend({sum}, work); }, {.exclusive = true});
  EXPECT_EQ(queue.download<int>(sum), Ints{10});

  // The batch goes on after a loan, also after one that throws.
  const auto body = [&] {
    EXPECT_THROW(queue.lend({}, [](void*) { throw std::domain_error("the user's own"); }),
                 std::domain_error);
    const std::size_t direct = stream.batch_statistics().direct;
    queue.launch(add(), {1, 1}, sum, one, 1);
    EXPECT_EQ(stream.batch_statistics().direct, direct);
  };
  cu::batch(queue, body, {.exclusive = true});
}

TEST_F(Wrapper, OptionsAndPaddedDTypesCrossTheInterface) {
  const cu::Stream queue(to_c(stream));
  const cu::Event start = queue.record({.timed = true});
  const cu::Event end = queue.record({.timed = true});
  end.synchronize();
  EXPECT_GE(end.since(start).count(), 0);

  std::array<void*, 2> places{};
  const auto temporaries = [&] {
    for (void*& place : places) {
      const cu::Buffer scratch = queue.allocate(mebibyte);
      queue.zero(scratch);
      place = scratch.data();
    }
  };
  (void)cu::capture(queue, temporaries, {.reuse_memory = true});
  EXPECT_EQ(places[0], places[1]);

  const cu::Tensor padded(to_c(stream.empty({n}, DType::parse("float6_e2m3fn_padded"))));
  EXPECT_TRUE(padded.dtype().padded);
  queue.zero(padded);
  EXPECT_EQ(queue.download<std::byte>(padded).size(), n);
}

TEST_F(Wrapper, RefusesAtRunTimeWhatTypesCannotShow) {
  const cu::Stream queue(to_c(stream));
  const auto kernel = add();
  const cu::Tensor x = queue.empty<int>({n});
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.launch(kernel, {}, x, queue.empty<float>({n}), n); },
                                 {"float32", "int32"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.launch(kernel, {}, x, x, std::size_t{1} << 31U); },
                                 {"does not fit"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.launch(kernel, {}, x.slice(0, 0, 4, 2), nullptr, 0); },
                                 {"contiguous"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { (void)queue.download<float>(x); }, {"float32"}));
  EXPECT_TRUE(refuses<cu::Error>([&] { cu::Stream().zero(x); }, {"null"}));
}

TEST_F(Wrapper, ParametersGiveOrderedStreamsTheirModes) {
  const cu::Device gpu(to_c(device));
  const cu::Stream first = gpu.create_stream({.ordered = true});
  const cu::Stream second = gpu.create_stream({.ordered = true});
  const auto kernel = add();
  const cu::Buffer x(to_c(ints({1, 1, 1, 1})));
  const cu::Buffer y(to_c(ints({0, 0, 0, 0})));
  const cu::Buffer z(to_c(ints({0, 0, 0, 0})));
  Gate gate(from_c<Stream>(first.get()));
  first.launch(kernel, {}, y, x, n);
  second.launch(kernel, {}, z, x, n);
  second.synchronize();
  second.launch(kernel, {}, x, z, n);
  settle();
  EXPECT_FALSE(second.done());
  gate.open();
  EXPECT_EQ(second.download<int>(y), Ints(n, 1));
}

TEST_F(Wrapper, AnAllocatorsMemoryAndWhatIsOwnedOutliveRawWork) {
  const cu::Stream queue(to_c(stream));
  const Probe probe;
  cu::ThrustAllocator allocator(queue);
  const std::size_t before = device.memory().statistics().used_bytes;
  Gate gate(stream);
  queue.lend({cu::own(probe, [](const Probe& each) { each.count(); })}, [&](void* native) {
    char* scratch = allocator.allocate(1024);
    const Current current(device);
    RAW(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(scratch), 1, 1024,
        static_cast<CUstream>(native));
    allocator.deallocate(scratch, 1024);
  });
  EXPECT_TRUE(probe.held());
  EXPECT_THROW(queue.enqueue({}, [](void*) { throw std::logic_error("mine"); }), std::logic_error);
  bool called = false;
  queue.call([&] { called = true; });
  gate.open();
  cu::synchronize();
  EXPECT_TRUE(called);
  EXPECT_TRUE(probe.released());
  EXPECT_EQ(device.memory().statistics().used_bytes, before);
}

}  // namespace
}  // namespace tenure::test
