/// The lifetime graph: owners, dependents, timelines and deferred release. It knows no device.
/// docs/design.md explains it, and "invariant 3" in a comment refers to the list on that page.
///
/// Names in `tenure::detail` are for Tenure's own modules and tests, and may change at any time.
module;
#include <memory>  // Without this, GCC 15 writes a module that it cannot read.
export module tenure.core;

export import tenure.locks;
export import :collection;
export import :error;
export import :handle;
export import :observer;
export import :owner;
export import :stamps;
export import :thread;
export import :timeline;
export import :track;
