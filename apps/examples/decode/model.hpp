/// A decoder's shape, its kernels, and seeded random weights. Include this header after all others,
/// because it imports a module.
#pragma once

#include <vector>

import tenure;

namespace decode {

/// The sizes of a model with Llama's layout. The defaults give 110 million weights.
struct Shape {
  int layers = 12;
  int heads = 12;
  int width = 768;
  int hidden = 2048;
  int vocabulary = 32000;
  int context = 1024;
};

/// A model's weights. Each buffer holds float16, and each matrix is row-major.
struct Model {
  struct Layer {
    tenure::Buffer first_gain, query, key, value, output, second_gain, gate, up, down;
  };

  Shape shape;
  /// The token embeddings, which are also the matrix that gives the logits.
  tenure::Buffer words;
  std::vector<Layer> layers;
  tenure::Buffer last_gain;
};

Model random_model(const tenure::Stream& stream, const Shape& shape);

/// Compiles kernels.cu.
tenure::Code compile_kernels(const tenure::Device& device, bool early_start);
/// The launch options that give those kernels this many warps, or threads.
tenure::LaunchOptions warps(int count);
tenure::LaunchOptions threads(int count);

/// Waits for the stream, and returns a buffer of float16 as floats.
std::vector<float> download_halves(const tenure::Stream& stream, const tenure::Buffer& buffer);

}  // namespace decode
