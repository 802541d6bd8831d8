/// The C interface, and the promise through it.
#include <tenure/cu.hpp>

#include "tests/support/cuda.hpp"

import tenure.device;

namespace tenure::test {
namespace {

class FromC : public CudaTest {
 protected:
  /// Drops the handle that a call gives.
  template <class Function, class... Arguments>
  static cu::Handle made(Function function, Arguments... arguments) {
    return cu::detail::make<cu::Handle>(function, arguments...);
  }

  static testing::AssertionResult fails(tenure_status status, tenure_status expected,
                                        std::initializer_list<std::string_view> words) {
    if (status != expected) return testing::AssertionFailure() << "the status is " << status;
    return mentions(tenure_error_message(), words);
  }

  [[nodiscard]] tenure_status add(const cu::Handle& on, const cu::Handle& to,
                                  const cu::Handle& from) const {
    const cu::Handle code(to_c(kernel("add")));
    const std::array<tenure_argument, 3> arguments{
        {{TENURE_FORM_MEMORY, 0, to.get(), nullptr, 0},
         {TENURE_FORM_MEMORY, TENURE_MODE_READS, from.get(), nullptr, 0},
         {TENURE_FORM_VALUE, 0, nullptr, &n, sizeof n}}};
    tenure_launch_options options{};
    options.struct_size = sizeof options;
    options.grid[0] = 1;
    return tenure_launch(on.get(), code.get(), &options, arguments.data(), arguments.size());
  }
};

TEST_F(FromC, AViewKeepsItsImportWhoseDeleterRunsAtTheLastDrop) {
  const Producer producer;
  cu::Handle whole = made(tenure_from_dlpack, producer.give_counting({8}), nullptr);
  cu::Handle view = made(tenure_slice, whole.get(), 0, 2, 8, 3);
  whole = {};
  EXPECT_EQ(producer.deleter.releases(), 0);
  tenure_memory memory{};
  memory.struct_size = sizeof memory;
  ASSERT_EQ(tenure_describe(view.get(), &memory), TENURE_OK);
  EXPECT_EQ(memory.shape[0], 2);
  EXPECT_EQ(static_cast<int*>(memory.data)[memory.strides[0]], 5);
  view = {};
  EXPECT_EQ(producer.deleter.releases(), 1);
}

TEST_F(FromC, ABufferThatOnlyAGraphHoldsLastsUntilItsReplayHasEnded) {
  const Probe probe;
  const Buffer sum = ints({0, 0, 0, 0});
  const cu::Handle queue(to_c(stream));
  cu::Handle input(to_c(probe.watch(ints({1, 2, 3, 4}))));
  (void)kernel("add");
  const cu::Handle scope = made(tenure_capture_begin, queue.get(), nullptr);
  ASSERT_EQ(add(queue, cu::Handle(to_c(sum)), std::exchange(input, {})), TENURE_OK);
  cu::Handle replay = made(tenure_instantiate, made(tenure_capture_end, scope.get()).get());
  Gate gate(stream);
  ASSERT_EQ(tenure_launch_executable(queue.get(), replay.get()), TENURE_OK);
  replay = {};
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_EQ(read(sum), (Ints{1, 2, 3, 4}));
  EXPECT_TRUE(probe.released());
}

TEST_F(FromC, MemoryThatAnotherStreamStillUsesIsNotGivenOutAndItsStreamMayGo) {
  const Buffer sum = ints({0, 0, 0, 0});
  (void)kernel("add");
  const cu::Stream first(to_c(stream));
  cu::Handle second = made(tenure_stream_create, cu::Handle(to_c(device)).get(), nullptr);
  cu::Buffer x = first.allocate(sum.size());
  first.fill(x, 7);
  Gate gate(from_c<Stream>(second.get()));
  ASSERT_EQ(tenure_wait(second.get(), first.get()), TENURE_OK);
  ASSERT_EQ(add(second, cu::Handle(to_c(sum)), x), TENURE_OK);
  x = {};
  second = {};
  first.fill(first.allocate(sum.size()), -1);
  first.synchronize();
  gate.open();
  ASSERT_EQ(tenure_synchronize_all(), TENURE_OK);
  EXPECT_EQ(read(sum), Ints(n, 7));
}

TEST_F(FromC, ANullOrWrongHandleIsAnErrorAndNothingIsLost) {
  const cu::Handle queue(to_c(stream));
  tenure_handle result = queue.get();
  EXPECT_TRUE(
      fails(tenure_allocate(nullptr, 4, &result), TENURE_USAGE_ERROR, {"'stream' is null"}));
  EXPECT_EQ(result, nullptr);
  EXPECT_TRUE(fails(tenure_copy(queue.get(), queue.get(), queue.get()), TENURE_USAGE_ERROR,
                    {"is a stream", "a buffer or a tensor"}));
  EXPECT_TRUE(fails(tenure_allocate(queue.get(), 4, nullptr), TENURE_USAGE_ERROR, {"result"}));
  EXPECT_TRUE(fails(tenure_batch_end(queue.get()), TENURE_USAGE_ERROR, {"must be a batch"}));
  EXPECT_TRUE(refuses([&] { (void)from_c<Tensor>(queue.get()); }, {"must be a tensor"}));

  const Producer producer;
  const cu::Handle event = made(tenure_record, queue.get(), nullptr);
  EXPECT_EQ(tenure_from_dlpack(producer.give_counting({1}), event.get(), &result),
            TENURE_USAGE_ERROR);
  EXPECT_EQ(producer.deleter.releases(), 1);
  int releases = 0;
  EXPECT_EQ(tenure_own(
                &releases, [](void* count) { ++*static_cast<int*>(count); }, nullptr, nullptr),
            TENURE_USAGE_ERROR);
  EXPECT_EQ(releases, 1);
}

TEST_F(FromC, EachSortOfErrorHasItsStatus) {
  const cu::Handle gpu(to_c(device));
  tenure_handle result = nullptr;
  EXPECT_TRUE(fails(tenure_device_cuda(999, &result), TENURE_UNAVAILABLE, {"999"}));
  EXPECT_TRUE(fails(tenure_compile(gpu.get(), "nonsense", nullptr, &result), TENURE_COMPILE_ERROR,
                    {"source.cu"}));
  EXPECT_TRUE(fails(tenure_allocate(cu::Handle(to_c(stream)).get(), std::size_t{1} << 50U, &result),
                    TENURE_OUT_OF_MEMORY, {"out of memory"}));
}

TEST_F(FromC, ASizeThatContradictsItsDtypeIsRefused) {
  const cu::Handle queue(to_c(stream));
  const cu::Handle to(to_c(stream.empty<float>({4})));
  const std::array<float, 4> values{};
  const tenure_dtype type = cu::detail::element_dtype<float>();
  for (const std::size_t bytes : {1, 8}) {
    EXPECT_TRUE(fails(tenure_fill(queue.get(), to.get(), values.data(), bytes, type),
                      TENURE_USAGE_ERROR, {"float32", "bytes"}));
  }
  const std::size_t wraps = (std::size_t{1} << 62U) + 4;
  EXPECT_TRUE(fails(tenure_copy_from_host(queue.get(), to.get(), values.data(), wraps, type),
                    TENURE_USAGE_ERROR, {"too many"}));
}

TEST_F(FromC, AReleaseThatWaitsForTheDeviceIsPutOffUntilItIsIdle) {
  const Probe probe;
  const auto count = [](const Probe& each) { each.count(); };
  Gate gate(stream);
  (void)cu::own(probe, count, cu::Handle(to_c(device)));
  EXPECT_TRUE(probe.held());
  gate.open();
  EXPECT_TRUE(probe.released());
  EXPECT_THROW((void)cu::own(probe, count, cu::Handle(to_c(stream))), cu::Error);
  EXPECT_EQ(probe.releases(), 2);
}

TEST_F(FromC, AMessageOutlastsAFailureInARelease) {
  const auto release = [](void*) { (void)tenure_batch_end(nullptr); };
  EXPECT_TRUE(
      fails(tenure_own(nullptr, release, nullptr, nullptr), TENURE_USAGE_ERROR, {"result"}));
}

TEST(FromCAtExit, AMessageCanStillBeRead) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto fail_and_exit = [] {
    (void)tenure_batch_end(nullptr);
    (void)std::atexit([] { std::fprintf(stderr, "<%s>", tenure_error_message()); });
    std::exit(0);
  };
  EXPECT_EXIT(fail_and_exit(), testing::ExitedWithCode(0), "<call Tenure from C: 'batch' is null");
}

TEST_F(FromC, AFunctionIsInvokedWithTheAddressOfEachArgument) {
  int calls = 0;
  const cu::Handle queue(to_c(stream));
  const cu::Handle counter = made(tenure_own, &calls, nullptr, nullptr);
  const Buffer word = ints({0});
  const cu::Handle memory(to_c(word));
  int value = 6;
  const std::array<tenure_argument, 3> arguments{
      {{TENURE_FORM_OWNED, 0, counter.get(), nullptr, 0},
       {TENURE_FORM_MEMORY, 0, memory.get(), nullptr, 0},
       {TENURE_FORM_VALUE, 0, nullptr, &value, sizeof value}}};
  const auto invoke = [&] {
    const auto set = [](void* /*context*/, void* native, void* const* values) -> int {
      ++**static_cast<int**>(values[0]);
      const int number = *static_cast<int*>(values[2]);
      if (number < 0) return 13;
      return RAW_CALL(cuMemsetD32Async, *static_cast<CUdeviceptr*>(values[1]), number, 1,
                      static_cast<CUstream>(native));
    };
    return tenure_invoke(queue.get(), set, nullptr, arguments.data(), arguments.size());
  };
  for (int turn = 0; turn < 3; ++turn) batch(stream, [&] { EXPECT_EQ(invoke(), TENURE_OK); });
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(read(word), Ints{6});
  value = -1;
  EXPECT_TRUE(fails(invoke(), TENURE_ERROR, {"invoke", "status 13"}));
  tenure_batch_statistics statistics{};
  EXPECT_TRUE(fails(tenure_stream_batch_statistics(queue.get(), &statistics), TENURE_USAGE_ERROR,
                    {"sizeof"}));
}

TEST_F(FromC, OptionsOfTheFirstReleaseAreTakenAtTheirOldSize) {
  // What lies behind such a struct is not the caller's.
  const tenure_batch_options batch_options{offsetof(tenure_batch_options, parallel), 0, 1};
  const cu::Handle queue(to_c(stream));
  const cu::Handle scope = made(tenure_batch_begin, queue.get(), &batch_options);
  stream.launch(kernel("nothing"), {});
  EXPECT_EQ(backend::Handles::get(stream, "test").batcher().reusable_through(), ~detail::Tick{0});

  tenure_compile_options options{};
  options.struct_size = offsetof(tenure_compile_options, early_start);
  options.architecture = "sm_90";
  options.early_start = 1;
  const auto starts_early = [&] {
    const cu::Handle code = made(tenure_compile, nullptr, "__global__ void k() {}", &options);
    return backend::survey(from_c<Code>(code.get()).bytes()).at(0).starts_early;
  };
  EXPECT_FALSE(starts_early());
  options.struct_size = sizeof options;
  EXPECT_TRUE(starts_early());
}

TEST_F(FromC, OptionsSayTheirSize) {
  const cu::Handle gpu(to_c(device));
  struct Later {
    tenure_stream_options options;
    std::int64_t added;
  } later{};
  tenure_handle result = nullptr;
  EXPECT_TRUE(fails(tenure_stream_create(gpu.get(), &later.options, &result), TENURE_USAGE_ERROR,
                    {"sizeof"}));
  later.options.struct_size = sizeof later;
  EXPECT_TRUE(made(tenure_stream_create, gpu.get(), &later.options));
  later.added = 1;
  EXPECT_TRUE(fails(tenure_stream_create(gpu.get(), &later.options, &result), TENURE_UNAVAILABLE,
                    {"this version"}));
}

}  // namespace
}  // namespace tenure::test
