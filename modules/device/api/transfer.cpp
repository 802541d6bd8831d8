/// Copies and fills: by a copy engine where one can do it, else by a kernel or a host call.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"
#include "modules/support/walk.hpp"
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
  /// The size of the elements alone, rounded up.
  std::size_t size;
  /// The elements are row-major with no gaps, and fill a whole number of bytes.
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
  if (to.memory.read_only)
    throw UsageError(text("{}: the destination is read-only; use writable memory", operation));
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

/// Submits `operation` with those accesses whose owner is not null.
void submit(Sink& sink, decltype(Command::operation) operation, std::array<Access, 3> accesses) {
  const auto rest = std::ranges::remove(accesses, nullptr, &Access::owner);
  sink.submit({operation, {accesses.begin(), rest.begin()}});
}

/// Submits a command that only keeps the handles alive. Any of them may be empty.
void submit_nothing(Sink& sink, const Handle& to, const Handle& from, const Handle& retain) {
  constexpr detail::Extent none{.mode = Mode::none};
  submit(sink, Nothing{}, {{{to.owner(), none}, {from.owner(), none}, {retain.owner(), none}}});
}

/// The driver reads ordinary host memory as soon as it is asked to copy from it, not in the
/// stream's order. So this first waits for earlier work that may write `memory` on the host.
void await_host_writes(Stream& stream, const Handle& memory) {
  if (!HostCall::any_on_gpu() && detail::stamps_of(*memory.owner()).known_ready()) return;
  wait_until_ready(memory);
  if (!HostCall::any_on_gpu()) return;
  // Any host call may come before the copy, by way of events, and need not name the memory.
  const Handle position = own(0);
  retain(stream, position);
  wait_until_unused(position);
}

/// Waits for the stream's work, and for the producers of `uses`, any of which may be null.
void await_earlier_work(Stream& stream, std::span<Owner* const> uses) {
  const std::shared_ptr<detail::Progress>& timeline = progress_of(stream);
  if (detail::Track::of(stream).exposed() || !timeline->idle()) {
    const DeferralScope only_waits;
    detail::Track::of(stream).lock_and_flush();
    if (!stream.done()) stream.synchronize();
  }
  for (Owner* use : uses) {
    if (use == nullptr || detail::stamps_of(*use).known_ready()) continue;
    for (const detail::Point& producer : detail::stamps_of(*use).unfinished_producers()) {
      if (producer.timeline != timeline) detail::await({producer});
    }
  }
  // The driver does not report failed host work or an interrupted collective, so check for both.
  timeline->require_success(timeline->submitted());
  if (detail::any_interruption) detail::throw_interruption(&stream);
}

