// Tenure for C++17 and nvcc: a thin wrapper over <tenure/tenure.h>, in the namespace `tenure::cu`.
//
// Link the CMake target `tenure::cu`, or use `pkg-config --cflags --libs tenure`. Start with the
// comments of `Stream`, in <tenure/cu/stream.hpp>, and of `Handle`, in <tenure/cu/handle.hpp>.
#pragma once

// These headers have no static variable in an inline function, and call no library function that
// has one. GCC makes such a variable a unique symbol, and its shared object can then never unload.

#include <tenure/cu/allocator.hpp>
#include <tenure/cu/device.hpp>
#include <tenure/cu/stream.hpp>
