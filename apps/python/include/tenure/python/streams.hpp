/// Other libraries' streams, which DLPack names by number. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/interpreter.hpp"

namespace tenure::python::detail {

/// The driver's names for the default streams, which are also DLPack's.
inline constexpr std::uintptr_t legacy_stream = 1;
inline constexpr std::uintptr_t per_thread_stream = 2;

inline std::uintptr_t number_of(void* stream) noexcept {
  return stream == nullptr ? legacy_stream : reinterpret_cast<std::uintptr_t>(stream);
}

inline bool has_streams(Place place) noexcept {
  return place.space == Space::cuda || place.space == Space::managed;
}

/// Zero for a host stream. Only for comparing: the stream is not exposed.
inline std::uintptr_t number_of(const Stream& stream) {
  return reinterpret_cast<std::uintptr_t>(backend::Handles::get(stream, "use a stream").queue());
}

/// Zero unless it is being captured.
inline std::uint64_t capture_of(const Stream& stream) {
  return without_gil([&] { return backend::Handles::get(stream, "use a stream").capture_id(); });
}

struct BorrowedStreams {
  BorrowedStreams() { (void)state(); }
  std::array<Stream, 16> streams{};
  std::size_t next = 0;
};

/// Keeps the latest streams' timelines, which are dear to make. The driver is still asked each
/// time, since a new stream may have a dead one's handle.
inline Stream borrow(const Device& device, std::uintptr_t number) {
  auto* native = reinterpret_cast<void*>(number);  // NOLINT(performance-no-int-to-ptr)
  Stream stream = without_gil([&] { return Stream::borrow(device, native); });
  auto& known = the<BorrowedStreams>();
  for (const Stream& kept : known.streams) {
    if (kept.owner() == stream.owner()) return stream;
  }
  return known.streams[known.next++ % known.streams.size()] = stream;
}

/// The stream that may still be writing an import.
struct Writer {
  /// Zero if there is none.
  std::uintptr_t stream = 0;
  int ordinal = 0;

  bool operator==(const Writer&) const = default;
};

/// A stream whose next work comes after all that `writer` has been given.
inline Stream stream_behind(Writer writer) {
  const Device device = Device::cuda(writer.ordinal);
  try {
    return borrow(device, writer.stream);
  } catch (const DeviceError& error) {
    // The legacy stream may not be touched while a blocking stream is being captured. The
    // per-thread stream may, and it waits for the legacy one.
    constexpr int capture_implicit = 906;
    if (writer.stream != legacy_stream || error.code() != capture_implicit) throw;
    return borrow(device, per_thread_stream);
  }
}

/// Whether `consumer` can follow `producer` only by an edge of the capture that that is in.
inline bool needs_edge(const Stream& producer, const Stream& consumer) {
  if (number_of(consumer) <= per_thread_stream || number_of(consumer) == number_of(producer) ||
      consumer.device() != producer.device()) {
    return false;
  }
  const std::uint64_t capture = capture_of(producer);
  if (capture == 0) return false;
  const std::uint64_t its_own = capture_of(consumer);
  return its_own == 0 || its_own == capture;
}

/// Makes other streams' first use wait for what `writer` has been given so far. If that is being
/// captured, `consumer`, which may be empty, is drawn into the capture instead.
inline void mark_ready(const Tensor& tensor, Writer writer, const Stream& consumer = {}) {
  const Stream producer = stream_behind(writer);
  const bool edge = consumer && writer.stream != legacy_stream && needs_edge(producer, consumer);
  without_gil([&] { edge ? consumer.wait(producer) : producer.mark_ready(tensor); });
}

/// The same elements, with another owner or place.
inline Tensor with_owner(const Tensor& tensor, Handle owner, Place place) {
  return {std::move(owner), tensor.data(), tensor.layout(),
          MemoryOptions{.place = place, .read_only = tensor.is_read_only()}};
}

}  // namespace tenure::python::detail
