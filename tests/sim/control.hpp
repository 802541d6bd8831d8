#pragma once

#include <cstddef>

namespace sim {

/// How tests inspect and steer the simulated driver, which exports a `Control` as
/// `simulator_control`.
struct Control {
  /// Returns how many of the driver's rules were broken since the last call. Each violation has
  /// been printed.
  int (*take_violations)();
  /// Streams, allocations, libraries, graphs and the like that exist now. Events are left out.
  std::size_t (*live_objects)();
  /// Makes the `nth` driver call from now fail, counting from one. Zero cancels that. Returns the
  /// name of the call that has failed since the last `fail_call`, or null.
  const char* (*fail_call)(int nth);
  /// Makes allocations fail once this much device memory is in use.
  void (*set_memory_limit)(std::size_t bytes);
  /// How often a function has been called. "early start" counts programmatic launches and edges,
  /// and "join" the nodes that were added after several others.
  long (*calls)(const char* name);
  /// Whether this thread is inside the driver.
  bool (*inside)();
  /// From now on, a call that can wait is a violation whenever `inside_drop` says so.
  void (*watch_drops)(bool (*inside_drop)() noexcept);
  /// Makes every call of one function fail, until this is given null.
  void (*fail_every)(const char* name);
  /// Makes each call that changes a graph's list of copies last this long, while other threads'
  /// calls go on. Two such calls at once on one list are a violation.
  void (*slow_graph_copies)(int milliseconds);
};

}  // namespace sim
