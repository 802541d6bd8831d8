#include <cstddef>
#include <numeric>
#include <span>
#include <string>

#include "apps/examples/pipeline/pipeline.hpp"

namespace pipeline {
namespace {

// `from` points to const, which tells Tenure that the kernel only reads it.
constexpr const char* source = R"(
extern "C" __global__ void scramble(unsigned* to, const unsigned* from, int rounds, int size) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= size) return;
  unsigned value = from[i];
  for (int round = 0; round < rounds; ++round) value = (value ^ value >> 15) * 2654435761U;
  to[i] = value;
})";

}  // namespace

void Job::run(const Streams& streams) const {
  for (int chunk = 0; chunk < chunks; ++chunk) {
    upload(streams.upload, chunk);
    compute(streams.compute, chunk);
    download(streams.download, chunk);
  }
}

void Job::upload(const tenure::Stream& stream, int chunk) const {
  stream.copy(in_[chunk % 2], input_.select(0, chunk));
}

void Job::compute(const tenure::Stream& stream, int chunk) const {
  const auto size = static_cast<int>(in_[0].size());
  stream.launch(scramble_, {.grid = (size + 255) / 256, .block = 256}, out_[chunk % 2],
                in_[chunk % 2], rounds_, size);
}

void Job::download(const tenure::Stream& stream, int chunk) const {
  stream.copy(output_.select(0, chunk), out_[chunk % 2]);
}

Job::Job(const tenure::Device& device, int chunk_count, int chunk_size, int rounds)
    : chunks(chunk_count),
      rounds_(rounds),
      scramble_(compile(tenure::Source::cuda(source), {.target = device}).kernel("scramble")),
      input_(device.pinned_memory().empty({chunks, chunk_size}, tenure::dtype::uint32)),
      output_(device.pinned_memory().empty(input_.shape(), input_.dtype())) {
  const std::span<unsigned> numbers = input_.values<unsigned>();
  std::iota(numbers.begin(), numbers.end(), 1U);
  for (std::size_t side = 0; side < 2; ++side) {
    in_[side] = device.memory().empty({chunk_size}, input_.dtype());
    out_[side] = device.memory().empty({chunk_size}, input_.dtype());
    in_[side].set_label("in " + std::to_string(side));
    out_[side].set_label("out " + std::to_string(side));
  }
}

std::size_t Job::count_wrong() const {
  const std::span<const unsigned> input = input_.values<const unsigned>();
  const std::span<const unsigned> output = output_.values<const unsigned>();
  // Check only a sample of the results, which includes some from every chunk.
  const std::size_t step = 1 + input.size() / (static_cast<std::size_t>(chunks) * 1000);
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < input.size(); i += step) {
    unsigned value = input[i];
    for (int round = 0; round < rounds_; ++round) value = (value ^ value >> 15U) * 2654435761U;
    if (value != output[i]) ++wrong;
  }
  return wrong;
}

}  // namespace pipeline
