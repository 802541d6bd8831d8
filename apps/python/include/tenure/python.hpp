/// Tensors and streams from Python objects, for extension modules. It needs only the stable ABI of
/// Python 3.12, so it works with any binding library. Hold the GIL for every call. Include it after
/// other headers: it imports.
#pragma once

#include "tenure/python/export.hpp"
#include "tenure/python/foreign_streams.hpp"
#include "tenure/python/loan.hpp"
