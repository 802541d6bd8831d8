#pragma once

#include <cuda_runtime_api.h>

namespace bench {

/// The symbol of an empty kernel with three pointers and an int.
const void* empty_symbol();
/// Launches it with <<<1, 32>>>.
void launch_with_chevrons(cudaStream_t stream, void* a, void* b, void* c, int n);

}  // namespace bench
