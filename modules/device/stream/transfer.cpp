/// Copies and fills: by a copy engine where one can do it, else by a kernel or a host call.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "modules/device/stream/walk.hpp"
#include "modules/support/empty.hpp"
#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

using detail::Mode;
using support::Walk;

constinit ServiceLookup cuda_copier("copier.cuda");

/// What a buffer and a tensor have in common.
struct Bytes {
  const Handle& handle;
  std::byte* data;
  /// Of the elements alone, rounded up.
  std::size_t size;
  /// Row-major, with no gap and no part of a byte.
  bool plain;
  MemoryOptions memory;
};

template <class Memory>
Bytes bytes_of(const Memory& memory, std::size_t size, bool plain, const char* operation) {
  if (!memory) throw UsageError(support::empty_handle(operation));
  return {.handle = memory,
          .data = static_cast<std::byte*>(memory.data()),
          .size = size,
          .plain = plain,
          .memory = {.place = memory.place(), .read_only = memory.is_read_only()}};
}

Bytes bytes_of(Region region, const char* operation) {
  if (region.buffer != nullptr) {
    return bytes_of(*region.buffer, region.buffer->size(), true, operation);
  }
  const Tensor& tensor = *region.tensor;
  std::int64_t bits = 0;
  if (__builtin_mul_overflow(tensor.size(), tensor.dtype().storage_bits(), &bits)) {
    throw UsageError(text("{}: shape {} is too large", operation, to_string(tensor.shape())));
  }
  return bytes_of(tensor, (static_cast<std::size_t>(bits) + 7) / 8,
                  tensor.is_contiguous() && bits % 8 == 0, operation);
}

void require_writable(const Bytes& to, const char* operation) {
  if (to.memory.read_only) throw UsageError(text("{}: the destination is read-only", operation));
}

void require_reach(const Sink& sink, const Bytes& bytes, const char* operation) {
  if (bytes.size == 0 || sink.device().can_reach(bytes.memory.place)) return;
  throw UsageError(text("{}: {} cannot reach {} memory; use a stream of that device", operation,
                        to_string(sink.device().place()), to_string(bytes.memory.place)));
}

[[noreturn]] void refuse_overlap() {
  throw UsageError("copy: the destination overlaps the source; copy through a third buffer");
}

bool overlap(const void* a, const void* b, std::size_t bytes) noexcept {
  const auto first = reinterpret_cast<std::uintptr_t>(a);
  const auto second = reinterpret_cast<std::uintptr_t>(b);
  return first - second < bytes || second - first < bytes;
}

bool alike(const Tensor& a, const Tensor& b) noexcept {
  return a.dtype() == b.dtype() && a.shape() == b.shape();
}

bool is_host(const Sink& sink) { return sink.device().place().space == Space::host; }

/// Any of the handles may be empty.
void submit(Sink& sink, decltype(Command::operation) operation, const Handle& to,
            const Handle& from, const Handle& retain) {
  std::array<Owner*, 3> uses{to.owner(), from.owner(), retain.owner()};
  sink.submit({.operation = operation,
               .uses = {uses.begin(), std::remove(uses.begin(), uses.end(), nullptr)}});
}

/// One run of bytes, by a copy engine.
void copy_run(Sink& sink, Copy run, const Handle& to, const Handle& from, Place target,
              Place source, const Handle& retain) {
  if (!is_host(sink)) {
    const auto on_host = [](Place place) {
      return place.space == Space::host || place.space == Space::pinned;
    };
    run.reads_at_once = source.space == Space::host;
    run.blocks = target.space == Space::host || (on_host(target) && on_host(source));
    if (target.space == Space::cuda && source.space == Space::cuda &&
        !(sink.device().can_reach(target) && sink.device().can_reach(source))) {
      run.to_device = tenure::Device::of(target).native();
      run.from_device = tenure::Device::of(source).native();
    }
  }
  if (run.reads_at_once) detail::await_host_writes(sink, from);
  if (detail::waits_in_driver(run)) {
    detail::await_earlier_work(sink, std::array{to.owner(), from.owner(), retain.owner()});
  } else if (run.reads_at_once) {
    detail::make_room_in_driver(sink, run.bytes);
  }
  submit(sink, run, to, from, retain);
}

void walk_on_host(Sink& sink, Walk walk, std::span<const std::byte> value, const Group& uses) {
  call(
      sink,
      [walk = std::move(walk), kept = std::vector(value.begin(), value.end())] { walk.run(kept); },
      uses);
}

void walk_on_device(Sink& sink, const Walk& walk, std::span<const std::byte> value,
                    std::vector<Use> uses, const Handle& retain) {
  std::vector<StridedCopy::Axis> axes;
  axes.reserve(walk.axes().size());
  for (const Walk::Axis axis : walk.axes()) axes.push_back({axis.extent, axis.to, axis.from});
  if (retain) uses.push_back({.handle = retain, .place = {}});
  cuda_copier.get<Copier>()->submit(sink, {.to = walk.to(),
                                           .from = walk.from(),
                                           .value = value,
                                           .unit_bits = walk.unit_bits(),
                                           .axes = axes,
                                           .uses = uses});
}

