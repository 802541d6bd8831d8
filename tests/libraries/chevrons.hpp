/// Launches that nvcc compiled, with `--default-stream per-thread`. Each returns what its kernels
/// wrote.
#pragma once

#include <tenure/cu.hpp>
#include <vector>

namespace chevrons {

using Ints = std::vector<int>;

/// Gives the same sizes and arguments to `<<<>>>`, or to `launch`.
Ints launch_all_kinds(const tenure::cu::Stream& stream, bool by_tenure);
/// Writes 1, 2 to a `__constant__`, 30 to a `__device__` and 400 to a `__managed__` variable, adds
/// them up in a kernel, and reads the `__device__` variable back.
Ints use_symbols(const tenure::cu::Stream& stream);
void name_a_host_variable(const tenure::cu::Stream& stream);
/// Each waits for the device the first time.
void write_constant(const tenure::cu::Stream& stream, int value);
void read_constant(const tenure::cu::Stream& stream, int* to);
void ignore_constant(const tenure::cu::Stream& stream, int* to);
/// Adds one to memory from `cudaMalloc`, `cudaMallocManaged` and `cudaMallocHost`, which hold 1, 2
/// and 3. Counts their releases.
Ints use_runtime_memory(const tenure::cu::Device& device, const tenure::cu::Stream& stream,
                        void (*count)());
/// Captures a launch on stream 0 by raw calls, and replays it three times.
Ints capture_default_stream(const tenure::cu::Device& device);

}  // namespace chevrons
