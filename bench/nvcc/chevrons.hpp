#pragma once

#include <cuda_runtime_api.h>

#include <tenure/cu.hpp>

namespace bench {

/// The symbol of an empty kernel with three pointers and an int.
const void* empty_symbol();
/// Launches the empty kernel with <<<1, 32>>>.
void launch_with_chevrons(cudaStream_t stream, void* a, void* b, void* c, int n);
/// Launches the empty kernel through `tenure::cu`.
void launch_with_cu(const tenure::cu::Stream& stream, const tenure::cu::Buffer& a,
                    const tenure::cu::Buffer& b, const tenure::cu::Buffer& c, int n);
void launch_with_cu(const tenure::cu::Stream& stream, void* a, void* b, void* c, int n);
/// Launches a kernel that takes the same four arguments in one struct.
void launch_struct_with_cu(const tenure::cu::Stream& stream, void* a, void* b, void* c, int n);

}  // namespace bench
