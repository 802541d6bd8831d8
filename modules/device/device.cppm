/// Devices, streams, events, memory and kernels, and the interfaces that back ends implement.
///
/// The folders are layers, and each uses only those before it: command, code, order, backend,
/// memory, api.
export module tenure.device;

export import tenure.inspection;
export import tenure.tensor;
export import :arguments;
export import :backend.batcher;
export import :backend.device;
export import :backend.stream;
export import :buffer;
export import :code;
export import :command;
export import :device;
export import :invoke;
export import :kernel;
export import :memory;
export import :memory_kinds;
export import :options;
export import :order;
export import :signature;
export import :stream;
export import :vocabulary;
