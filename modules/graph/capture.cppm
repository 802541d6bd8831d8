module;
#include <concepts>
#include <utility>
export module tenure.graph:capture;

import tenure.device;
import :backend;
import :builder;

export namespace tenure {

/// While it lasts, what a stream is given goes into a graph instead of running, and the graph keeps
/// what it uses. Another stream joins by waiting for this one, and this one must wait for it in
/// turn before the end. Allocations take ordinary memory, which is the same at every replay.
class Capture {
 public:
  explicit Capture(const Stream& stream);
  Capture(Capture&&) noexcept = default;
  Capture& operator=(Capture&&) = delete;
  /// Without `end`, discards the work. Every stream is usable again.
  ~Capture();

  /// Throws `UsageError` if a forked stream has not joined, or an illegal call spoilt the capture.
  /// Either way the capture is over.
  [[nodiscard]] Graph end();

 private:
  Ref<backend::Capture> capture_;
};

/// Captures what `body` enqueues. To fill a conditional's body, embed the result.
template <std::invocable Body>
[[nodiscard]] Graph capture(const Stream& stream, Body&& body) {
  Capture scope(stream);
  std::forward<Body>(body)();
  return scope.end();
}

}  // namespace tenure
