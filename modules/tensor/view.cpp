/// A tensor's checks and views, and the host's access to its memory.
module;
#include <algorithm>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
module tenure.tensor;

namespace tenure {

void Tensor::check_memory() const {
  (void)checked("make a tensor with an owner");
  if (size() == 0) return;
  throw UsageError(
      text("make a tensor: data is null, but shape {} has elements", to_string(shape())));
}

void Tensor::note_adopted() const {
  if (size() == 0) return;
  detail::note_adopted(*owner(), detail::range_of(data_, layout_));
}

const Tensor& Tensor::expect(const Expectation& expected) const& {
  (void)checked("check a tensor");
  std::string faults;
  const auto fault = [&](const std::string& wanted, const std::string& found) {
    faults += text("{}expected {}, found {}", faults.empty() ? "" : "; ", wanted, found);
  };
  const auto fits = [](std::int64_t wanted, std::int64_t found) {
    return wanted == -1 || wanted == found;
  };
  if (expected.dtype && *expected.dtype != dtype()) {
    fault("dtype " + to_string(*expected.dtype), to_string(dtype()));
  }
  if (expected.shape && !std::ranges::equal(*expected.shape, shape(), fits)) {
    fault("shape " + to_string(*expected.shape), to_string(shape()));
  }
  if (expected.place && *expected.place != place()) {
    fault("memory on " + to_string(*expected.place), to_string(place()));
  }
  if (expected.contiguous && !is_contiguous()) {
    fault("contiguous elements", "strides " + to_string(strides()));
  }
  if (expected.writable && is_read_only()) fault("writable memory", "read-only");
  if (!faults.empty()) throw UsageError(text("{}: {}", expected.name, faults));
  return *this;
}

void Tensor::check_access(DType dtype, std::size_t alignment, bool writes, bool whole) const {
  if (detail::can_stand_for(dtype, layout_.dtype())) dtype = layout_.dtype();
  expect({.dtype = dtype, .contiguous = whole, .writable = writes, .name = "host access"});
  if (!place().host_can_reach()) {
    throw UsageError(
        text("host access: the tensor is on {}; copy it to host memory first", to_string(place())));
  }
  if (reinterpret_cast<std::uintptr_t>(data_) % alignment != 0) {
    throw UsageError(text("host access: the data is not aligned to {} bytes", alignment));
  }
  detail::prepare_host_access(place());
}

std::int64_t Tensor::offset_of(const Dims& index) const {
  const auto inside = [](std::int64_t at, std::int64_t extent) {
    return at >= -extent && at < extent;
  };
  if (!std::ranges::equal(index, shape(), inside)) {
    throw UsageError(
        text("host access: index {} is outside shape {}", to_string(index), to_string(shape())));
  }
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < rank(); ++axis) {
    offset += (index[axis] < 0 ? index[axis] + shape()[axis] : index[axis]) * strides()[axis];
  }
  return offset;
}

std::string to_string(const Tensor& tensor) {
  if (!tensor) return "an empty handle";
  return text("{} {} on {}{}", to_string(tensor.dtype()), to_string(tensor.shape()),
              to_string(tensor.place()),
              tensor.is_contiguous() ? "" : ", strides " + to_string(tensor.strides()));
}

}  // namespace tenure

namespace tenure::detail {
namespace {

/// Some GPUs, as under WSL, kill a process that touches managed memory while they are busy.
struct Exclusive {
  std::atomic<bool> any{false};
  Mutex<Lock::leaf> mutex;
  std::vector<const void*> domains;
};

Exclusive& exclusive() { return support::per_process<Exclusive>(); }

}  // namespace

constinit std::atomic<void (*)(Owner&, MemoryRange, bool)> host_access_check{nullptr};

void note_exclusive_managed_access(const void* domain) {
  const std::scoped_lock lock(exclusive().mutex);
  exclusive().domains.push_back(domain);
  exclusive().any = true;
}

void prepare_host_access(Place place) {
  // A host call or a release must not wait. Whoever queued it is responsible for its ordering.
  if (place.space != Space::managed || !exclusive().any || is_called_back() || inside_enqueue())
    return;
  std::unique_lock lock(exclusive().mutex);
  const std::vector<const void*> domains = exclusive().domains;
  lock.unlock();
  for (const void* domain : domains) await(unfinished_work(domain));
}

}  // namespace tenure::detail

