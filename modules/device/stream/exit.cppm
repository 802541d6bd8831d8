/// Host work that is still queued when the process exits.
module;
#include <typeinfo>
export module tenure.device:exit;

import :backend.stream;
import :command;

namespace tenure::detail {

/// Waits for the host calls that are queued, and for all the work of host streams. After 10
/// seconds, or `TENURE_EXIT_SECONDS`, it gives the remaining calls up, and they never run. The
/// error handler gets their names, and those of the calls that were skipped because earlier work
/// had failed.
///
/// An exit calls it. So should an interpreter, before it ends.
export void finish_host_work() noexcept;

/// Says that host work may be queued on `device`, or behind its work.
export void finish_host_work_at_exit(const backend::Device& device);

/// The list of host calls that may still run.
namespace host_calls {

/// `stream` is null for a node of a graph, which may run many times.
void add(backend::HostCall& call, const std::type_info& function, backend::Stream* stream);
[[nodiscard]] bool is_given_up(backend::HostCall& call) noexcept;
void note_finished(backend::HostCall& call) noexcept;
void remove(backend::HostCall& call) noexcept;

}  // namespace host_calls
}  // namespace tenure::detail
