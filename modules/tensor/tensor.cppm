/// Strided views of memory, and the values that describe them.
export module tenure.tensor;

export import tenure.core;
export import :dtype;
export import :layout;
export import :view;
