module;
#include <utility>
export module tenure.graph:executable;

import tenure.device;
import :backend;
import :builder;
import :change;

export namespace tenure {

/// A graph that is ready to replay, with `stream.launch(executable)`. Changes affect later replays
/// only, and what they supersede is released once the earlier replays have ended.
///
/// The native handle is a `CUgraphExec`. Once it is out, the executable keeps everything it has
/// ever used until it is dropped and its raw launches have ended too.
class Executable : public Handle {
 public:
  Executable() noexcept = default;

  /// Does the first replay's set-up ahead of time.
  void upload(const Stream& stream) const;

  /// Takes all parameters from `graph`, which must have the same shape. If the driver refuses,
  /// throws `UsageError` with its reason, and nothing changes.
  void update(const Graph& graph) const;

  // `node` is one of the graph that was instantiated, even after an `update`, and is still in it.

  [[nodiscard]] inline NodeChange change(const Node& node) const {
    return {get("change a node"), node.source("change a node"), node.id_};
  }
  /// A disabled kernel, copy or fill node does nothing, but keeps its arguments.
  void set_enabled(const Node& node, bool enabled) const;

 private:
  friend class Graph;

  inline explicit Executable(Handle handle) noexcept : Handle(std::move(handle)) {}
  [[nodiscard]] inline backend::Executable& get(const char* operation) const {
    return static_cast<backend::Executable&>(checked(operation));
  }
  /// For `Stream::launch`.
  friend inline backend::Launchable& to_launchable(const Executable& executable) {
    return executable.get("replay a graph");
  }
};

}  // namespace tenure