/// Copies one contiguous range of bytes with a copy engine.
void copy_run(Sink& sink, Copy run, const Handle& to, const Handle& from, Place target,
              Place source, const Handle& retain) {
  if (!sink.device().is_host()) {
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
  if (Stream* stream = run.blocks || run.reads_at_once ? running_stream(sink) : nullptr) {
    if (run.reads_at_once) await_host_writes(*stream, from);
    if (run.waits_in_driver()) {
      await_earlier_work(*stream, std::array{to.owner(), from.owner(), retain.owner()});
    } else {
      stream->make_room_to_stage(run.bytes, Copy::most_staged_by_driver);
      // The copy ends soon after the work before it, which must have a fence of its own.
      stream->count_staged(run.bytes);
      detail::Track::of(*stream).request(detail::Track::fence_first);
    }
  }
  submit(sink, run,
         {{{to.owner(), detail::extent_at(run.to, run.bytes, Mode::writes)},
           {from.owner(), detail::extent_at(run.from, run.bytes, Mode::reads)},
           {retain.owner()}}});
}

void walk_on_host(Sink& sink, Walk walk, std::span<const std::byte> value, const Group& uses) {
  call(
      sink,
      [walk = std::move(walk), kept = std::vector(value.begin(), value.end())] { walk.run(kept); },
      uses);
}

void walk_on_device(Sink& sink, const Walk& walk, std::span<const std::byte> value,
                    std::vector<Retained> retained, const Handle& retain) {
  std::vector<StridedCopy::Axis> axes;
  axes.reserve(walk.axes().size());
  for (const Walk::Axis axis : walk.axes()) axes.push_back({axis.extent, axis.to, axis.from});
  if (retain) retained.push_back({.handle = retain, .place = {}});
  cuda_copier.get<Copier>()->submit(sink, {.to = walk.to(),
                                           .from = walk.from(),
                                           .value = value,
                                           .unit_bits = walk.unit_bits(),
                                           .axes = axes,
                                           .retained = retained});
}

/// Describes the elements that a copy or fill visits. `from` is null for a fill.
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

bool has_gaps(const Tensor& tensor) {
  return static_cast<std::size_t>(tensor.size() * tensor.dtype().storage_bits()) <
         8 * tensor.layout().span_bytes();
}

/// Makes a strided copy with one side that the device's kernels cannot reach. If that side has gaps
/// and the host can reach it, the host packs or unpacks it in pinned memory. Otherwise a copy
/// engine moves its whole span to or from a temporary on the device.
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
  const tenure::Stream stream = Handles::wrap(Ref<Stream>::share(*queue));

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
    copy(sink, Region(stage).span("copy"), Region(from).span("copy"), {});
    copy(sink, to, stage, retain);
  } else {
    copy(sink, stage, from, {});
    copy(sink, Region(to).span("copy"), Region(stage).span("copy"), retain);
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
  } else if (!sink.device().is_host() && device.can_reach(to.place()) &&
             device.can_reach(from.place())) {
    walk_on_device(
        sink, walk, {},
        {detail::retained_tensor(to, Mode::writes), detail::retained_tensor(from, Mode::reads)},
        retain);
  } else if (to.place().host_can_reach() && from.place().host_can_reach()) {
    walk_on_host(sink, std::move(walk), {}, {writes(to), reads(from), retain});
    // The driver's own copies have finished with pageable memory when they return, and later
    // copies rely on that. So this copy must finish before it returns, too.
    if (!sink.device().is_host() &&
        (to.place().space == Space::host || from.place().space == Space::host)) {
      wait_until_unused(to);
    }
  } else {
    copy_in_stages(sink, to, from, retain);
  }
}

/// Returns the shortest prefix of `value` that repeats throughout and whose size is a power of two,
/// or else all of `value`.
std::span<const std::byte> period_of(std::span<const std::byte> value) {
  for (std::size_t width = 1; width < value.size() && value.size() % width == 0; width *= 2) {
    if (std::ranges::equal(value.subspan(width), value.first(value.size() - width))) {
      return value.first(width);
    }
  }
  return value;
}

}  // namespace

Buffer Region::span(const char* operation) const {
  if (buffer != nullptr ? !*buffer : !*tensor) throw UsageError(support::empty_handle(operation));
  if (buffer != nullptr) return *buffer;
  return {*tensor,
          static_cast<std::byte*>(tensor->data()) + tensor->layout().lowest_byte(),
          tensor->layout().span_bytes(),
          {.place = tensor->place(), .read_only = tensor->is_read_only()}};
}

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
  if (sink.device().is_host()) {
    require_reach(sink, target, "copy");
    require_reach(sink, source, "copy");
  }
  if (target.size == 0) {
    submit_nothing(sink, target.handle, source.handle, retain);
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
  if (value.empty()) throw UsageError("fill: the value has no bytes; give at least one");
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
  if (target.size == 0) return submit_nothing(sink, target.handle, {}, retain);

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
    return submit(
        sink, Fill{target.data, pattern, width, target.size / width},
        {{{target.handle.owner(), detail::extent_at(target.data, target.size, Mode::writes)},
          {retain.owner()}}});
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
  if (sink.device().is_host()) {
    const Handle written =
        to.tensor != nullptr ? Handle(writes(*to.tensor)) : Handle(writes(*to.buffer));
    return walk_on_host(sink, std::move(walk), value, {written, retain});
  }
  const Retained written = to.tensor != nullptr
                               ? detail::retained_tensor(*to.tensor, Mode::writes)
                               : Retained{.handle = *to.buffer,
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
