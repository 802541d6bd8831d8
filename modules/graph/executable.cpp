module tenure.graph;

namespace tenure {

backend::Executable& Executable::get(const char* operation) const {
  return static_cast<backend::Executable&>(checked(operation));
}

void Executable::upload(const Stream& stream) const { get("upload a graph").upload(stream); }

void Executable::update(const Graph& graph) const {
  get("update an executable").update(graph.get("update an executable"));
}

NodeChange Executable::change(const Node& node) const {
  return {get("change a node"), node.source("change a node"), node.id_};
}

void Executable::set_enabled(const Node& node, bool enabled) const {
  get("enable a node").set_enabled(node.source("enable a node"), node.id_, enabled);
}

}  // namespace tenure
