/// The CUDA runtime keeps the error that made a capture fail, and would give it to the direct call
/// that follows. So `invoke` clears that error, in the modules and in <tenure/cu.hpp>.
#pragma once

/// `cudaGetLastError`, without the runtime's headers. Null in a program that does not link it.
extern "C" [[gnu::weak]] int tenure_runtime_last_error() __asm__("cudaGetLastError");
