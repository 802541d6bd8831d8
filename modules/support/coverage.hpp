#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tenure::support {

/// A multiset of address ranges that always knows the size of their union. Adding or removing a
/// range takes logarithmic time, however the ranges overlap.
class Coverage {
 public:
  /// Address zero means that the address is unknown. Such a range is taken to overlap no other.
  struct Range {
    std::uintptr_t address = 0;
    std::size_t bytes = 0;
  };

  Coverage() noexcept;
  ~Coverage();

  /// Changes nothing if it throws.
  void add(Range range);
  /// `range` must have been added.
  void remove(Range range) noexcept;
  void add_all(const Coverage& other);

  [[nodiscard]] std::size_t bytes() const noexcept;
  /// How many parts the union has. Ranges that only touch are separate parts.
  [[nodiscard]] std::size_t pieces() const noexcept;

 private:
  struct Node;

  std::unique_ptr<Node> root_;
  std::size_t unplaced_bytes_ = 0;
  std::size_t unplaced_pieces_ = 0;
};

}  // namespace tenure::support
