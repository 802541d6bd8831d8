/// The depth at an address is the number of ranges that cover it. The depth changes only at the
/// ranges' boundaries, and the union is every address whose depth is above zero. So the boundaries
/// are kept in a balanced tree (a treap), in which each subtree knows its lowest depth and how many
/// bytes have that depth.
#include "modules/support/coverage.hpp"

#include <algorithm>
#include <cassert>
#include <limits>
#include <utility>

namespace tenure::support {
namespace {

/// An address, and whether ranges begin there. Ends sort first, which keeps touching ranges apart.
using Boundary = std::pair<std::uintptr_t, bool>;

/// Whether the range's address is unknown. The highest address counts as unknown too, since no
/// range could end after it.
bool is_unplaced(Coverage::Range range) {
  return range.address == 0 || range.address == std::numeric_limits<std::uintptr_t>::max();
}

Boundary begin_of(Coverage::Range range) { return {range.address, true}; }

Boundary end_of(Coverage::Range range) {
  const std::uintptr_t room = std::numeric_limits<std::uintptr_t>::max() - range.address;
  return {range.address + std::min<std::uintptr_t>(range.bytes, room), false};
}

/// A summary of consecutive boundaries. Depths are relative to the depth just before the first.
struct Run {
  std::uintptr_t first;
  std::uintptr_t last;
  std::ptrdiff_t final_depth;
  /// The lowest depth after any boundary, how often it is reached, and for how many bytes.
  std::ptrdiff_t lowest;
  std::size_t times_lowest;
  std::size_t bytes_lowest;
};

Run join(const Run& a, const Run& b) {
  const std::ptrdiff_t lowest = std::min(a.lowest, a.final_depth + b.lowest);
  Run both{a.first, b.last, a.final_depth + b.final_depth, lowest, 0, 0};
  const auto count = [&](std::ptrdiff_t depth, std::size_t times, std::size_t bytes) {
    if (depth != lowest) return;
    both.times_lowest += times;
    both.bytes_lowest += bytes;
  };
  count(a.lowest, a.times_lowest, a.bytes_lowest);
  count(a.final_depth, 0, b.first - a.last);
  count(a.final_depth + b.lowest, b.times_lowest, b.bytes_lowest);
  return both;
}

}  // namespace

struct Coverage::Node {
  using Tree = std::unique_ptr<Node>;

  /// Nodes of higher priority go nearer the root. Hashing the address makes the priorities as good
  /// as random.
  [[nodiscard]] std::uint64_t priority() const noexcept {
    constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;
    const std::uint64_t mixed = (2 * at.first + (at.second ? 1 : 0)) * odd;
    return (mixed ^ (mixed >> 32U)) * odd;
  }

  void summarise() noexcept {
    run = {at.first, at.first, change, change, 1, 0};
    if (below) run = join(below->run, run);
    if (above) run = join(run, above->run);
  }

  /// All of `low` comes before all of `high`.
  static Tree merge(Tree low, Tree high) noexcept {
    if (!low || !high) return low ? std::move(low) : std::move(high);
    if (low->priority() > high->priority()) {
      low->above = merge(std::move(low->above), std::move(high));
      low->summarise();
      return low;
    }
    high->below = merge(std::move(low), std::move(high->below));
    high->summarise();
    return high;
  }

  /// Adds `by` to the change of depth at `where`. It allocates only for a new boundary.
  static void adjust(Tree& tree, Boundary where, std::ptrdiff_t by) {
    if (!tree) tree = std::make_unique<Node>(Node{.at = where});
    if (where == tree->at) {
      tree->change += by;
      if (tree->change == 0) {
        tree = merge(std::move(tree->below), std::move(tree->above));
        return;
      }
    } else {
      const auto [toward, away] = where < tree->at ? std::pair(&Node::below, &Node::above)
                                                   : std::pair(&Node::above, &Node::below);
      Tree& child = (*tree).*toward;
      adjust(child, where, by);
      if (child && child->priority() > tree->priority()) {  // Rotates the child up.
        Tree top = std::move(child);
        child = std::move((*top).*away);
        tree->summarise();
        (*top).*away = std::exchange(tree, nullptr);
        tree = std::move(top);
      }
    }
    tree->summarise();
  }

  void copy_into(Tree& tree) const {
    if (below) below->copy_into(tree);
    adjust(tree, at, change);
    if (above) above->copy_into(tree);
  }

  Boundary at;
  std::ptrdiff_t change = 0;
  Tree below{};
  Tree above{};
  /// The summary of the whole subtree.
  Run run{};
};

Coverage::Coverage() noexcept = default;
Coverage::~Coverage() = default;

void Coverage::add(Range range) {
  if (range.bytes == 0) return;
  if (is_unplaced(range)) {
    unplaced_bytes_ += range.bytes;
    ++unplaced_pieces_;
    return;
  }
  Node::adjust(root_, begin_of(range), 1);
  try {
    Node::adjust(root_, end_of(range), -1);
  } catch (...) {
    Node::adjust(root_, begin_of(range), -1);
    throw;
  }
}

void Coverage::remove(Range range) noexcept {
  if (range.bytes == 0) return;
  if (is_unplaced(range)) {
    assert(unplaced_bytes_ >= range.bytes);
    unplaced_bytes_ -= range.bytes;
    --unplaced_pieces_;
    return;
  }
  Node::adjust(root_, begin_of(range), -1);
  Node::adjust(root_, end_of(range), 1);
  assert(!root_ || root_->run.lowest == 0);
}

void Coverage::add_all(const Coverage& other) {
  if (other.root_) other.root_->copy_into(root_);
  unplaced_bytes_ += other.unplaced_bytes_;
  unplaced_pieces_ += other.unplaced_pieces_;
}

std::size_t Coverage::bytes() const noexcept {
  return unplaced_bytes_ +
         (root_ ? root_->run.last - root_->run.first - root_->run.bytes_lowest : 0);
}

std::size_t Coverage::pieces() const noexcept {
  return unplaced_pieces_ + (root_ ? root_->run.times_lowest : 0);
}

}  // namespace tenure::support
