module tenure.graph;

namespace tenure {

void Executable::upload(const Stream& stream) const { get("upload a graph").upload(stream); }

void Executable::update(const Graph& graph) const {
  get("update an executable").update(graph.get("update an executable"));
}

void Executable::set_enabled(const Node& node, bool enabled) const {
  get("enable a node").set_enabled(node.source("enable a node"), node.id_, enabled);
}

}  // namespace tenure
