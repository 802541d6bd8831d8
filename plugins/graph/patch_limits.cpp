module;
#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <optional>
#include <span>
#include <unordered_set>
#include <vector>

#include "modules/support/text.hpp"
module tenure_cuda.graphs;

namespace tenure::cuda {
namespace {

CUkernelNodeAttrValue attribute_of(CUgraphNode node, CUkernelNodeAttrID which) {
  CUkernelNodeAttrValue value{};
  check(cu().cuGraphKernelNodeGetAttribute(node, which, &value), "inspect a kernel node");
  return value;
}

Cluster effective_cluster(CUgraphNode node) {
  if (const Cluster set = cluster_attribute(node); set != Cluster{}) return set;
  const CUDA_KERNEL_NODE_PARAMS params = kernel_params(node);
  const ContextScope current(params.ctx);
  return params.func != nullptr ? narrow(required_cluster(params.func)) : Cluster{};
}

/// The driver pairs two graphs' leaves in the order in which they were added, and from there each
/// node's dependencies in the order of its edges. So this walk lists paired nodes at one position.
void list_in_pairing_order(CUgraph graph, std::vector<CUgraphNode>& order) {
  std::vector<CUgraphNode> nodes = nodes_of(graph);
  std::unordered_set<CUgraphNode> listed(nodes.size());
  std::erase_if(nodes, [](CUgraphNode node) { return !is_leaf(node); });
  for (std::size_t next = 0; next < nodes.size(); ++next) {
    CUgraphNode node = nodes[next];
    std::ranges::copy_if(edges_of(node, false).nodes, std::back_inserter(nodes),
                         [&](CUgraphNode earlier) { return listed.insert(earlier).second; });
    order.push_back(node);
    if (type_of(node) == NodeType::child) list_in_pairing_order(child_of(node), order);
  }
}

std::vector<CUgraphNode> in_pairing_order(std::span<const CUgraph> graphs) {
  std::vector<CUgraphNode> order;
  for (CUgraph graph : graphs) list_in_pairing_order(graph, order);
  return order;
}

void check_cluster(const char* operation, Cluster before, Cluster after) {
  if (after != Cluster{} || before[0] * before[1] * before[2] <= 1) return;
  throw UsageError(
      text("{}: a kernel node has a cluster of {} x {} x {}, which the driver would keep for a "
           "launch that has none; instantiate the new graph instead",
           operation, before[0], before[1], before[2]));
}

/// Throws if a node that was instantiated as a small fill cannot safely become this fill.
void check_fill(const char* operation, std::size_t width, std::size_t count) {
  if (width != 2 || width * count <= small_fill_bytes) return;
  throw UsageError(
      text("{}: a fill node was instantiated with at most {} bytes, and the driver writes wrong "
           "values if it becomes a larger 16-bit fill; instantiate the new graph instead",
           operation, small_fill_bytes));
}

}  // namespace

CUDA_KERNEL_NODE_PARAMS kernel_params(CUgraphNode node) {
  CUDA_KERNEL_NODE_PARAMS params{};
  check(cu().cuGraphKernelNodeGetParams(node, &params), "inspect a kernel node");
  return params;
}

Cluster cluster_attribute(CUgraphNode node) {
  const auto size = attribute_of(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim;
  return {size.x, size.y, size.z};
}

void clear_cluster(CUgraphNode node) {
  const CUkernelNodeAttrValue none{};
  check(cu().cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &none),
        "change a node");
}

void refuse_other_options() {
  refuse(
      "change a node",
      "its cluster, cooperative, programmatic and priority options must stay as they are, a "
      "programmatic node needs a kernel that waits, and either both kernels or neither must have "
      "been compiled with early_start; remove it and add another");
}

void require_options(CUgraphNode node, Cluster cluster, const backend::Launch& launch) {
  const LaunchOptions& options = *launch.options;
  const bool starts_early =
      std::ranges::count(edges_of(node, false).data, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
                         &CUgraphEdgeData::type) != 0;
  if ((options.cluster && narrow(*options.cluster) != cluster) ||
      (options.cooperative &&
       attribute_of(node, CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative == 0) ||
      (options.priority &&
       *options.priority != attribute_of(node, CU_LAUNCH_ATTRIBUTE_PRIORITY).priority) ||
      (starts_early && !options.programmatic) || start_of(launch) == backend::Start::early) {
    refuse_other_options();
  }
}

PatchLimits::PatchLimits(const backend::Device& device, std::span<const CUgraph> graphs)
    : device_has_clusters_(device.properties().has_clusters),
      nodes_(in_pairing_order(graphs)),
      clusters_(clusters_of(nodes_)) {
  for (CUgraphNode node : nodes_) {
    positions_[node] = small_fills_.size();
    small_fills_.push_back(type_of(node) == NodeType::fill && is_small(fill_params(node)));
  }
}

void PatchLimits::let_grow(std::span<const FillNode> fills) {
  for (const FillNode fill : fills) small_fills_[positions_.at(fill.node)] = false;
}

std::vector<Cluster> PatchLimits::clusters_of(std::span<const CUgraphNode> nodes) const {
  std::vector<Cluster> clusters(nodes.size());
  for (std::size_t i = 0; device_has_clusters_ && i < nodes.size(); ++i) {
    if (type_of(nodes[i]) == NodeType::kernel) clusters[i] = effective_cluster(nodes[i]);
  }
  return clusters;
}

Cluster PatchLimits::cluster_of(CUgraphNode node) const { return clusters_[positions_.at(node)]; }

void PatchLimits::check_change(CUgraphNode node, const backend::Fill& fill) const {
  if (small_fills_[positions_.at(node)]) check_fill("change a node", fill.width, fill.count);
}

Cluster PatchLimits::check_change(CUgraphNode node, const backend::Launch& launch) const {
  if (!device_has_clusters_) return {};
  const std::optional<Dim3>& option = launch.options->cluster;
  const Cluster cluster = option ? narrow(*option)
                                 : narrow(required_cluster(static_cast<CUfunction>(
                                       launch.kernel->description().function)));
  check_cluster("change a node", cluster_of(node), cluster);
  return cluster;
}

void PatchLimits::set_cluster(CUgraphNode node, Cluster cluster) {
  clusters_[positions_.at(node)] = cluster;
}

PatchLimits::Update PatchLimits::check_update(std::span<const CUgraph> graphs) const {
  constexpr const char* operation = "update an executable";
  const std::vector<CUgraphNode> nodes = in_pairing_order(graphs);
  if (nodes.size() != clusters_.size()) return {clusters_};  // The driver will refuse the update.
  std::vector<Cluster> clusters = clusters_of(nodes);
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const NodeType type = type_of(nodes[i]);
    if (type == NodeType::kernel) check_cluster(operation, clusters_[i], clusters[i]);
    if (type != NodeType::fill || !small_fills_[i]) continue;
    const CUDA_MEMSET_NODE_PARAMS fill = fill_params(nodes[i]);
    check_fill(operation, fill.elementSize, fill.width);
  }
  return {std::move(clusters), nodes == nodes_};
}

}  // namespace tenure::cuda
