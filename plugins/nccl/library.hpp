/// NCCL, opened at run time.
#pragma once

#include <string>

#include "modules/support/symbols.hpp"

#include "plugins/nccl/abi.hpp"

namespace tenure::nccl {

/// NCCL's functions. The library is never closed, because NCCL has threads of its own.
struct Library {
  /// Opens NCCL, or throws `Unavailable` with a message that says what to install.
  Library();

  /// Returns NCCL's description of the result, and its latest error message.
  [[nodiscard]] std::string describe(ncclResult_t result) const;
  /// Throws `DeviceError` unless the call has succeeded.
  void check(ncclResult_t result, const char* operation) const;
  /// Whether an abort inside a group ends the communicator's calls at once, but frees nothing until
  /// the group ends. NCCL 2.22 added that.
  [[nodiscard]] bool has_group_abort() const;

  TENURE_NCCL_FUNCTIONS(TENURE_FUNCTION_POINTER)
};

/// Opens NCCL at first use. After a failure, the next call tries again.
const Library& library();

}  // namespace tenure::nccl
