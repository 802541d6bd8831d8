/// The decode example's step with cuBLAS, as a program without Tenure would write it: raw calls on
/// buffers that are allocated once. Include it last: it imports.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "apps/examples/cublas.hpp"
// Last, since they import.
#include "bench/raw.hpp"
// This must follow the driver's header, which bench/raw.hpp includes.
#include "apps/examples/decode/decoder.hpp"

namespace bench {

class RawDecoder {
 public:
  RawDecoder(const tenure::Stream& stream, const decode::Model& model, const decode::Blas& blas)
      : stream_(stream), model_(model), blas_(blas) {}

  /// Captures the step, updates the executable from the capture, and launches the executable.
  void capture_and_update(int position) {
    CUgraph graph = nullptr;
    RAW(cuStreamBeginCapture, *captured_, CU_STREAM_CAPTURE_MODE_RELAXED);
    step(position);
    RAW(cuStreamEndCapture, *captured_, &graph);
    if (CUgraphExecUpdateResultInfo info{}; executable_) {
      RAW(cuGraphExecUpdate, *executable_, graph, &info);
    } else {
      CUgraphExec made = nullptr;
      RAW(cuGraphInstantiate, &made, graph, 0);
      executable_ = tenure::own(made, [](CUgraphExec ended) { RAW(cuGraphExecDestroy, ended); });
    }
    RAW(cuGraphLaunch, *executable_, queue_);
    RAW(cuGraphDestroy, graph);
  }

  [[nodiscard]] std::vector<float> logits() const {
    return decode::download_halves(stream_, logits_);
  }

 private:
  void step(int position) const {
    const int width = model_.shape.width;
    const int hidden = model_.shape.hidden;
    const int words = model_.shape.vocabulary;
    const int head_size = width / model_.shape.heads;
    const tenure::LaunchOptions elements = decode::threads(width);
    const auto normalise = [&](const tenure::Buffer& gain) {
      launch(normalise_, elements, normed_.data(), x_.data(), gain.data(), width);
    };
    launch(embed_, elements, x_.data(), model_.words.data(), tokens_.data(), position, width);
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      const decode::Model::Layer& layer = model_.layers[index];
      void* const keys = static_cast<_Float16*>(cache_.data()) + 2 * index * cached_halves();
      void* const values = static_cast<_Float16*>(keys) + cached_halves();
      normalise(layer.first_gain);
      gemv(a_, layer.query, normed_, width, width);
      gemv(b_, layer.key, normed_, width, width);
      gemv(c_, layer.value, normed_, width, width);
      launch(rotate_, decode::threads(width / 2), a_.data(), keys, values, b_.data(), c_.data(),
             position, width, head_size);
      launch(attend_, decode::warps(width / 8), b_.data(), a_.data(), keys, values, position + 1,
             width, head_size);
      gemv(c_, layer.output, b_, width, width);
      launch(accumulate_, elements, x_.data(), c_.data(), width);
      normalise(layer.second_gain);
      gemv(a_, layer.gate, normed_, hidden, width);
      gemv(b_, layer.up, normed_, hidden, width);
      launch(swiglu_, decode::threads(hidden), a_.data(), b_.data(), hidden);
      gemv(c_, layer.down, a_, width, hidden);
      launch(accumulate_, elements, x_.data(), c_.data(), width);
    }
    normalise(model_.last_gain);
    gemv(logits_, model_.words, normed_, words, width);
    constexpr int share = 256;
    const int finalists = (words + share - 1) / share;
    launch(pick_, decode::warps(finalists), a_.data(), b_.data(), logits_.data(), nullptr, words,
           share, 0);
    launch(pick_, decode::warps(1), nullptr, tokens_.data(), a_.data(), b_.data(), finalists,
           finalists, position + 1);
  }

  template <class... Values>
  void launch(CUfunction kernel, const tenure::LaunchOptions& options, Values... values) const {
    std::array<void*, sizeof...(Values)> addresses{static_cast<void*>(&values)...};
    RAW(cuLaunchKernel, kernel, static_cast<unsigned>(options.grid.x), 1, 1,
        static_cast<unsigned>(options.block.x), static_cast<unsigned>(options.block.y), 1, 0,
        *captured_, addresses.data(), nullptr);
  }

  void gemv(const tenure::Buffer& out, const tenure::Buffer& matrix, const tenure::Buffer& x,
            int rows, int columns) const {
    blas_.library.use(blas_.handle, *captured_, blas_.workspace.data(), blas_.workspace.size());
    blas_.library.half_gemv(blas_.handle, rows, columns, matrix.data(), x.data(), out.data());
  }

  [[nodiscard]] std::size_t cached_halves() const {
    return static_cast<std::size_t>(model_.shape.context) * model_.shape.width;
  }
  [[nodiscard]] tenure::Buffer halves(std::size_t count) const {
    tenure::Buffer zeros = stream_.allocate(count * sizeof(_Float16));
    stream_.zero(zeros);
    return zeros;
  }
  [[nodiscard]] CUfunction kernel(const char* name) const {
    return code_.kernel(name).native<CUfunction>();
  }

  const tenure::Stream& stream_;
  const decode::Model& model_;
  const decode::Blas& blas_;
  tenure::Code code_ = decode::compile_kernels(gpu(), false);
  CUfunction embed_ = kernel("embed"), normalise_ = kernel("normalise"), rotate_ = kernel("rotate"),
             attend_ = kernel("attend"), accumulate_ = kernel("accumulate"),
             swiglu_ = kernel("swiglu"), pick_ = kernel("pick");
  tenure::Buffer x_ = halves(model_.shape.width), normed_ = halves(model_.shape.width);
  /// Temporaries.
  tenure::Buffer a_ = halves(model_.shape.hidden), b_ = halves(model_.shape.hidden),
                 c_ = halves(model_.shape.hidden);
  tenure::Buffer cache_ = halves(2 * model_.layers.size() * cached_halves());
  tenure::Buffer tokens_ = halves(2 * (model_.shape.context + std::size_t{1}));
  tenure::Buffer logits_ = halves(model_.shape.vocabulary);
  CUstream queue_ = queue_of(stream_);
  tenure::Owned<CUstream> captured_ = raw_stream();
  tenure::Owned<CUgraphExec> executable_;
};

}  // namespace bench
