/// What the simulated graphs and executables share.
#pragma once

#include "tests/sim/state.hpp"

namespace sim {

struct UserObject {
  UserObject(CUhostFn function, void* data) : destroy([=] { function(data); }) {}
  UserObject(const UserObject&) = delete;
  UserObject& operator=(const UserObject&) = delete;
  ~UserObject() { on_callback_thread(destroy); }

  std::function<void()> destroy;
};

struct Node {
  CUgraph graph = nullptr;
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  std::vector<CUgraphNode> after{};
  Emit work{};
  /// A child graph, or the bodies of a conditional.
  std::vector<CUgraph> inner{};
  CUDA_CONDITIONAL_NODE_PARAMS conditional{};
  CUgraphNode cloned_from = nullptr;
  Facts facts{};
};

/// The driver's list of a graph's executables, clones and embedded copies, which no lock guards.
struct CopyList {
  bool in_use = false;
};

struct Graph {
  std::shared_ptr<CopyList> copies = std::make_shared<CopyList>();
  /// The list that this graph is in. It expires with the original.
  std::weak_ptr<CopyList> original;
  std::vector<CUgraphNode> nodes;
  std::vector<std::pair<CUuserObject, std::shared_ptr<UserObject>>> objects;
  std::map<cuuint64_t, unsigned> condition_defaults;
  bool is_body = false;
  std::weak_ptr<void> instance;
};

struct Executable;

struct Graphs {
  Table<CUgraph, Graph> graphs{"graph"};
  Table<CUgraphNode, Node> nodes{"graph node"};
  Table<CUgraphExec, Executable> executables{"executable"};
  Table<CUuserObject, UserObject> objects{"user object"};
};

Graphs& all();
bool has_conditional_or_memory_node(CUgraph graph);
/// Notes that the current call changes `list`, which may be null. The simulator's lock may be
/// released meanwhile.
void change_copies(const std::shared_ptr<CopyList>& list);

/// Gives a node new parameters. A kernel node keeps its attributes.
void configure(Node& node, CUgraphNodeParams& params);
void configure(Node& node, const CUDA_KERNEL_NODE_PARAMS& k);

}  // namespace sim
