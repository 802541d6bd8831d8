#pragma once

#include <pthread.h>

#include <new>

namespace tenure::support {

/// This process's one `T`. It is never destroyed, since static handles are dropped after other
/// statics have gone. A forked child gets a fresh `T`, because the parent's may be locked by a
/// thread that the child does not have.
template <class T>
T& per_process() {
  struct Link {
    const Link* inherited;  // Keeps the parent's value reachable for leak checkers.
    T value{};
  };
  static Link* current = [] {
    pthread_atfork(nullptr, nullptr, []() noexcept { current = new (std::nothrow) Link{current}; });
    return new Link{nullptr};
  }();
  return current->value;
}

}  // namespace tenure::support
