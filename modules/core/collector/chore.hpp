/// Work that is safe only while the user waits for all of Tenure's.
#pragma once

#include <atomic>

namespace tenure::detail {

/// If set, `tenure::synchronize` calls it after its releases. The function must stay loaded.
extern std::atomic<void (*)()> chore_of_synchronize;

}  // namespace tenure::detail
