/// Arguments that are wrong for the kernel's source, and numbers that convert.
#include <bit>
#include <complex>
#include <cstring>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

// NOLINTNEXTLINE(performance-enum-size): as wide as a float.
enum class Colour : std::uint32_t { red = 1 };

/// The simulated driver knows kernels by their names, and the sizes of their parameters.
constexpr const char* odd_kernels = R"(
    struct Pair { int a, b; };
    extern "C" __global__ void set_condition(Pair, unsigned) {}
    extern "C" __global__ void read_late(float4*, const char*) {})";

class Mistakes : public CudaTest {
 protected:
  /// That the launch is refused with these words on a stream, in a batch and in a graph.
  template <class... Values>
  void expect_refused(std::initializer_list<std::string_view> words, const Kernel& chosen,
                      const Values&... values) {
    // With no blocks, one that is let through does no harm.
    const auto launch = [&](const auto& on) { on.launch(chosen, {.grid = 0}, values...); };
    EXPECT_TRUE(refuses([&] { launch(stream); }, words));
    EXPECT_TRUE(refuses([&] { batch(stream, [&] { launch(stream); }); }, words));
    EXPECT_TRUE(refuses([&] { launch(Graph(device)); }, words));
  }

  [[nodiscard]] Tensor one() const { return stream.upload(std::vector{1.0F}); }
  [[nodiscard]] float value_of(const Tensor& x) const { return stream.download<float>(x)[0]; }
};

TEST_F(Mistakes, OfValuesAndMemoryAreRefusedByDefault) {
  const Kernel saxpy = compile_kernels().kernel("saxpy");
  const Tensor x = one();
  expect_refused({"launch 'saxpy'", "argument 2", "bfloat16", "float32"}, saxpy, 2.0F, x,
                 stream.empty({n}, dtype::bfloat16), n);
  expect_refused({"argument 2 is read-only"}, saxpy, 2.0F, x, x.as_read_only(), n);
  expect_refused({"argument 2", "iterator", "a pointer"}, saxpy, 2.0F, x,
                 std::vector<float>().begin(), n);
  expect_refused({"argument 2 is a value", "a pointer"}, saxpy, 2.0F, x, x.size(), n);
  expect_refused({"argument 0 is an enum"}, saxpy, Colour::red, x, x, n);
  expect_refused({"argument 3 is float32", "int32"}, saxpy, 2.0F, x, x, 1.0F);
  expect_refused({"argument 3", "does not fit"}, saxpy, 2.0F, x, x, 1LL << 31);
}

TEST_F(Mistakes, OfStructsAndAlignmentAreToo) {
  const Code code = compile(Source::cuda(odd_kernels), {.target = device});
  const Buffer memory = device.memory().allocate(64);
  expect_refused({"argument 0 is float64", "a struct"},
                 code.kernel("set_condition").typed(Signature::parse("byte[8], unsigned")), 1.0,
                 1U);
  expect_refused({"argument 0 is not aligned to 16 bytes"}, code.kernel("read_late"),
                 memory.subbuffer(4, 16), memory);
  expect_refused({"argument 0 is not aligned to 4 bytes"},
                 kernel("read_late").typed<void(int*, const int*)>(), memory.subbuffer(2, 4),
                 memory);
}

TEST_F(Mistakes, IncludeASignatureThatTheSourceContradicts) {
  const Kernel saxpy = compile_kernels().kernel("saxpy");
  const Tensor x = one();
  expect_refused({"its signature has int32 for parameter 0", "float32"},
                 saxpy.typed<void(int, const float*, float*, int)>(), 2, x, x, n);
  expect_refused({"parameter 2", "const"},
                 saxpy.typed<void(float, const float*, const float*, int)>(), 2.0F, x, x, n);
}

TEST_F(Mistakes, AreRefusedInLinkedCodeAndInAChangeToANode) {
  const Code part = compile(Source::cuda(odd_kernels), {.target = device, .format = Format::ltoir});
  const Buffer memory = device.memory().allocate(64);
  const Buffer odd = memory.subbuffer(4, 16);
  const Kernel linked = link({part}, {.target = device}).kernel("read_late");
  const Graph graph(device);
  const Node node = graph.launch(linked, {}, memory, memory);
  const Executable replay = graph.instantiate();
  EXPECT_TRUE(refuses([&] { node.change().set_argument(0, odd); }, {"not aligned"}));
  EXPECT_TRUE(refuses([&] { replay.change(node).set_argument(0, odd); }, {"not aligned"}));
  EXPECT_TRUE(refuses([&] { replay.change(node).launch(linked, {}, odd, odd); }, {"not aligned"}));
}

TEST_F(Mistakes, AreNotANumberThatFitsItsParameter) {
  const Kernel saxpy = compile_kernels().kernel("saxpy");
  const Tensor x = one();
  stream.launch(saxpy, {}, 2, x, x, 1);
  EXPECT_EQ(value_of(x), 3);
  stream.launch(saxpy, {}, 1.0, x, x, x.size());
  const Graph graph(device);
  const Node node = graph.launch(saxpy, {}, 0.0F, x, x, 1);
  const Executable replay = graph.instantiate();
  replay.change(node).set_argument(0, 1);
  stream.launch(replay);
  EXPECT_EQ(value_of(x), 12);
}

