/// For scenarios that are written once, and run on both the simulated driver and a GPU.
#pragma once

#include "plugins/cuda/driver/entry_points.hpp"
#include "tests/sim/control.hpp"
#include "tests/support/producer.hpp"

/// A raw driver call, on the driver that the plugins use. RAW expects it to succeed.
#define RAW_CALL(function, ...)                                                                  \
  reinterpret_cast<decltype(&(function))>(tenure::test::driver_symbol(TENURE_SYMBOL(function)))( \
      __VA_ARGS__)
#define RAW(function, ...) EXPECT_EQ(RAW_CALL(function, __VA_ARGS__), CUDA_SUCCESS)

namespace tenure::test {

void* driver_symbol(const char* name);

/// The controls of the simulated driver, or null on a real driver.
const sim::Control* simulator();

/// How often the simulated driver has had this call. Always zero on a real driver.
long driver_calls(const char* name);

/// Holds up a stream, of a GPU or the host, until the test opens the gate. So a test has unfinished
/// work for as long as it needs. After ten seconds the gate opens by itself, and fails the test.
class Gate {
 public:
  explicit Gate(const Device& device);
  /// Creates the gate, and queues a first stop on `stream`.
  explicit Gate(const Stream& stream);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

  /// Queues another stop.
  void add_stop(const Stream& stream);
  /// Lets work past the earliest stop that is still closed.
  void open_next();
  void open();

 private:
  [[nodiscard]] std::atomic_ref<std::uint32_t> opened() const;

  Buffer word_;
  std::uint32_t stops_ = 0;
  std::jthread watchdog_;
};

/// Makes a device's context current, for raw calls.
class Current {
 public:
  explicit Current(const Device& device);
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current();
};

/// Skips without a GPU, or fails if TENURE_REQUIRE_GPU is set. On the simulated driver it also
/// fails a test that broke one of the driver's rules.
class CudaTest : public Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// A kernel of tests/support/kernels.cu.
  [[nodiscard]] Kernel kernel(const std::string& name) const;
  /// Loads the kernels of kernels.cu as a new library.
  [[nodiscard]] Library load_kernels() const;
  /// The kernels compiled with `early_start`, and loaded from their saved bytes.
  [[nodiscard]] Library load_early_kernels() const;
  /// The kernels of kernels.cu as code that has its source, from which signatures are inferred.
  [[nodiscard]] Code compile_kernels() const;

  /// Device memory that is ready, with these contents. It is never freed in a stream's order.
  [[nodiscard]] Buffer ints(const std::vector<int>& values) const;
  /// Reads memory on `stream`, and waits.
  [[nodiscard]] std::vector<int> read(const Buffer& buffer) const;
  /// Creates a raw stream, which the test must destroy.
  [[nodiscard]] CUstream raw_stream() const;

  Device device;
  Stream stream;

 private:
  Library library_;
  std::vector<std::pair<std::string, Kernel>> kernels_;
};

/// Turns the race check on for a test.
class CheckedTest : public CudaTest {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// Succeeds if the error handler has had exactly one report since it was last asked, and the
  /// report has these words.
  testing::AssertionResult reported(std::initializer_list<std::string_view> words);

 private:
  bool was_on_ = false;
};

inline constexpr int n = 4;
inline constexpr std::size_t mebibyte = std::size_t{1} << 20U;
using Ints = std::vector<int>;

}  // namespace tenure::test
