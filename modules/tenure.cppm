export module tenure;
export import tenure.plugin;
