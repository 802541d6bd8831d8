/// Tensors and streams from Python objects, for extension modules.
///
/// The header needs only the stable ABI of Python 3.12, so it works with any binding library.
/// Include it after all other headers, because it imports modules.
///
/// - Hold the GIL for every call, and release it with `without_gil` around enqueues and waits.
/// - Unlike the package's commands, an extension's commands raise no PyTorch tensor's version.
/// - The first call registers an `atexit` handler. It lets queued host calls run, and then stops
///   background collection before the interpreter ends.
#pragma once

#include "tenure/python/export.hpp"
#include "tenure/python/foreign_streams.hpp"
#include "tenure/python/loan.hpp"