namespace tenure {
namespace {

using std::int64_t;
using std::size_t;

size_t axis_in(const char* operation, int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) {
    throw UsageError(text("{}: axis {} is outside rank {}", operation, axis, rank));
  }
  return static_cast<size_t>(axis < 0 ? axis + count : axis);
}

Dims without(const Dims& dims, size_t axis) {
  Dims result = Dims::zeros(dims.size() - 1);
  for (size_t i = 0; i < result.size(); ++i) result[i] = dims[i < axis ? i : i + 1];
  return result;
}

Dims with(const Dims& dims, size_t axis, int64_t value) {
  Dims result = Dims::zeros(dims.size() + 1);
  for (size_t i = 0; i < dims.size(); ++i) result[i < axis ? i : i + 1] = dims[i];
  result[axis] = value;
  return result;
}

/// Fills in an extent of -1.
Dims resolve(Dims shape, const Layout& from) {
  const auto refuse = [&] {
    throw UsageError(text("reshape: shape {} does not hold the {} elements of shape {}",
                          to_string(shape), from.size(), to_string(from.shape())));
  };
  std::optional<size_t> open;
  int64_t known = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == -1 && !open) {
      open = axis;
    } else if (shape[axis] < 0 || __builtin_mul_overflow(known, shape[axis], &known)) {
      refuse();
    }
  }
  if (open ? known == 0 || from.size() % known != 0 : known != from.size()) refuse();
  if (open) shape[*open] = from.size() / known;
  return shape;
}

/// Returns the strides that view `from` as `shape`, or nothing if that needs a copy. The old axes
/// form runs that each step evenly through memory, and the new axes must divide those runs.
std::optional<Dims> strides_for(const Dims& shape, const Layout& from) {
  Dims strides = Dims::zeros(shape.size());
  size_t old_axis = from.shape().size();
  int64_t left = 1;  // Of the current run, in steps of `step`.
  int64_t step = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    while (left % shape[axis] != 0) {
      --old_axis;
      if (from.shape()[old_axis] == 1) continue;
      int64_t next = 0;
      if (left == 1) {
        step = from.strides()[old_axis];
      } else if (__builtin_mul_overflow(step, left, &next) || from.strides()[old_axis] != next) {
        return {};
      }
      left *= from.shape()[old_axis];
    }
    strides[axis] = step;
    left /= shape[axis];
    step = left > 1 ? step * shape[axis] : 1;
  }
  return strides;
}

void* advance(const char* operation, void* data, DType dtype, int64_t elements) {
  const int64_t bits = elements * dtype.storage_bits();
  if (bits % 8 != 0) {
    throw UsageError(text("{}: the view would begin inside a byte of packed {} elements", operation,
                          to_string(dtype)));
  }
  return static_cast<std::byte*>(data) + bits / 8;
}

}  // namespace

Tensor Tensor::derive(Layout&& layout) const { return {*this, data_, std::move(layout), options_}; }

Tensor Tensor::slice(int axis, std::optional<int64_t> begin, std::optional<int64_t> end,
                     int64_t step) const {
  (void)checked("slice");
  const size_t at = axis_in("slice", axis, rank());
  if (step == 0) throw UsageError("slice: the step is zero; use a positive or negative step");
  const int64_t extent = shape()[at];
  const int64_t before = step < 0 ? -1 : 0;
  const auto bound = [&](std::optional<int64_t> given, bool at_start) {
    if (!given) return at_start ? before : extent + before;
    return std::clamp(*given < 0 ? *given + extent : *given, before, extent + before);
  };
  const int64_t first = bound(begin, step > 0);
  const int64_t distance = bound(end, step < 0) - first;
  const bool any = step > 0 ? distance > 0 : distance < 0;
  const int64_t count = any ? (distance - (step > 0 ? 1 : -1)) / step + 1 : 0;
  const int64_t stride = strides()[at];

  Tensor view = *this;
  // With fewer than two elements these products could overflow, and they are not needed.
  const bool has_elements = any && size() != 0;
  view.layout_.set_axis(at, count, has_elements && count > 1 ? stride * step : stride);
  if (has_elements) view.data_ = advance("slice", data_, dtype(), first * stride);
  return view;
}

Tensor Tensor::select(int axis, int64_t index) const {
  (void)checked("select");
  const size_t at = axis_in("select", axis, rank());
  const int64_t extent = shape()[at];
  if (index < -extent || index >= extent) {
    throw UsageError(
        text("select: index {} is outside axis {} of shape {}", index, at, to_string(shape())));
  }
  const int64_t offset = size() == 0 ? 0 : (index < 0 ? index + extent : index) * strides()[at];
  return {*this, advance("select", data_, dtype(), offset),
          Layout(without(shape(), at), without(strides(), at), dtype()), options_};
}

