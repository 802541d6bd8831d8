/// data_parallel [--ranks N] [--small]: trains a small network on N processes, which share GPUs if
/// there are too few. Each layer's gradient is summed across the ranks on a second ordered stream,
/// while the backward pass continues. Rank 0 then trains alone on the whole batch, and compares the
/// two sets of weights.
///
/// With --launched, the process is one of the ranks that torchrun, mpirun or srun has started.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/local_ranks.hpp"

import tenure;

namespace {

using tenure::Communicator;
using tenure::Tensor;

constexpr const char* source =
#include "kernels.inc"
    ;

constexpr int skipped = 77;
constexpr int layers = 4;

struct Sizes {
  int width;
  int rows_per_rank;
  int steps;
};

/// Returns normally distributed numbers. A given seed gives the same numbers on every rank.
std::vector<float> noise(int count, unsigned seed, float deviation) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

/// Trains a network of square layers, with tanh between them, to output half of its input.
class Trainer {
 public:
  /// Pass an empty `world` to train alone. `batch` is the total number of rows on all ranks.
  Trainer(const tenure::Device& device, Communicator world, int width, int batch)
      : world_(std::move(world)),
        compute_(device.create_stream({.ordered = true})),
        exchange_(device.create_stream({.priority = -1, .ordered = true})),
        code_(compile(tenure::Source::cuda(source), {.target = device})),
        width_(width),
        rate_(0.05F / static_cast<float>(batch)) {
    const float deviation = 1 / std::sqrt(static_cast<float>(width));
    for (int layer = 0; layer < layers; ++layer) {
      weights_.push_back(upload(noise(width * width, layer, deviation)));
    }
  }

  [[nodiscard]] Tensor upload(std::span<const float> rows) const {
    return compute_.upload(rows).reshape({-1, width_});
  }

  /// Queues one training step, and returns the errors of the outputs. The step needs no events: the
  /// two ordered streams wait for each other wherever they use the same tensor. Tenure also keeps
  /// each temporary tensor alive until the work that uses it has finished.
  Tensor step(const Tensor& input) const {
    std::vector<Tensor> outputs{input};
    for (int layer = 0; layer < layers; ++layer) {
      outputs.push_back(multiply(outputs.back(), false, weights_[layer], false));
      if (layer != layers - 1) each_of(outputs.back(), activate_);
    }
    Tensor errors = outputs.back();
    each_of(errors, add_scaled_, input, -0.5F);

    std::vector<Tensor> gradients(layers);
    Tensor slope = errors;
    for (int layer = layers - 1; layer >= 0; --layer) {
      gradients[layer] = multiply(outputs[layer], true, slope, false);
      if (world_) world_.all_reduce(exchange_, gradients[layer], gradients[layer]);
      if (layer == 0) break;
      slope = multiply(slope, false, weights_[layer], true);
      each_of(slope, activate_backward_, outputs[layer]);
    }
    for (int layer = layers - 1; layer >= 0; --layer) {
      each_of(weights_[layer], add_scaled_, gradients[layer], -rate_);
    }
    return errors;
  }

  [[nodiscard]] float loss(const Tensor& errors) const {
    const std::vector<float> all = compute_.download<float>(errors);
    return std::inner_product(all.begin(), all.end(), all.begin(), 0.0F) /
           static_cast<float>(all.size());
  }

  [[nodiscard]] std::vector<float> weights(int layer) const {
    return compute_.download<float>(weights_[layer]);
  }

 private:
  [[nodiscard]] Tensor multiply(const Tensor& a, bool turn_a, const Tensor& b, bool turn_b) const {
    const auto rows = static_cast<int>(a.shape()[turn_a ? 1 : 0]);
    const auto inner = static_cast<int>(a.shape()[turn_a ? 0 : 1]);
    Tensor c = compute_.empty<float>({rows, width_});
    compute_.launch(multiply_, tenure::cover(c.size(), 128), c, a, b, rows, width_, inner, turn_a,
                    turn_b);
    return c;
  }

  template <class... Arguments>
  void each_of(const Tensor& to, const tenure::Kernel& kernel, const Arguments&... more) const {
    compute_.launch(kernel, tenure::cover(to.size(), 128), to, more...,
                    static_cast<int>(to.size()));
  }

  Communicator world_;
  tenure::Stream compute_;
  tenure::Stream exchange_;
  tenure::Code code_;
  // Load every kernel before training starts. Loading a kernel waits for the GPU, where a
  // collective may be waiting for another rank.
  tenure::Kernel multiply_ = code_.kernel("multiply");
  tenure::Kernel activate_ = code_.kernel("activate");
  tenure::Kernel activate_backward_ = code_.kernel("activate_backward");
  tenure::Kernel add_scaled_ = code_.kernel("add_scaled");
  int width_;
  float rate_;
  std::vector<Tensor> weights_;
};

bool run_rank(Sizes sizes) {
  using namespace std::chrono_literals;
  const tenure::Device device = tenure::Device::cuda(Communicator::local_rank());
  const auto world =
      Communicator::from_environment(device, {.start_timeout = 2min, .timeout = 2min});
  const int batch = sizes.rows_per_rank * world.size();
  const std::vector<float> data = noise(batch * sizes.width, layers, 1);
  const std::size_t share = data.size() / world.size();

  const Trainer together(device, world, sizes.width, batch);
  const Tensor mine = together.upload(std::span(data).subspan(world.rank() * share, share));
  const float first = together.loss(together.step(mine));
  for (int step = 2; step < sizes.steps; ++step) together.step(mine);
  const float last = together.loss(together.step(mine));
  std::printf("rank %d of %d: the loss goes from %.4f to %.4f\n", world.rank(), world.size(), first,
              last);
  if (world.rank() != 0) return last < first;

  const Trainer alone(device, {}, sizes.width, batch);
  const Tensor all = alone.upload(data);
  for (int step = 0; step < sizes.steps; ++step) alone.step(all);
  float furthest = 0;
  for (int layer = 0; layer < layers; ++layer) {
    const std::vector<float> ours = together.weights(layer);
    const std::vector<float> theirs = alone.weights(layer);
    for (std::size_t i = 0; i < ours.size(); ++i) {
      furthest = std::max(furthest, std::abs(ours[i] - theirs[i]));
    }
  }
  std::printf("the weights are within %.1e of one process's on the whole batch\n", furthest);
  return last < first && furthest < 1e-4F;
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> flags(argv + 1, argv + argc);
  const bool launched = std::erase(flags, "--launched") != 0;
  const bool small = std::erase(flags, "--small") != 0;
  const bool has_count = !launched && flags.size() == 2 && flags[0] == "--ranks";
  char* end = nullptr;
  const long count = has_count ? std::strtol(flags[1].c_str(), &end, 10) : 2;
  if (has_count ? count < 1 || count > 64 || *end != '\0' : !flags.empty()) {
    std::fputs("usage: data_parallel [--ranks 1..64 | --launched] [--small]\n", stderr);
    return 2;
  }
  const int gpus = tenure::Device::cuda_count();
  if (gpus == 0) {
    std::puts("skipped: this example needs a GPU");
    return skipped;
  }
  const Sizes sizes = small ? Sizes{8, 4, 10} : Sizes{256, 64, 50};
  if (launched) return run_rank(sizes) ? 0 : 1;

  std::vector<std::string> arguments{"--launched"};
  if (small) arguments.emplace_back("--small");
  tenure::support::LocalRanks ranks(static_cast<int>(count), gpus, arguments);
  return run_rank(sizes) && ranks.wait() ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "data_parallel: %s\n", error.what());
  return 1;
}
