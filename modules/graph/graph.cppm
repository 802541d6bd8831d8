/// CUDA graphs that own what they use, and nothing more.
export module tenure.graph;

export import tenure.device;
export import :backend;
export import :builder;
export import :capture;
export import :change;
export import :executable;
