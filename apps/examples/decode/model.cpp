#include <cmath>
#include <cstddef>
#include <vector>

#include "apps/examples/decode/model.hpp"

namespace decode {
namespace {

constexpr const char* source =
#include "kernels.inc"
    ;

constexpr int lanes = 32;
constexpr int warps_per_block = 4;

}  // namespace

tenure::Code compile_kernels(const tenure::Device& device, bool early_start) {
  return compile(tenure::Source::cuda(source), {.target = device, .early_start = early_start});
}

tenure::LaunchOptions warps(int count) {
  return {.grid = (count + warps_per_block - 1) / warps_per_block,
          .block = {lanes, warps_per_block}};
}

tenure::LaunchOptions threads(int count) { return warps((count + lanes - 1) / lanes); }

Model random_model(const tenure::Stream& stream, const Shape& shape) {
  const tenure::Kernel randomise = compile_kernels(stream.device(), false).kernel("randomise");
  unsigned seed = 0;
  const auto numbers = [&](int count, float mean, float spread) {
    tenure::Buffer all = stream.allocate(count * sizeof(_Float16));
    stream.launch(randomise, threads(count), all, count, ++seed, mean, spread);
    return all;
  };
  const auto matrix = [&](int rows, int columns) {
    return numbers(rows * columns, 0, 2 / std::sqrt(static_cast<float>(columns)));
  };
  const int width = shape.width;
  const auto gain = [&] { return numbers(width, 1, 0.1F); };
  Model model{shape, matrix(shape.vocabulary, width), {}, gain()};
  for (int layer = 0; layer < shape.layers; ++layer) {
    model.layers.push_back({gain(), matrix(width, width), matrix(width, width),
                            matrix(width, width), matrix(width, width), gain(),
                            matrix(shape.hidden, width), matrix(shape.hidden, width),
                            matrix(width, shape.hidden)});
  }
  return model;
}

std::vector<float> download_halves(const tenure::Stream& stream, const tenure::Buffer& buffer) {
  const std::vector<_Float16> halves = stream.download<_Float16>(buffer);
  return {halves.begin(), halves.end()};
}

}  // namespace decode
