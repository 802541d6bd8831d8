/// The decoder. Include this header after all others, because it imports a module.
#pragma once

#include <cstddef>
#include <vector>

#include "apps/examples/cublas.hpp"
// This header comes last, because it imports a module.
#include "apps/examples/decode/model.hpp"

namespace decode {

/// A cuBLAS handle, and what its calls need.
struct Blas {
  Cublas library;
  void* handle;
  /// The workspace may be empty. cuBLAS then allocates what it needs, even in a capture.
  tenure::Buffer workspace;
};

tenure::Owned<Blas> create_blas(const Cublas& library, const tenure::Device& device,
                                std::size_t workspace_bytes);

struct DecoderOptions {
  bool early_start = false;
  /// If not empty, cuBLAS does the matrix products in place of the decoder's own kernel.
  tenure::Owned<Blas> blas{};
};

/// A transformer decoder on a GPU, which picks the likeliest token at each step.
class Decoder {
 public:
  /// Compiles the kernels and allocates the key-value cache. The sequence starts with token 0.
  Decoder(const tenure::Stream& stream, Model model, const DecoderOptions& options = {});

  /// Queues the work that computes the token after the one at `position`. This is ordinary stream
  /// code, which runs unchanged in a capture or a batch.
  void step(int position) const;

  /// Waits for the stream, and returns the first `count` tokens.
  [[nodiscard]] std::vector<int> tokens(std::size_t count) const;
  /// Waits for the stream, and returns the logits of the latest step.
  [[nodiscard]] std::vector<float> logits() const;
  /// Restarts the sequence from its first token, and waits for the stream.
  void reset() const;

 private:
  using Buffer = tenure::Buffer;

  [[nodiscard]] Buffer halves(std::size_t count) const;
  [[nodiscard]] Buffer normalise(const Buffer& gain, const Buffer& x) const;
  [[nodiscard]] Buffer project(const Buffer& matrix, const Buffer& x) const;
  void project(const Buffer& out, const Buffer& matrix, const Buffer& x) const;
  [[nodiscard]] Buffer attend(std::size_t layer, const Buffer& x, int position) const;
  [[nodiscard]] Buffer feed_forward(const Model::Layer& layer, const Buffer& x) const;
  void pick_token(int position) const;

  tenure::Stream stream_;
  Model model_;
  tenure::Owned<Blas> blas_;
  tenure::Kernel embed_, normalise_, project_, rotate_, attend_, accumulate_, swiglu_, pick_;
  /// The key-value cache, with one buffer for each layer. Each step adds a row.
  std::vector<Buffer> keys_, values_;
  Buffer tokens_;
  Buffer logits_;
};

}  // namespace decode
