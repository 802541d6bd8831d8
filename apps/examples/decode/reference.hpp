/// The decoder on the CPU, to check the GPU's results. Include this header after all others,
/// because it imports a module.
#pragma once

#include <span>
#include <vector>

#include "apps/examples/decode/model.hpp"

namespace decode {

/// The logits that follow each of `tokens`, worked out on the CPU in double precision. `stream`
/// downloads the weights.
std::vector<std::vector<double>> reference_logits(const tenure::Stream& stream, const Model& model,
                                                  std::span<const int> tokens);

}  // namespace decode
