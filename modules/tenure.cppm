/// Everything that an application needs.
export module tenure;

export import tenure.core;
export import tenure.plugin;
export import tenure.tensor;
export import tenure.device;
export import tenure.dlpack;
export import tenure.graph;
export import tenure.compile;
