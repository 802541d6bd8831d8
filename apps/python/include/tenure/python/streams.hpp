/// Other libraries' streams, which DLPack names by number. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/gil.hpp"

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

/// The stream's handle, or zero for a host stream. Use it only for comparing, since this call does
/// not mark the stream as exposed.
inline std::uintptr_t number_of(const Stream& stream) {
  return reinterpret_cast<std::uintptr_t>(backend::Handles::get(stream, "use a stream").queue());
}

/// The id of the stream's capture, or zero if it is not being captured.
inline std::uint64_t capture_of(const Stream& stream) {
  return without_gil([&] { return backend::Handles::get(stream, "use a stream").capture_id(); });
}

/// The stream that may still be writing an import.
struct Writer {
  /// Zero if there is none.
  std::uintptr_t stream = 0;
  int ordinal = 0;

  bool operator==(const Writer&) const = default;
};

/// A stream that is never destroyed: a legacy default stream, or one of PyTorch's own.
struct LastingStream {
  Writer name;
  /// Empty until `lasting_stream` has borrowed the stream outside a capture.
  Stream stream;
  /// The `torch.cuda.Stream`, if PyTorch's `record_stream` may be given this stream. Else null.
  Object torch_object;
};

struct BorrowedStreams {
  BorrowedStreams() { (void)state(); }

  /// Null unless the stream is known to last. The result is valid until the GIL is next released.
  [[nodiscard]] LastingStream* find_lasting(Writer name) noexcept {
    for (LastingStream& known : lasting) {
      if (known.name == name) return &known;
    }
    return nullptr;
  }

  LastingStream& find_or_add_lasting(Writer name) {
    LastingStream* known = find_lasting(name);
    return known != nullptr ? *known : lasting.emplace_back(name);
  }

  std::array<Stream, 16> latest{};
  std::size_t next = 0;
  /// PyTorch has a fixed number of streams on each device.
  std::vector<LastingStream> lasting;
};

/// Borrows a stream by its number. It caches the latest streams, whose timelines are costly to
/// make. The driver is still asked each time, since a new stream may have a dead one's handle.
inline Stream borrow(const Device& device, std::uintptr_t number) {
  auto& known = the<BorrowedStreams>();
  // Asking about the legacy stream also shows whether it may be used now.
  if (const LastingStream* lasting = known.find_lasting({number, device.place().ordinal});
      lasting != nullptr && lasting->stream && number != legacy_stream &&
      lasting->stream.device() == device) {
    return lasting->stream;
  }
  auto* native = reinterpret_cast<void*>(number);  // NOLINT(performance-no-int-to-ptr)
  Stream stream = without_gil([&] { return Stream::borrow(device, native); });
  for (const Stream& kept : known.latest) {
    if (kept.owner() == stream.owner()) return stream;
  }
  return known.latest[known.next++ % known.latest.size()] = stream;
}

/// Whether borrowing its queue again would give this very stream. The driver does not identify a
/// queue during a capture.
inline bool is_identified(const Stream& stream) noexcept {
  const auto& queue = static_cast<const backend::Stream&>(*stream.owner());
  return queue.borrowed_id() != 0 || !queue.is_borrowed();
}

/// Borrows a stream that is never destroyed, and so need not be asked about again.
inline Stream lasting_stream(Writer name) {
  auto& known = the<BorrowedStreams>();
  if (const LastingStream* lasting = known.find_lasting(name);
      lasting != nullptr && lasting->stream)
    return lasting->stream;
  Stream stream = borrow(Device::cuda(name.ordinal), name.stream);
  if (is_identified(stream)) known.find_or_add_lasting(name).stream = stream;
  return stream;
}

/// A stream that producers are told to order in place of one of Tenure's own. Once another library
/// has a stream's handle, the stream cannot batch, and records an event after each command.
class Relay final : public Owner {
 public:
  explicit Relay(const Stream& stream) : Owner(kind(), Handle(stream)) {}

  /// The handle of the relay that `consumer` keeps, which the first call makes.
  static std::uintptr_t number_for(const Stream& consumer) {
    try {
      return consumer.native<std::uintptr_t>(kind().name());
    } catch (const UsageError&) {
      const Handle relay = make_owner<Relay>(consumer.device().create_stream());
      consumer.keep_alive(relay);
      return relay.native<std::uintptr_t>();
    }
  }

  void* native() override { return origin()->native(); }

 private:
  static Kind kind() {
    static const Kind kind("python.relay");
    return kind;
  }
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

/// Whether `producer` is being captured, so that `consumer` can follow it only by an edge of that
/// capture.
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

/// Makes other streams' first use wait for what `writer` has been given so far. If `writer` is
/// being captured, `consumer`, which may be empty, joins the capture instead.
inline void mark_ready(const Tensor& tensor, Writer writer, const Stream& consumer = {}) {
  const Stream producer = stream_behind(writer);
  const bool edge = consumer && writer.stream != legacy_stream && needs_edge(producer, consumer);
  without_gil([&] { edge ? consumer.wait(producer) : producer.mark_ready(tensor); });
}

/// A tensor of the elements of `tensor`, with another owner or place.
inline Tensor with_owner(const Tensor& tensor, Handle owner, Place place) {
  return {std::move(owner), tensor.data(), tensor.layout(),
          MemoryOptions{.place = place, .read_only = tensor.is_read_only()}};
}

}  // namespace tenure::python::detail
