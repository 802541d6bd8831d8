module;
#include <cuda.h>

#include <array>
#include <bit>
#include <cstddef>

#include "modules/support/text.hpp"
module tenure_cuda.backend;

namespace tenure::cuda {
namespace {

bool is_floating(DType type) {
  return type == dtype::float16 || type == dtype::bfloat16 || type == dtype::float32 ||
         type == dtype::float64;
}

/// The element type matters only to reductions and to NaN fill. So a type that the driver lacks
/// moves as an unsigned integer of the same width.
CUtensorMapDataType type_of(DType type) {
  if (type == dtype::float16) return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  if (type == dtype::bfloat16) return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  if (type == dtype::float32) return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  if (type == dtype::float64) return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
  if (type == dtype::int32) return CU_TENSOR_MAP_DATA_TYPE_INT32;
  if (type == dtype::int64) return CU_TENSOR_MAP_DATA_TYPE_INT64;
  constexpr std::array by_width{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  return by_width.at(std::countr_zero(static_cast<unsigned>(type.storage_bits() / 8)));
}

CUtensorMapSwizzle swizzle_of(int bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

CUtensorMapL2promotion promotion_of(int bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_L2_PROMOTION_NONE;
  if (bytes == 64) return CU_TENSOR_MAP_L2_PROMOTION_L2_64B;
  return bytes == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
}

}  // namespace

Device::TensorMapBytes Device::encode(const Tensor& tensor, const TensorMapOptions& options) {
  if (options.fill_with_nan && !is_floating(tensor.dtype())) {
    throw UsageError(
        text("make a tensor map: fill_with_nan needs 16-, 32- or 64-bit floats, not {}",
             to_string(tensor.dtype())));
  }
  // The driver lists the last axis first, and leaves out its stride.
  const std::size_t rank = tensor.rank();
  std::array<cuuint64_t, 5> shape{};
  std::array<cuuint64_t, 5> strides{};
  std::array<cuuint32_t, 5> box{};
  std::array<cuuint32_t, 5> steps{};
  for (std::size_t i = 0; i < rank; ++i) {
    const std::size_t axis = rank - 1 - i;
    shape[i] = tensor.shape()[axis];
    // An axis of one element may have any stride, but the driver checks it all the same.
    strides[i] = shape[i] == 1 ? 16 : tensor.strides()[axis] * (tensor.dtype().storage_bits() / 8);
    box[i] = static_cast<cuuint32_t>(options.box[axis]);
    steps[i] = options.steps.empty() ? 1 : static_cast<cuuint32_t>(options.steps[axis]);
  }
  CUtensorMap map{};
  check(RelaxedScope(context.get())
            ->cuTensorMapEncodeTiled(
                &map, type_of(tensor.dtype()), static_cast<cuuint32_t>(rank), tensor.data(),
                shape.data(), &strides[1], box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle_of(options.swizzle_bytes), promotion_of(options.l2_fetch_bytes),
                options.fill_with_nan ? CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
                                      : CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "make a tensor map");
  // Drivers up to CUDA 13.1 set bit 85 for any tensor. On Blackwell it must be clear for one that
  // spans less than 128 KiB, or copies can read out of bounds. Hopper ignores the bit.
  if (properties().driver_version <= 13010 && tensor.layout().span_bytes() < 128 * 1024) {
    map.opaque[85 / 64] &= ~(cuuint64_t{1} << (85U % 64));
  }
  return std::bit_cast<TensorMapBytes>(map);
}

}  // namespace tenure::cuda