/// `from` is null for a fill.
Walk walk_of(const Tensor& to, const Tensor* from) {
  std::vector<Walk::Axis> axes;
  axes.reserve(to.rank() + 1);
  for (std::size_t axis = 0; axis < to.rank(); ++axis) {
    axes.push_back(
        {to.shape()[axis], to.strides()[axis], from != nullptr ? from->strides()[axis] : 0});
  }
  return {to.data(), from != nullptr ? from->data() : nullptr, std::move(axes),
          to.dtype().storage_bits()};
}

/// From its lowest byte to its highest.
Buffer span_of(const Tensor& tensor) {
  return {tensor,
          static_cast<std::byte*>(tensor.data()) + tensor.layout().lowest_byte(),
          tensor.layout().span_bytes(),
          {.place = tensor.place(), .read_only = tensor.is_read_only()}};
}

bool has_gaps(const Tensor& tensor) {
  return static_cast<std::size_t>(tensor.size() * tensor.dtype().storage_bits()) <
         8 * tensor.layout().span_bytes();
}

/// For a side that kernels cannot reach. A copy engine moves its whole span if that is sound and
/// cheap. Otherwise the host packs or unpacks it in pinned memory.
void copy_in_stages(Sink& sink, const Tensor& to, const Tensor& from, const Handle& retain) {
  const bool reads = !sink.device().can_reach(from.place());
  const Tensor& far = reads ? from : to;
  const auto refuse = [&](const char* fix) {
    throw UsageError(
        text("copy: a kernel on {} must rearrange this, and cannot reach {} memory; {}",
             to_string(sink.device().place()), to_string(far.place()), fix));
  };
  auto* queue = dynamic_cast<Stream*>(&sink);
  if (queue == nullptr) refuse("in a graph use pinned memory, or capture the copy");
  const tenure::Stream stream = Access::handle(Ref<Stream>::share(*queue));

  Tensor stage;
  if (has_gaps(far) && far.place().host_can_reach()) {
    stage = stream.device().pinned_memory().empty(far.shape(), far.dtype());
    copy(sink, stage, from, {});
    copy(sink, to, stage, retain);
    return;
  }
  if (has_gaps(far) && !reads) refuse("use a stream of the destination's device");
  stage = stream.allocate(far.layout().span_bytes())
              .view(far.layout(), static_cast<std::size_t>(-far.layout().lowest_byte()));
  if (reads) {
    copy(sink, span_of(stage), span_of(from), {});
    copy(sink, to, stage, retain);
  } else {
    copy(sink, stage, from, {});
    copy(sink, span_of(to), span_of(stage), retain);
  }
}

void copy_strided(Sink& sink, const Tensor& to, const Tensor& from, const Handle& retain) {
  Walk walk = walk_of(to, &from);
  if (walk.may_write_twice()) {
    throw UsageError(text("copy: the destination, of shape {} with strides {}, overlaps itself",
                          to_string(to.shape()), to_string(to.strides())));
  }
  if (walk.may_overlap()) refuse_overlap();
  const Device& device = sink.device();
  if (walk.is_one_run()) {
    const auto bytes = static_cast<std::size_t>(walk.axes()[0].extent * (walk.unit_bits() / 8));
    copy_run(sink, {walk.to(), walk.from(), bytes}, to, from, to.place(), from.place(), retain);
  } else if (!is_host(sink) && device.can_reach(to.place()) && device.can_reach(from.place())) {
    walk_on_device(sink, walk, {},
                   {detail::use_of(to, Mode::writes), detail::use_of(from, Mode::reads)}, retain);
  } else if (to.place().host_can_reach() && from.place().host_can_reach()) {
    walk_on_host(sink, std::move(walk), {}, {writes(to), reads(from), retain});
    // The driver's own copies are done with pageable memory when they return, and later ones rely
    // on that. So must this one be.
    if (!is_host(sink) && (to.place().space == Space::host || from.place().space == Space::host)) {
      wait_until_unused(to);
    }
  } else {
    copy_in_stages(sink, to, from, retain);
  }
}

/// The shortest power of two after which `value` repeats, or else all of it.
std::span<const std::byte> period_of(std::span<const std::byte> value) {
  for (std::size_t width = 1; width < value.size() && value.size() % width == 0; width *= 2) {
    if (std::ranges::equal(value.subspan(width), value.first(value.size() - width))) {
      return value.first(width);
    }
  }
  return value;
}

}  // namespace

