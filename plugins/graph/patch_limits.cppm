/// Patches that the driver accepts but does not carry out. They are refused here instead.
module;
#include <cuda.h>

#include <array>
#include <cstddef>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>
export module tenure_cuda.graphs:patch_limits;

import tenure.graph;
import tenure_cuda.driver;

export namespace tenure::cuda {

/// The blocks of a cluster along each axis. All are zero if there is no cluster.
using Cluster = std::array<unsigned, 3>;

CUDA_KERNEL_NODE_PARAMS kernel_params(CUgraphNode node);
/// The cluster that is set on a kernel node, which need not include its kernel's own.
Cluster cluster_attribute(CUgraphNode node);
void clear_cluster(CUgraphNode node);

[[noreturn]] void refuse_other_options();
/// For a kernel node whose launch Tenure did not see, and which has `cluster`. A change keeps the
/// node's attributes and edges, so this throws unless they suit `options`.
void require_options(CUgraphNode node, Cluster cluster, const LaunchOptions& options);

/// What one executable's nodes cannot become:
/// - A kernel node that has a cluster keeps it when it is patched to have none.
/// - A fill node that was instantiated small goes wrong as a large 16-bit fill. `instantiate`
///   prevents that, except for fills whose context is unknown.
class PatchLimits {
 public:
  PatchLimits() = default;
  /// `graphs` are a whole graph and its bodies.
  PatchLimits(const backend::Device& device, std::span<const CUgraph> graphs);
  /// Lifts the limit from fills that `instantiate` has built large.
  void let_grow(std::span<const FillNode> fills);

  // Each `node` is one of the graph that was instantiated.

  [[nodiscard]] Cluster cluster_of(CUgraphNode node) const;
  void check_change(CUgraphNode node, const backend::Fill& fill) const;
  /// Gives the launch's cluster, for `set_cluster` once the driver has taken the change.
  [[nodiscard]] Cluster check_change(CUgraphNode node, const backend::Launch& launch) const;
  void set_cluster(CUgraphNode node, Cluster cluster);

  /// Gives each node's cluster, for `set_clusters` once the driver has taken the update.
  [[nodiscard]] std::vector<Cluster> check_update(std::span<const CUgraph> graphs) const;
  inline void set_clusters(std::vector<Cluster> clusters) noexcept {
    clusters_ = std::move(clusters);
  }

 private:
  [[nodiscard]] std::vector<Cluster> clusters_of(std::span<const CUgraphNode> nodes) const;

  bool device_has_clusters_ = false;
  /// Each node's position in the order by which an update pairs nodes.
  std::unordered_map<CUgraphNode, std::size_t> positions_;
  // By position.
  std::vector<Cluster> clusters_;
  std::vector<bool> small_fills_;
};

}  // namespace tenure::cuda
