/// Compiles and links device code at run time.
export module tenure.compile;

export import tenure.device;
export import :backend;
export import :cache;
export import :code;
