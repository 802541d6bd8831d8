/// The pipeline's stages. Include this header after all others, because it imports a module.
#pragma once

#include <array>
#include <cstddef>

import tenure;

namespace pipeline {

struct Streams {
  tenure::Stream upload;
  tenure::Stream compute;
  tenure::Stream download;
};

/// Sends an array in pinned memory through a kernel and back, one chunk at a time.
class Job {
 public:
  Job(const tenure::Device& device, int chunks, int chunk_size, int rounds);

  /// Queues the work for every chunk. Chunks alternate between two device buffers, so one chunk can
  /// be copied while another is computed.
  void run(const Streams& streams) const;
  /// `upload`, `compute` and `download` each queue one stage of one chunk.
  void upload(const tenure::Stream& stream, int chunk) const;
  void compute(const tenure::Stream& stream, int chunk) const;
  void download(const tenure::Stream& stream, int chunk) const;

  /// Counts the sampled results that differ from the CPU's. Call this after the work has finished.
  [[nodiscard]] std::size_t count_wrong() const;

  const int chunks;

 private:
  int rounds_;
  tenure::Kernel scramble_;
  tenure::Tensor input_;
  tenure::Tensor output_;
  std::array<tenure::Tensor, 2> in_;
  std::array<tenure::Tensor, 2> out_;
};

}  // namespace pipeline
