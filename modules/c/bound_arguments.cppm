/// A list of C arguments as Tenure's own.
module;
#include <tenure/tenure.h>

#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <forward_list>
#include <span>
module tenure.c:bound_arguments;

import tenure.device;
import :pointer_table;

namespace tenure::c {

/// Holds what the arguments point at, and a handle to the memory of each raw pointer among them.
class BoundArguments {
 public:
  /// `kernel` is null for an invoked function.
  BoundArguments(const tenure_argument* arguments, std::size_t count,
                 const backend::Kernel* kernel);

  [[nodiscard]] std::span<const backend::Argument> all() const {
    return {bound_.data(), bound_.size()};
  }

 private:
  /// What a strided argument points at.
  struct Described {
    explicit Described(const Tensor& tensor) : of{tensor}, bound(of) {}

    detail::StridedOf of;
    detail::Bound<detail::StridedOf> bound;
  };

  // These fill in the last of `bound_`.
  void bind(const tenure_argument& argument, PointerTable::Reader& table);
  void bind_pointer(const void* pointer, PointerTable::Reader& table);
  void search(const tenure_struct& value, PointerTable::Reader& table);
  void retain(const Buffer& memory, detail::Mode mode);
  [[noreturn]] void refuse_pointer(const char* verb, const void* pointer, bool is_freed) const;

  const backend::Kernel* kernel_;
  boost::container::small_vector<backend::Argument, 16> bound_;
  boost::container::small_vector<Handle, 16> held_;
  /// In the order of the arguments, which their extents name.
  boost::container::small_vector<backend::Retained, 8> retained_;
  std::forward_list<Described> described_;
};

}  // namespace tenure::c
