/// Defines `tenure::Strided`. It needs no other header, under NVRTC, nvcc or a host compiler.
#pragma once

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define TENURE_ANYWHERE __host__ __device__
#else
#define TENURE_ANYWHERE
#endif

namespace tenure {

/// A tensor of any layout, as a kernel sees it. A parameter of this type takes the launch argument
/// `tenure::strided(tensor)`.
///
/// It is defined in `<tenure/strided.hpp>`, which needs no other header and works under NVRTC, nvcc
/// and host compilers.
///
/// ```cuda
/// extern "C" __global__ void negate(tenure::Strided<float, 2> t) {
///   const long long i = blockIdx.x * 256LL + threadIdx.x;
///   if (i < t.size()) t.flat(i) = -t.flat(i);
/// }
/// ```
///
/// A launch always checks the rank, through the argument's size. It checks the dtype and constness
/// too, if the kernel's parameter types are known. Inside the kernel, no index is checked.
template <class T, int Rank>
struct Strided {
  static_assert(Rank >= 0 && Rank <= 64, "the rank must be from 0 to 64");
  /// The element type. Tenure uses this name to recognise a `Strided` parameter.
  using strided_element = T;

  /// The address of the first element.
  T* data;
  /// The number of elements along each axis.
  long long shape[Rank];
  /// The distance between neighbours along each axis, in elements. It may be negative or zero.
  long long strides[Rank];

  /// Returns the number of elements. Throws nothing.
  [[nodiscard]] TENURE_ANYWHERE long long size() const {
    long long count = 1;
    for (int axis = 0; axis < Rank; ++axis) count *= shape[axis];
    return count;
  }

  /// Returns the element at one index for each axis, as in `t(row, column)`. Throws nothing.
  template <class... Index>
  TENURE_ANYWHERE T& operator()(Index... index) const {
    static_assert(sizeof...(Index) == Rank, "give one index for each axis");
    const long long at[] = {static_cast<long long>(index)...};
    long long offset = 0;
    for (int axis = 0; axis < Rank; ++axis) offset += at[axis] * strides[axis];
    return data[offset];
  }

  /// Returns the element at `position` in row-major order, which must be less than `size()`. Throws
  /// nothing.
  [[nodiscard]] TENURE_ANYWHERE T& flat(long long position) const {
    long long offset = 0;
    for (int axis = Rank - 1; axis > 0; --axis) {
      offset += position % shape[axis] * strides[axis];
      position /= shape[axis];
    }
    return data[offset + position * strides[0]];
  }
};

/// A tensor of rank zero, which is one element, as a kernel sees it.
template <class T>
struct Strided<T, 0> {
  /// The element type.
  using strided_element = T;

  /// The address of the element.
  T* data;

  /// Returns 1, the number of elements. Throws nothing.
  [[nodiscard]] TENURE_ANYWHERE long long size() const { return 1; }
  /// Returns the element. Throws nothing.
  TENURE_ANYWHERE T& operator()() const { return *data; }
  /// Returns the element, whatever the position. Throws nothing.
  [[nodiscard]] TENURE_ANYWHERE T& flat(long long /*position*/) const { return *data; }
};

}  // namespace tenure

#undef TENURE_ANYWHERE
