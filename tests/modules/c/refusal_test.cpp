/// What C and <tenure/cu.hpp> refuse before the driver sees it.
#include <bit>
#include <tenure/cu.hpp>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

struct alignas(16) Four {
  float x, y, z, w;
};

testing::AssertionResult refused(tenure_status status,
                                 std::initializer_list<std::string_view> words) {
  if (status != TENURE_USAGE_ERROR) return testing::AssertionFailure() << "status " << status;
  return mentions(tenure_error_message(), words);
}

class Refusals : public CudaTest {
 protected:
  /// The tests' kernels, without their source.
  template <class Function>
  [[nodiscard]] cu::Kernel<Function> loaded(const char* name) const {
    return cu::Code(to_c(Code::from_bytes(compile_kernels().bytes(), device)))
        .kernel<Function>(name);
  }

  [[nodiscard]] tenure_status launch_saxpy(tenure_argument a, tenure_argument y) const {
    const cu::Handle saxpy(to_c(compile_kernels().kernel("saxpy")));
    const cu::Handle ones(to_c(stream.upload(std::vector{1.0F})));
    const int count = 1;
    const std::array<tenure_argument, 4> arguments{
        {a,
         {TENURE_FORM_MEMORY, 0, ones.get(), nullptr, 0},
         y,
         {TENURE_FORM_VALUE, 0, nullptr, &count, sizeof count}}};
    tenure_launch_options options{};
    options.struct_size = sizeof options;
    options.grid[0] = 1;
    return tenure_launch(cu::Handle(to_c(stream)).get(), saxpy.get(), &options, arguments.data(),
                         arguments.size());
  }
};

TEST_F(Refusals, CChecksMemoryAgainstTheSourceWithNoSignature) {
  const cu::Handle wrong(to_c(stream.empty({n}, dtype::bfloat16)));
  const float two = 2;
  EXPECT_TRUE(refused(launch_saxpy({TENURE_FORM_VALUE, 0, nullptr, &two, sizeof two},
                                   {TENURE_FORM_MEMORY, 0, wrong.get(), nullptr, 0}),
                      {"argument 2", "bfloat16", "float32"}));
}

TEST_F(Refusals, CConvertsATypedNumberUnlessItIsPassedAsIs) {
  const Tensor y = stream.upload(std::vector{0.0F});
  const cu::Handle floats(to_c(y));
  const cu::Handle bits(to_c(y.reinterpret(dtype::int32)));
  const tenure_argument to{TENURE_FORM_MEMORY, 0, floats.get(), nullptr, 0};
  const std::int64_t two = 2;
  const double half = 0.5;
  const int four = std::bit_cast<int>(4.0F);
  EXPECT_EQ(launch_saxpy({TENURE_FORM_SIGNED, 0, nullptr, &two, sizeof two}, to), TENURE_OK);
  EXPECT_EQ(launch_saxpy({TENURE_FORM_FLOATING, 0, nullptr, &half, sizeof half}, to), TENURE_OK);
  EXPECT_EQ(launch_saxpy({TENURE_FORM_UNSIGNED | TENURE_FORM_AS_IS, 0, nullptr, &four, sizeof four},
                         {TENURE_FORM_MEMORY | TENURE_FORM_AS_IS, 0, bits.get(), nullptr, 0}),
            TENURE_OK);
  EXPECT_EQ(stream.download<float>(y)[0], 6.5F);
  EXPECT_TRUE(refused(launch_saxpy({TENURE_FORM_SIGNED, 0, nullptr, &two, 3}, to), {"3 bytes"}));
}

TEST_F(Refusals, TheWrapperPassesBitsAsIs) {
  const cu::Stream queue(to_c(stream));
  const auto saxpy = loaded<void(float, const float*, float*, int)>("saxpy");
  const cu::Tensor x = queue.upload(Ints{std::bit_cast<int>(1.0F)});
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.launch(saxpy, {}, 2, x, x, 1); }, {"int32", "as_is"}));
  queue.launch(saxpy, {}, cu::as_is(std::bit_cast<int>(2.0F)), cu::as_is(cu::reads(x)),
               cu::as_is(x), 1);
  EXPECT_EQ(queue.download<int>(x), Ints{std::bit_cast<int>(3.0F)});
}

