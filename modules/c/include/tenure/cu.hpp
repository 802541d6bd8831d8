/// Tenure for C++17 and nvcc: a thin wrapper over <tenure/tenure.h>, with the modules' names.
///
///     auto stream = tenure::cu::Device::cuda(0).create_stream();
///     tenure::cu::Tensor x = stream.upload(input);
///     stream.launch(scale, tenure::cu::cover(n, 256), x, 2.0f, n);  // A __global__ function.
///     std::vector<float> output = stream.download<float>(x);
#pragma once

// These headers have no static variable in an inline function, and call no library function that
// has one. GCC makes such a variable a unique symbol, and its shared object can then never unload.

#include <tenure/cu/allocator.hpp>
#include <tenure/cu/stream.hpp>