Tensor Tensor::permute(const Dims& axes) const {
  (void)checked("permute");
  Dims new_shape = Dims::zeros(axes.size());
  Dims new_strides = new_shape;
  std::bitset<max_rank> seen;
  for (size_t i = 0; i < axes.size(); ++i) {
    const size_t from = axis_in("permute", axes[i], rank());
    seen.set(from);
    new_shape[i] = shape()[from];
    new_strides[i] = strides()[from];
  }
  if (axes.size() != rank() || seen.count() != rank()) {
    throw UsageError(text("permute: {} must name each of {} axes once", to_string(axes), rank()));
  }
  return derive(Layout(std::move(new_shape), std::move(new_strides), dtype()));
}

Tensor Tensor::reshape(const Dims& shape) const {
  (void)checked("reshape");
  Dims new_shape = resolve(shape, layout_);
  if (is_contiguous()) return derive(Layout(std::move(new_shape), dtype()));
  std::optional<Dims> new_strides = strides_for(new_shape, layout_);
  if (!new_strides) {
    throw UsageError(
        text("reshape: shape {} with strides {} cannot be viewed as {}; copy it with "
             "stream.contiguous(t)",
             to_string(this->shape()), to_string(strides()), to_string(new_shape)));
  }
  return derive(Layout(std::move(new_shape), std::move(*new_strides), dtype()));
}

Tensor Tensor::broadcast(const Dims& shape) const {
  (void)checked("broadcast");
  Dims new_strides = Dims::zeros(shape.size());
  bool fits = shape.size() >= rank();
  for (size_t from = 0; fits && from < rank(); ++from) {
    const size_t to = shape.size() - rank() + from;
    if (shape[to] == this->shape()[from]) new_strides[to] = strides()[from];
    fits = shape[to] == this->shape()[from] || this->shape()[from] == 1;
  }
  if (!fits) {
    throw UsageError(text("broadcast: shape {} does not stretch to {}", to_string(this->shape()),
                          to_string(shape)));
  }
  Tensor result = derive(Layout(shape, std::move(new_strides), dtype()));
  result.options_.read_only |= result.size() > size();
  return result;
}

Tensor Tensor::squeeze(std::optional<int> axis) const {
  (void)checked("squeeze");
  if (axis) {
    if (shape()[axis_in("squeeze", *axis, rank())] != 1) {
      throw UsageError(text("squeeze: axis {} of shape {} must have exactly one element", *axis,
                            to_string(shape())));
    }
    return select(*axis, 0);
  }
  Tensor result = *this;
  for (size_t at = rank(); at-- > 0;) {
    if (shape()[at] == 1) result = result.select(static_cast<int>(at), 0);
  }
  return result;
}

Tensor Tensor::unsqueeze(int axis) const {
  (void)checked("unsqueeze");
  const size_t at = axis_in("unsqueeze", axis, rank() + 1);
  int64_t stride = 1;
  if (at < rank() && __builtin_mul_overflow(shape()[at], strides()[at], &stride)) stride = 1;
  return derive(Layout(with(shape(), at, 1), with(strides(), at, stride), dtype()));
}

Tensor Tensor::reinterpret(DType dtype) const {
  (void)checked("reinterpret");
  const int64_t from = this->dtype().storage_bits();
  const int64_t to = dtype.storage_bits();
  if (from == to || to == 0) return derive(Layout(shape(), strides(), dtype));

  const auto refuse = [&](const char* cause) {
    throw UsageError(text("reinterpret: {} with shape {} and strides {} cannot be viewed as {}: {}",
                          to_string(this->dtype()), to_string(shape()), to_string(strides()),
                          to_string(dtype), cause));
  };
  const auto rescale = [&](int64_t& value, const char* cause) {
    if (__builtin_mul_overflow(value, from, &value) || value % to != 0) refuse(cause);
    value /= to;
  };
  if (rank() == 0) refuse("there is no last axis to resize");
  const size_t last = rank() - 1;
  if (size() != 0 && shape()[last] > 1 && strides()[last] != 1) refuse("the last axis has gaps");
  Dims new_shape = shape();
  Dims new_strides = strides();
  rescale(new_shape[last], "the last axis is not a whole number of new elements");
  new_strides[last] = 1;
  for (size_t axis = 0; axis < last; ++axis) {
    if (size() == 0 || shape()[axis] == 1) continue;
    rescale(new_strides[axis], "a stride is not a whole number of new elements");
  }
  return derive(Layout(std::move(new_shape), std::move(new_strides), dtype));
}

Tensor Tensor::as_read_only() const {
  (void)checked("view as read-only");
  Tensor result = *this;
  result.options_.read_only = true;
  return result;
}

}  // namespace tenure