TEST_F(Refusals, TheWrapperChecksAlignmentWithoutTheSource) {
  const cu::Stream queue(to_c(stream));
  const cu::Buffer memory = queue.allocate(64);
  const auto vectors = loaded<void(Four*, const int*)>("read_late");
  EXPECT_TRUE(
      refuses<cu::Error>([&] { queue.launch(vectors, {0}, memory.subbuffer(4, 16), memory); },
                         {"argument 0", "aligned to 16"}));
  EXPECT_TRUE(
      refuses<cu::Error>([&] { queue.launch(vectors, {0}, memory, memory.subbuffer(2, 4)); },
                         {"argument 1", "aligned to 4"}));
}

TEST_F(Refusals, TheWrapperLetsIntegersOfOneWidthMix) {
  const cu::Stream queue(to_c(stream));
  const cu::Tensor x = queue.upload(Ints{1});
  queue.launch(loaded<void(unsigned*, const unsigned*, unsigned, int)>("mix"), {}, x, x, 0, 1);
  EXPECT_EQ(queue.download<int>(x), Ints{32});
}

TEST_F(Refusals, TheWrapperRefusesATypeThatTheSourceContradicts) {
  const cu::Stream queue(to_c(stream));
  const auto wrong =
      cu::Code(to_c(compile_kernels())).kernel<void(int, const float*, float*, int)>("saxpy");
  EXPECT_TRUE(refuses<cu::Error>([&] { queue.launch(wrong, {}, 2, nullptr, nullptr, 0); },
                                 {"signature has int32", "source has float32"}));
}

TEST_F(Refusals, ABorrowedKernelsSignatureMustHaveEveryParameter) {
  const cu::Handle gpu(to_c(device));
  for (const char* signature : {"", "int*, int", "int*, int, int, int"}) {
    tenure_handle borrowed = nullptr;
    EXPECT_TRUE(
        refused(tenure_kernel_borrow(gpu.get(), kernel("assign").native(), signature, &borrowed),
                {"'assign'", "the kernel has 3"}));
    tenure_drop(borrowed);
  }
}

TEST_F(Refusals, ABufferFromAnAddressNeedsAPossibleSizeAndPlace) {
  const cu::Handle owner = cu::own(0);
  int memory = 0;
  const auto adopt = [&](void* data, std::size_t bytes, tenure_place place) {
    tenure_handle buffer = nullptr;
    const tenure_status status =
        tenure_buffer_from_address(owner.get(), data, bytes, place, &buffer);
    tenure_drop(buffer);
    return status;
  };
  void* const last_page = reinterpret_cast<void*>(-4096L);  // NOLINT(*-no-int-to-ptr)
  EXPECT_TRUE(refused(adopt(&memory, SIZE_MAX, {}), {"bytes", "address space"}));
  EXPECT_TRUE(refused(adopt(&memory, SIZE_MAX / 2 + 1, {}), {"bytes", "address space"}));
  EXPECT_TRUE(refused(adopt(last_page, 8192, {}), {"8192 bytes", "address space"}));
  EXPECT_TRUE(refused(adopt(&memory, 4, {TENURE_SPACE_CUDA, -1}), {"ordinal", "-1"}));
  EXPECT_TRUE(refused(adopt(&memory, 4, {TENURE_SPACE_HOST, -1}), {"ordinal", "-1"}));
  EXPECT_TRUE(refused(adopt(&memory, 4, {TENURE_SPACE_CUDA, 1000}), {"ordinal", "1000"}));
  EXPECT_EQ(adopt(&memory, 4, {}), TENURE_OK);
}

}  // namespace
}  // namespace tenure::test
