/// Copies and fills.
module;
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <variant>

#include "support/text.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

struct Bytes {
  Owner* owner;
  std::byte* data;
  std::size_t size;
  MemoryOptions memory;
};

template <class Memory>
Bytes bytes_of(const Memory& memory, std::size_t size, const char* operation) {
  if (!memory) {
    throw UsageError(
        text("{}: the handle is empty; it was default-constructed or moved from", operation));
  }
  return {.owner = memory.owner(),
          .data = static_cast<std::byte*>(memory.data()),
          .size = size,
          .memory = {.place = memory.place(), .read_only = memory.is_read_only()}};
}

Bytes bytes_of(Region region, const char* operation) {
  if (region.buffer != nullptr) return bytes_of(*region.buffer, region.buffer->size(), operation);
  if (!region.tensor->is_contiguous())
    region.tensor->expect({.contiguous = true, .name = operation});
  return bytes_of(*region.tensor, region.tensor->layout().span_bytes(), operation);
}

void require_writable(const Bytes& to, const char* operation) {
  if (to.memory.read_only) throw UsageError(text("{}: the destination is read-only", operation));
}

void require_reach(const Sink& sink, const Bytes& bytes, const char* operation) {
  if (bytes.size == 0 || sink.device().can_reach(bytes.memory.place)) return;
  throw UsageError(text("{}: {} cannot reach {} memory; use a stream of that device", operation,
                        to_string(sink.device().place()), to_string(bytes.memory.place)));
}

}  // namespace

void copy(Sink& sink, Region to, Region from, const Handle& retain) {
  const Bytes target = bytes_of(to, "copy");
  const Bytes source = bytes_of(from, "copy");
  require_writable(target, "copy");
  if (to.tensor != nullptr && from.tensor != nullptr &&
      (to.tensor->dtype() != from.tensor->dtype() || to.tensor->shape() != from.tensor->shape())) {
    throw UsageError(text("copy: the destination is {} {}, but the source is {} {}",
                          to_string(to.tensor->dtype()), to_string(to.tensor->shape()),
                          to_string(from.tensor->dtype()), to_string(from.tensor->shape())));
  }
  if (target.size != source.size) {
    throw UsageError(text("copy: the destination is {} bytes, but the source is {} bytes",
                          target.size, source.size));
  }
  if (target.data < source.data + source.size && source.data < target.data + target.size) {
    throw UsageError("copy: the destination overlaps the source; copy through a third buffer");
  }
  // A GPU's copy engines reach all memory, also what its kernels cannot.
  if (sink.device().place().space == Space::host) {
    require_reach(sink, target, "copy");
    require_reach(sink, source, "copy");
  }
  const std::array<Owner*, 3> uses{target.owner, source.owner, retain.owner()};
  Command command{.operation = Nothing{}, .uses = std::span(uses).first(retain ? 3 : 2)};
  if (target.size != 0) command.operation = Copy{target.data, source.data, target.size};
  sink.submit(command);
}

void fill(Sink& sink, Region to, std::span<const std::byte> value, DType dtype,
          const Handle& retain) {
  const Bytes target = bytes_of(to, "fill");
  require_writable(target, "fill");
  require_reach(sink, target, "fill");
  if (to.tensor != nullptr) {
    const DType wanted = to.tensor->dtype();
    if (dtype.bits != 0 ? dtype != wanted
                        : 8 * value.size() != static_cast<std::size_t>(wanted.storage_bits())) {
      throw UsageError(text("fill: the value is {} of {} bytes, but the tensor is {}",
                            to_string(dtype), value.size(), to_string(wanted)));
    }
  }
  if (target.size % value.size() != 0) {
    throw UsageError(
        text("fill: {} bytes are not a whole number of {}-byte values", target.size, value.size()));
  }
  // The shortest pattern that repeats, so that zero of any type is a plain memset.
  std::size_t width = 1;
  while (width < value.size() &&
         (value.size() % width != 0 ||
          !std::ranges::equal(value.subspan(width), value.first(value.size() - width)))) {
    width *= 2;
  }
  if (width > 4 || value.size() % width != 0 ||
      reinterpret_cast<std::uintptr_t>(target.data) % width != 0) {
    throw UsageError(
        "fill: the value must repeat every 1, 2 or 4 bytes, and the memory be aligned");
  }
  std::uint32_t pattern = 0;
  std::memcpy(&pattern, value.data(), width);
  const std::array<Owner*, 2> uses{target.owner, retain.owner()};
  Command command{.operation = Nothing{}, .uses = std::span(uses).first(retain ? 2 : 1)};
  if (target.size != 0) command.operation = Fill{target.data, pattern, width, target.size / width};
  sink.submit(command);
}

}  // namespace tenure::backend
