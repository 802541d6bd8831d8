/// Steps that call NVIDIA's libraries through <tenure/cu.hpp>. nvcc compiles them.
#pragma once

#include <functional>
#include <string>
#include <tenure/cu.hpp>

namespace steps {

/// The number of floats in a step's state.
inline constexpr int size = 1 << 19;

/// Queues work that changes `state`. `turn` may be one of the library's arguments.
using Step = std::function<void(const tenure::cu::Tensor& state, int turn)>;

/// Launches each kernel once. Tenure keeps the kernels of linked code from then on.
void load_kernels();

/// Each step is a fill, a kernel, a call of this library, and another kernel.
Step make(const std::string& library, const tenure::cu::Device& device,
          const tenure::cu::Stream& stream);

/// In a batch, gives a kernel and then makes a raw call: "cublas" or "synchronize".
void intrude(const std::string& how, const tenure::cu::Device& device,
             const tenure::cu::Stream& stream);

}  // namespace steps
