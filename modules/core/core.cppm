/// The lifetime graph: owners, dependents, timelines and deferred release. It knows no device.
export module tenure.core;

export import :collection;
export import :error;
export import :group;
export import :handle;
export import :inspection;
export import :kind;
export import :own;
export import :owner;
export import :thread;
export import :timeline;
