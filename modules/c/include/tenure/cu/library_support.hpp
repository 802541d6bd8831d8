// Functions that the library exports only for the headers of `tenure::cu`. Programs that were built
// with those headers call them, so they are part of the ABI.
#pragma once

#include <tenure/tenure.h>

extern "C" {

/// Returns how often the calling thread has called `tenure_share`. Copying a struct raises the
/// count if the struct holds a handle.
size_t tenure_count_shares();

/// Looks up a kernel or variable that nvcc has linked into the program, by host symbol and GPU.
///
/// The result is null if the symbol has not been added. The symbols of shared objects are forgotten
/// whenever any shared object is unloaded.
tenure_status tenure_linked_find(const void* symbol, int ordinal, tenure_handle* found);

/// Adds a linked kernel. It trusts that `function` and `signature` are those of `symbol`.
tenure_status tenure_linked_add_kernel(const void* symbol, int ordinal, void* function,
                                       const char* signature, tenure_handle* kernel);

/// Adds a linked variable. It trusts that `address` and `bytes` are those of `symbol`.
tenure_status tenure_linked_add_variable(const void* symbol, int ordinal, void* address,
                                         size_t bytes, tenure_handle* buffer);
}
