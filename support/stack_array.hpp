#pragma once

#include <array>
#include <cstddef>
#include <memory>

namespace tenure::support {

/// Uninitialised room for `size` values, on the stack if there are at most `Usual`.
template <class T, std::size_t Usual>
class StackArray {
 public:
  explicit StackArray(std::size_t size) {
    if (size > Usual) [[unlikely]]
      heap_ = std::make_unique<T[]>(size);
  }

  T* data() noexcept { return heap_ ? heap_.get() : stack_.data(); }

 private:
  std::array<T, Usual> stack_;
  std::unique_ptr<T[]> heap_;
};

}  // namespace tenure::support
