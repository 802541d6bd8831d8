/// decode [--small] [--serial]: generates tokens with a float16 decoder that has Llama's shape and
/// random weights. The same step function, in decoder.cpp, runs as plain launches, as captured
/// graphs and in each kind of batch. The comparison runs first with the decoder's own kernels, and
/// then with cuBLAS for the matrix products. --serial leaves out the parallel batches.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <functional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

// These headers come last, because they import a module.
#include "apps/examples/decode/decoder.hpp"
#include "apps/examples/decode/reference.hpp"

namespace {

using decode::Decoder;

constexpr int skipped = 77;
constexpr int checked_steps = 4;

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

struct Result {
  std::vector<int> tokens;
  std::vector<float> last_logits;

  bool operator==(const Result&) const = default;
};

/// Generates one sequence in several ways. Each way must match the plain launches bit for bit.
class Comparison {
 public:
  Comparison(const tenure::Stream& stream, const decode::Model& model, int length)
      : stream_(stream), model_(model), length_(length) {}

  void check_against_cpu(const Decoder& decoder) const {
    std::vector<std::vector<float>> logits;
    for (int position = 0; position < checked_steps; ++position) {
      decoder.step(position);
      logits.push_back(decoder.logits());
    }
    const std::vector<int> tokens = decoder.tokens(checked_steps + 1);
    const auto expected = reference_logits(stream_, model_, std::span(tokens).first(checked_steps));
    double worst = 0;
    for (int position = 0; position < checked_steps; ++position) {
      const std::vector<float>& found = logits[position];
      for (std::size_t word = 0; word < found.size(); ++word) {
        const double error = std::abs(found[word] - expected[position][word]);
        require(error < 0.05, "a logit is not that of the CPU");
        worst = std::max(worst, error);
      }
      require(tokens[position + 1] == std::ranges::max_element(found) - found.begin(),
              "a token is not the likeliest");
    }
    std::printf("  %d steps agree with the CPU, to %.1e\n", checked_steps, worst);
  }

  void plainly(const Decoder& decoder) {
    plain_ = generate("plainly", decoder, [&](int position) { decoder.step(position); });
  }

  /// A captured graph has fixed arguments, so this captures one graph for each position in advance.
  void as_frozen_graphs(const Decoder& decoder) const {
    std::vector<tenure::Executable> graphs;
    for (int position = 0; position < length_; ++position) {
      graphs.push_back(capture(stream_, [&] { decoder.step(position); }).instantiate());
    }
    const auto replay = [&](int position) { stream_.launch(graphs[position]); };
    require(generate("as frozen graphs", decoder, replay) == plain_, "the graphs give other bits");
  }

  void in_batches(const char* name, const Decoder& decoder,
                  tenure::BatchOptions options = {}) const {
    const auto step = [&](int position) {
      tenure::batch(stream_, [&] { decoder.step(position); }, options);
    };
    require(generate(name, decoder, step) == plain_, "the batches give other bits");
  }

 private:
  /// Generates and times the sequence. It waits after each step, as a program that displays each
  /// token must. The first of the two passes is a warm-up.
  Result generate(const char* name, const Decoder& decoder,
                  const std::function<void(int)>& step) const {
    std::chrono::duration<double> took{};
    for (int pass = 0; pass < 2; ++pass) {
      decoder.reset();
      const auto start = std::chrono::steady_clock::now();
      for (int position = 0; position < length_; ++position) {
        step(position);
        stream_.synchronize();
      }
      took = std::chrono::steady_clock::now() - start;
    }
    std::printf("  %-38s %7.0f tokens a second\n", name, length_ / took.count());
    return {decoder.tokens(length_ + 1), decoder.logits()};
  }

  const tenure::Stream& stream_;
  const decode::Model& model_;
  int length_;
  Result plain_;
};

void run(const decode::Shape& shape, int length, bool serial) {
  const tenure::Device gpu = tenure::Device::cuda(0);
  const tenure::Stream stream = gpu.create_stream();
  const decode::Model model = random_model(stream, shape);
  Comparison comparison(stream, model, length);
  const auto compare = [&](const char* title, const tenure::Owned<decode::Blas>& blas) {
    std::puts(title);
    const Decoder decoder(stream, model, {.blas = blas});
    const Decoder early(stream, model, {.early_start = true, .blas = blas});
    comparison.check_against_cpu(decoder);
    comparison.plainly(decoder);
    comparison.as_frozen_graphs(decoder);
    comparison.in_batches("in a batch", decoder);
    comparison.in_batches("in a batch, with early_start", early);
    if (serial) return;
    comparison.in_batches("in a parallel batch", decoder, {.parallel = true});
    comparison.in_batches("in a parallel batch, with early_start", early, {.parallel = true});
  };

  compare("with its own kernels", {});
  if (const Cublas cublas; cublas && cublas.can_start()) {
    compare("with cuBLAS", decode::create_blas(cublas, gpu, std::size_t{32} << 20U));
  } else {
    std::puts("with cuBLAS: skipped, since it is missing or cannot start");
  }
  const tenure::BatchStatistics statistics = stream.batch_statistics();
  std::printf("all agree; the batches replayed %zu commands, patched %zu and launched %zu\n",
              statistics.replayed, statistics.patched, statistics.direct);
}

}  // namespace

int main(int argc, char** argv) try {
  const auto has = [&](std::string_view option) {
    return std::find(argv + 1, argv + argc, option) != argv + argc;
  };
  const bool small = has("--small");
  const bool serial = has("--serial");
  if (argc != 1 + (small ? 1 : 0) + (serial ? 1 : 0)) {
    std::fputs("usage: decode [--small] [--serial]\n", stderr);
    return 2;
  }
  if (tenure::Device::cuda_count() == 0) {
    std::puts("skipped: this example needs a GPU");
    return skipped;
  }
  if (small) {
    run({.layers = 3, .heads = 2, .width = 16, .hidden = 24, .vocabulary = 300, .context = 8}, 4,
        serial);
  } else {
    run({}, 128, serial);
  }
  tenure::synchronize();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "decode: %s\n", error.what());
  return 1;
}
