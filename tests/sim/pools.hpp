/// A pool gives back only the memory whose free the host has waited for: a finished free, or an
/// event behind it that has only been queried, is not enough.
#pragma once

#include <memory>

namespace sim {

struct Stream;

/// Notes that `mark` has just been queued on `stream`.
void note_mark(const Stream& stream, const std::shared_ptr<double>& mark);
/// Notes that the host has waited for `mark`.
void note_host_wait(const std::shared_ptr<double>& mark);

}  // namespace sim
