#include <algorithm>
#include <cmath>
#include <complex>
#include <cstddef>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "apps/examples/decode/reference.hpp"

namespace decode {
namespace {

using Vector = std::vector<double>;
/// A vector for each position.
using Sequence = std::vector<Vector>;
using Weights = std::vector<float>;

Sequence project(const Weights& matrix, Sequence all) {
  for (Vector& x : all) {
    Vector out(matrix.size() / x.size());
    for (std::size_t row = 0; row < out.size(); ++row) {
      out[row] = std::inner_product(x.begin(), x.end(), &matrix[row * x.size()], 0.0);
    }
    x = out;
  }
  return all;
}

template <class Combine>
Sequence combine(Sequence all, const Sequence& others, Combine each) {
  for (std::size_t at = 0; at < all.size(); ++at) {
    std::ranges::transform(all[at], others[at], all[at].begin(), each);
  }
  return all;
}

Sequence normalise(const Weights& gain, Sequence all) {
  for (Vector& x : all) {
    const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
    const double spread = std::sqrt(squares / static_cast<double>(x.size()) + 1e-5);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] *= gain[i] / spread;
  }
  return all;
}

Sequence rotate(Sequence all, std::size_t head_size) {
  for (std::size_t at = 0; at < all.size(); ++at) {
    for (std::size_t i = 0; i < all[at].size(); i += 2) {
      const double exponent = static_cast<double>(i % head_size) / static_cast<double>(head_size);
      const std::complex turned =
          std::complex(all[at][i], all[at][i + 1]) *
          std::polar(1.0, static_cast<double>(at) / std::pow(1e4, exponent));
      all[at][i] = turned.real();
      all[at][i + 1] = turned.imag();
    }
  }
  return all;
}

Sequence attend(const Sequence& queries, const Sequence& keys, const Sequence& values,
                std::size_t head_size) {
  Sequence all(queries.size(), Vector(queries[0].size()));
  for (std::size_t at = 0; at < all.size(); ++at) {
    for (std::size_t first = 0; first < all[at].size(); first += head_size) {
      const double* query = &queries[at][first];
      const std::span mean(&all[at][first], head_size);
      double total = 0;
      for (std::size_t earlier = 0; earlier <= at; ++earlier) {
        const double score =
            std::inner_product(query, query + head_size, &keys[earlier][first], 0.0);
        const double weight = std::exp(score / std::sqrt(head_size));
        total += weight;
        for (std::size_t i = 0; i < head_size; ++i) mean[i] += weight * values[earlier][first + i];
      }
      for (double& each : mean) each /= total;
    }
  }
  return all;
}

}  // namespace

Sequence reference_logits(const tenure::Stream& stream, const Model& model,
                          std::span<const int> tokens) {
  const auto host = [&](const tenure::Buffer& weights) { return download_halves(stream, weights); };
  const std::size_t width = model.shape.width;
  const std::size_t head_size = width / model.shape.heads;
  const Weights words = host(model.words);
  Sequence x;
  for (const int token : tokens)
    x.emplace_back(&words[token * width], &words[token * width] + width);
  for (const Model::Layer& layer : model.layers) {
    Sequence input = normalise(host(layer.first_gain), x);
    const Sequence mean = attend(rotate(project(host(layer.query), input), head_size),
                                 rotate(project(host(layer.key), input), head_size),
                                 project(host(layer.value), input), head_size);
    x = combine(x, project(host(layer.output), mean), std::plus());
    input = normalise(host(layer.second_gain), x);
    const Sequence hidden =
        combine(project(host(layer.gate), input), project(host(layer.up), input),
                [](double gate, double up) { return gate / (1 + std::exp(-gate)) * up; });
    x = combine(x, project(host(layer.down), hidden), std::plus());
  }
  return project(words, normalise(host(model.last_gain), x));
}

}  // namespace decode
