/// Include it last: it imports.
#pragma once

#include <cstddef>
#include <vector>

#include "apps/examples/cublas.hpp"
// Last, since it imports.
#include "apps/examples/decode/model.hpp"

namespace decode {

/// A cuBLAS handle, and what its calls need.
struct Blas {
  Cublas library;
  void* handle;
  /// May be empty. In a capture cuBLAS then allocates what it needs.
  tenure::Buffer workspace;
};

tenure::Owned<Blas> create_blas(const Cublas& library, const tenure::Device& device,
                                std::size_t workspace_bytes);

struct DecoderOptions {
  bool early_start = false;
  /// Does the matrix products, unless it is empty.
  tenure::Owned<Blas> blas{};
};

/// A transformer decoder on a GPU, which picks the likeliest token at each step.
class Decoder {
 public:
  /// The first token is 0.
  Decoder(const tenure::Stream& stream, Model model, const DecoderOptions& options = {});

  /// Queues the work that turns the token at `position` into the next. It is plain stream code.
  void step(int position) const;

  // These wait.
  [[nodiscard]] std::vector<int> tokens(std::size_t count) const;
  /// Of the latest step.
  [[nodiscard]] std::vector<float> logits() const;
  /// Forgets all but the first token.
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
  /// By layer. Each step adds a row.
  std::vector<Buffer> keys_, values_;
  Buffer tokens_;
  Buffer logits_;
};

}  // namespace decode