void copy(Sink& sink, Region to, Region from, const Handle& retain) {
  const Bytes target = bytes_of(to, "copy");
  const Bytes source = bytes_of(from, "copy");
  require_writable(target, "copy");
  if (to.tensor != nullptr && from.tensor != nullptr && !alike(*to.tensor, *from.tensor)) {
    throw UsageError(text("copy: the destination is {} {}, but the source is {} {}",
                          to_string(to.tensor->dtype()), to_string(to.tensor->shape()),
                          to_string(from.tensor->dtype()), to_string(from.tensor->shape())));
  }
  if (target.size != source.size) {
    throw UsageError(text("copy: the destination is {} bytes, but the source is {} bytes",
                          target.size, source.size));
  }
  // A GPU's copy engines reach all memory, also what its kernels cannot.
  if (is_host(sink)) {
    require_reach(sink, target, "copy");
    require_reach(sink, source, "copy");
  }
  if (target.size == 0) {
    submit(sink, Nothing{}, target.handle, source.handle, retain);
  } else if (target.plain && source.plain) {
    if (overlap(target.data, source.data, target.size)) refuse_overlap();
    copy_run(sink, {target.data, source.data, target.size}, target.handle, source.handle,
             target.memory.place, source.memory.place, retain);
  } else {
    const Tensor& model = to.tensor != nullptr ? *to.tensor : *from.tensor;
    const auto tensor_of = [&](Region region) {
      return region.tensor != nullptr ? *region.tensor
                                      : region.buffer->view(model.shape(), model.dtype());
    };
    copy_strided(sink, tensor_of(to), tensor_of(from), retain);
  }
}

void fill(Sink& sink, Region to, std::span<const std::byte> value, DType dtype,
          const Handle& retain) {
  const Bytes target = bytes_of(to, "fill");
  require_writable(target, "fill");
  require_reach(sink, target, "fill");
  if (value.empty()) throw UsageError("fill: the value has no bytes");
  std::optional<detail::Number> converted;
  if (to.tensor != nullptr) {
    const DType wanted = to.tensor->dtype();
    if (dtype != wanted) converted = detail::convert(value, dtype, wanted);
    if (converted) {
      value = std::span(*converted).first(wanted.bits / 8);
      dtype = wanted;
    }
    if (dtype.bits != 0 ? dtype != wanted
                        : 8 * value.size() != static_cast<std::size_t>(wanted.storage_bits())) {
      throw UsageError(
          text("fill: the value is {} of {} bytes, but the tensor is {}, which it does not fit",
               to_string(dtype), value.size(), to_string(wanted)));
    }
  }
  if (target.size % value.size() != 0) {
    throw UsageError(
        text("fill: {} bytes are not a whole number of {}-byte values", target.size, value.size()));
  }
  if (target.size == 0) return submit(sink, Nothing{}, target.handle, {}, retain);

  const auto is_memset = [&](std::size_t width) {
    return target.plain && (width == 1 || width == 2 || width == 4) &&
           reinterpret_cast<std::uintptr_t>(target.data) % width == 0;
  };
  // With the shortest period, zero of any type is a plain memset.
  const std::span<const std::byte> period = period_of(value);
  const std::size_t width = period.size();
  if (is_memset(width) && (is_memset(value.size()) || value.size() > StridedCopy::largest_value ||
                           !sink.makes_lasting_node())) {
    std::uint32_t pattern = 0;
    std::memcpy(&pattern, period.data(), width);
    return submit(sink, Fill{target.data, pattern, width, target.size / width}, target.handle, {},
                  retain);
  }
  if (value.size() > StridedCopy::largest_value) {
    throw UsageError(
        text("fill: the value is {} bytes, but the limit is {}; copy from a broadcast "
             "tensor instead",
             value.size(), StridedCopy::largest_value));
  }
  const auto size = static_cast<std::int64_t>(value.size());
  Walk walk = to.tensor != nullptr
                  ? walk_of(*to.tensor, nullptr)
                  : Walk(target.data, nullptr,
                         {{static_cast<std::int64_t>(target.size) / size, 1, 0}}, 8 * size);
  if (is_host(sink)) {
    const Handle written =
        to.tensor != nullptr ? Handle(writes(*to.tensor)) : Handle(writes(*to.buffer));
    return walk_on_host(sink, std::move(walk), value, {written, retain});
  }
  const Use written = to.tensor != nullptr
                          ? detail::use_of(*to.tensor, Mode::writes)
                          : Use{.handle = *to.buffer,
                                .place = {},
                                .extent = detail::extent_of(*to.buffer, Mode::writes)};
  walk_on_device(sink, walk, value, {written}, retain);
}

void zero(Sink& sink, Region to, const Handle& retain) {
  const Bytes target = bytes_of(to, "fill");
  if (target.plain) {
    constexpr std::array<std::byte, 1> none{};
    return fill(sink, Buffer(target.handle, target.data, target.size, target.memory), none, {},
                retain);
  }
  const DType dtype = to.tensor->dtype();
  fill(sink, to, std::vector<std::byte>((dtype.storage_bits() + 7) / 8), dtype, retain);
}

}  // namespace tenure::backend