TEST_F(Mistakes, AreNotWhatHasTheRightBits) {
  const Code code = compile(Source::cuda(odd_kernels), {.target = device});
  const Graph graph(device);
  const Tensor floats = device.memory().empty({16}, dtype::float32);
  graph.launch(code.kernel("read_late"), {}, floats, floats);
  graph.launch(code.kernel("read_late"), {}, reads(floats.as_read_only()), nullptr);
  graph.launch(code.kernel("set_condition"), {}, std::array{1, 2}, Colour::red);
  graph.launch(code.kernel("set_condition"), {}, std::complex(1.0F, 2.0F), 4);
  EXPECT_EQ(graph.nodes().size(), 4U);

  for (const Kernel& assign :
       {compile_kernels().kernel("assign"), kernel("assign").typed<void(int*, int, int)>()}) {
    const Tensor x = stream.upload(std::vector<unsigned>{1});
    stream.launch(assign, {}, x, 7, 1);
    EXPECT_EQ(stream.download<unsigned>(x)[0], 7U);
    const Tensor colours = stream.upload(std::vector{Colour{}});
    stream.launch(assign, {}, colours, Colour::red, 1);
    EXPECT_EQ(stream.download<Colour>(colours)[0], Colour::red);
  }
}

TEST_F(Mistakes, AreNotWhatIsPassedAsIs) {
  const Kernel saxpy = compile_kernels().kernel("saxpy");
  const Tensor x = one();
  const Tensor bits = x.reinterpret(dtype::int32);
  const auto two = as_is(std::bit_cast<int>(2.0F));
  stream.launch(saxpy, {}, two, reads(as_is(bits)), as_is(bits), 1);
  stream.launch(saxpy, {}, Arguments().add(two).add(as_is(x.native<CUdeviceptr>())).add(x).add(1));
  const Graph graph(device);
  graph.launch(saxpy, {}, 0, x, x, 1).change().set_argument(0, two);
  stream.launch(graph.instantiate());
  EXPECT_EQ(value_of(x), 27);
  expect_refused({"argument 0 is 8 bytes", "4 bytes"}, saxpy, as_is(2.0), x, x, 1);
}

TEST_F(Mistakes, AreTheSameForAStrictKernelWhichNeedsItsSource) {
  const Tensor x = one();
  expect_refused({"argument 0 is an enum"}, compile_kernels().kernel("saxpy").strict(), Colour::red,
                 x, x, n);
  EXPECT_TRUE(refuses([&] { return kernel("saxpy").strict(); }, {"source is unknown"}));
}

using Numbers = CudaTest;

TEST_F(Numbers, ConvertToAStatedTypeIfTheyFit) {
  const Kernel mix = kernel("mix").typed<void(unsigned*, const unsigned*, unsigned, int)>();
  const Buffer to = ints({0});
  const Buffer zero = ints({0});
  stream.launch(mix, {}, to, zero, 4, std::size_t{1});
  EXPECT_EQ(read(to), Ints{4});
  EXPECT_TRUE(
      refuses([&] { stream.launch(mix, {}, to, zero, -4, 1); }, {"argument 2", "does not fit"}));
  EXPECT_TRUE(
      refuses([&] { stream.launch(mix, {}, to, zero, 4.0F, 1); }, {"argument 2", "float32"}));
  EXPECT_TRUE(refuses([&] { stream.launch(mix, {}, to, zero, 4, 1LL << 31); }, {"argument 3"}));

  const Graph graph(device);
  const Node node = graph.launch(mix, {}, to, zero, 1, 1L);
  node.change().set_argument(2, 2L);
  const Executable replay = graph.instantiate();
  stream.launch(replay);
  replay.change(node).set_argument(2, short{3});
  stream.launch(replay);
  EXPECT_EQ(read(to), Ints{(4 * 31 + 2) * 31 + 3});
}

using Fills = Test;

TEST_F(Fills, ConvertANumberToTheTensorsTypeIfItFits) {
  const Stream host = Device::host().create_stream();
  const auto bits = [&](DType dtype, auto value) {
    const Tensor tensor = host.empty({1}, dtype);
    host.fill(tensor, value);
    host.synchronize();
    std::uint64_t found = 0;
    std::memcpy(&found, tensor.data(), dtype.bits / 8);
    return found;
  };
  EXPECT_EQ(bits(dtype::float32, 0), 0U);
  EXPECT_EQ(bits(dtype::float32, -2), 0xc0000000U);
  EXPECT_EQ(bits(dtype::float16, 0.1), 0x2e66U);
  EXPECT_EQ(bits(dtype::complex64, 1), 0x3f800000U);
  EXPECT_EQ(bits(dtype::int8, -128L), 0x80U);
  EXPECT_EQ(bits(dtype::int64, short{-1}), UINT64_MAX);
  EXPECT_EQ(bits(dtype::boolean, 1), 1U);
#ifdef __FLT16_MAX__
  EXPECT_EQ(bits(dtype::bfloat16, std::bit_cast<_Float16>(std::uint16_t{0x3c00})), 0x3f80U);
  EXPECT_EQ(bits(dtype::float32, std::bit_cast<_Float16>(std::uint16_t{0x8001})), 0xb3800000U);
  EXPECT_EQ(bits(dtype::uint16, std::bit_cast<_Float16>(std::uint16_t{0x3c00})), 0x3c00U);
#endif
  EXPECT_TRUE(refuses([&] { return bits(dtype::int8, 128); }, {"does not fit"}));
  EXPECT_TRUE(refuses([&] { return bits(dtype::int64, UINT64_MAX); }, {"does not fit"}));
  EXPECT_TRUE(refuses([&] { return bits(dtype::int32, 1.0F); }, {"float32", "int32"}));
  EXPECT_TRUE(refuses([&] { return bits(dtype::float16, 1e6); }, {"does not fit"}));
}

}  // namespace
}  // namespace tenure::test
