/// Decides when PyTorch's allocator can keep a tensor's memory for queued work, so that Tenure need
/// not hold the tensor. Part of <tenure/python.hpp>.
///
/// That allocator frees in stream order. If Tenure held the tensors on PyTorch's streams, a host
/// that runs ahead would keep every temporary. So there Tenure calls `record_stream` and holds
/// nothing. It makes that call at every launch, because a storage that is resized forgets its
/// streams, and nothing shows that it was resized.
#pragma once

#include "tenure/python/torch_table.hpp"

namespace tenure::python::detail::torch {

/// Finds the streams that `record_stream` may be given, and notes them in `BorrowedStreams`. That
/// call needs a stream that is never destroyed. PyTorch's own never are, but an `ExternalStream`
/// may be.
class RecordableStreams {
 public:
  /// `object` is any library's stream, which Tenure has borrowed as `stream`.
  void consider(PyObject* object, const Stream& stream) {
    const Library& torch = the<Library>();
    if (PyObject_IsInstance(object, get(torch.cuda.get(), "Stream").get()) != 1) return;
    const Writer name{number_of(stream), stream.device().place().ordinal};
    // An external stream's id is its handle. Another allocator may ignore `record_stream`.
    const Object backend = invoke_method(torch.cuda.get(), "get_allocator_backend");
    if (PyUnicode_CompareWithASCIIString(backend.get(), "native") != 0 ||
        PyLong_AsUnsignedLongLongMask(get(object, "stream_id").get()) == name.stream) {
      refused_ = stream;
    } else if (find(name) == nullptr) {
      the<BorrowedStreams>().find_or_add_lasting(name).torch_object.reset(Py_NewRef(object));
    }
  }

  /// PyTorch's object for `stream`, or null. `current` is PyTorch's current stream.
  PyObject* find(const Stream& stream, Writer name, Writer current) {
    if (PyObject* known = find(name)) return known;
    if (name != current || stream.owner() == refused_.owner()) return nullptr;
    const Object ordinal = to_object(static_cast<std::size_t>(name.ordinal));
    consider(invoke_method(the<Library>().cuda.get(), "current_stream", ordinal.get()).get(),
             stream);
    return find(name);
  }

 private:
  [[nodiscard]] static PyObject* find(Writer name) {
    const LastingStream* known = the<BorrowedStreams>().find_lasting(name);
    return known != nullptr ? known->torch_object.get() : nullptr;
  }

  /// The latest stream that was found not to last, so that a loop on that stream asks only once.
  Stream refused_;
};

/// The private pool of the graph that PyTorch is capturing. Its memory lasts as long as that graph.
/// Tenure must not hold that memory, because `reduce-overhead` refuses a pool whose memory
/// something else holds.
class GraphPool {
 public:
  /// `stream`, on the device `ordinal`, is in the capture with that id.
  bool has(const void* data, std::uint64_t capture, PyObject* stream, int ordinal) {
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    if (capture != capture_) {
      Object pool = pool_of_capture(stream, ordinal);
      pool_ = std::move(pool);
      segments_.clear();
      capture_ = capture;
    }
    if (!pool_) return false;
    if (find(segments_, address) == nullptr) segments_ = snapshot();
    const Segment* segment = find(segments_, address);
    return capture == capture_ && segment != nullptr && same(segment->pool, pool_);
  }

 private:
  struct Segment {
    std::uintptr_t address;
    std::size_t bytes;
    Object pool;
  };
  using Segments = std::vector<Segment>;

  static bool same(const Object& a, const Object& b) noexcept {
    return PyObject_RichCompareBool(a.get(), b.get(), Py_EQ) == 1;
  }

  static const Segment* find(const Segments& segments, std::uintptr_t address) noexcept {
    for (const Segment& segment : segments) {
      if (address - segment.address < segment.bytes) return &segment;
    }
    return nullptr;
  }

  static Segments snapshot() {
    const Object all = invoke_method(the<Library>().cuda.get(), "memory_snapshot");
    Segments segments;
    for (Py_ssize_t i = 0; i < PyList_Size(all.get()); ++i) {
      const auto field = [entry = PyList_GetItem(all.get(), i)](const char* name) {
        return checked(PyMapping_GetItemString(entry, name));
      };
      segments.push_back(
          {to_number(field("address")), to_number(field("total_size")), field("segment_pool_id")});
    }
    return segments;
  }

  /// The pool that an allocation on `stream` comes from now.
  static Object pool_for(PyObject* stream, int ordinal) {
    PyObject* cuda = the<Library>().cuda.get();
    const Object probe = invoke_method(cuda, "caching_allocator_alloc", to_object(1).get(),
                                       to_object(static_cast<std::size_t>(ordinal)).get(), stream);
    invoke_method(cuda, "caching_allocator_delete", probe.get());
    const Segments segments = snapshot();
    const Segment* segment = find(segments, to_number(probe));
    return Object(Py_NewRef(segment != nullptr ? segment->pool.get() : Py_None));
  }

  /// PyTorch does not say which pool a capture uses. But only a graph's pool serves the streams of
  /// a capture and not the default stream. Null if the capture is not PyTorch's.
  static Object pool_of_capture(PyObject* stream, int ordinal) {
    Object inside = pool_for(stream, ordinal);
    return same(inside, pool_for(to_object(0).get(), ordinal)) ? nullptr : std::move(inside);
  }

  std::uint64_t capture_ = 0;
  Object pool_;
  Segments segments_;
};

/// A tensor on a GPU that DLPack describes in full: it has no negative or conjugate bit.
struct Plain {
  std::byte* data;
  Layout layout;
  Object storage;
  /// The function that will free the storage's memory.
  const void* deleter;
};

/// Empty unless `object` is a plain tensor with elements, on the GPU `ordinal`.
inline std::optional<Plain> describe_plain(PyObject* object, int ordinal) {
  const Internals* internals = internals_of(object);
  if (internals == nullptr) return {};
  const NativeTensor& tensor = internals->tensor(object);
  DLTensor view;
  const auto release = [](DLManagedTensorVersioned* used) { call(used->deleter, used); };
  std::unique_ptr<DLManagedTensorVersioned, decltype(release)> exported;
  try {
    if (internals->describe != nullptr) {
      internals->describe(tensor, &view);
    } else {
      exported.reset(export_object(object));
      view = exported->dl_tensor;
    }
  } catch (const std::exception&) {
    return {};
  }
  if (view.device.device_type != kDLCUDA || view.device.device_id != ordinal ||
      view.data == nullptr || internals->is_neg(tensor) || internals->is_conj(tensor)) {
    return {};
  }
  const auto rank = static_cast<std::size_t>(view.ndim);
  std::optional<Plain> plain(std::in_place, static_cast<std::byte*>(view.data) + view.byte_offset,
                             Layout(std::span(view.shape, rank), std::span(view.strides, rank),
                                    {.code = static_cast<DType::Code>(view.dtype.code),
                                     .bits = view.dtype.bits,
                                     .lanes = view.dtype.lanes}));
  plain->storage = internals->storage(tensor);
  const NativeStorage storage = internals->fields_of(plain->storage.get());
  plain->deleter = storage.deleter;
  if (plain->layout.size() == 0 || !holds(storage.data, storage.bytes, plain->data, plain->layout))
    plain.reset();
  return plain;
}

/// For the race check, the owner of memory that PyTorch keeps. It does not hold the storage.
class Checked final : public AnchoredOwner {
 public:
  explicit Checked(const Plain& plain)
      : AnchoredOwner(checked_kind(), {}, plain.storage.get()),
        memory_{plain.data, plain.layout.span_bytes()} {}

  [[nodiscard]] MemoryRange memory_range() const noexcept override { return memory_; }

 private:
  static Kind checked_kind() {
    static const Kind kind("torch.argument");
    return kind;
  }

  MemoryRange memory_;
};

/// Whether `record_stream` heeds the tensor. It ignores memory that PyTorch only wraps, and memory
/// that has been sent to another process. Both have other deleters than the allocator's own.
inline bool is_recordable(const Plain& plain) {
  static const void* own_deleter = nullptr;
  if (own_deleter == nullptr &&
      is_true(invoke_method(the<Library>().native.get(), "_has_Standard_Deleter",
                            get(plain.storage.get(), "_cdata").get()))) {
    own_deleter = plain.deleter;
  }
  return own_deleter != nullptr && plain.deleter == own_deleter;
}

/// Tells PyTorch's allocator of the tensors that one enqueue on one stream uses.
class Allocator {
 public:
  /// `name` identifies `stream`, and `current` is PyTorch's current stream.
  Allocator(const Internals& internals, const Stream& stream, Writer name, Writer current)
      : internals_(internals),
        stream_(the<RecordableStreams>().find(stream, name, current)),
        ordinal_(name.ordinal),
        is_current_(name == current) {
    if (stream_ == nullptr) return;
    // PyTorch calls the legacy stream null.
    const bool is_legacy = name.stream == legacy_stream;
    backend::Stream& queue = backend::Handles::get(stream, "enqueue");
    native_ = internals.stream(is_legacy ? nullptr : queue.queue(), ordinal_);
    if (!is_legacy && tenure::detail::Track::of(queue).may_be_capturing())
      capture_ = capture_of(stream);
  }

  [[nodiscard]] bool is_capturing() const noexcept { return capture_ != 0; }

  /// Whether PyTorch can keep the memory of `object` for the work that is about to be queued. If
  /// so, the caller holds `object` until it has called `record`, and the storage until the work is
  /// queued.
  bool keep(PyObject* object, const Plain& plain) {
    if (!native_) return false;
    const bool kept = capture_ == 0
                          ? is_recordable(plain)
                          : (is_recordable(plain) || is_current_) &&
                                the<GraphPool>().has(plain.data, capture_, stream_, ordinal_);
    if (!kept) return false;
    if (count_ == unrecorded_.size()) without_gil([this] { record(); });
    unrecorded_[count_++] = internals_.tensor(object);
    return true;
  }

  [[nodiscard]] bool has_unrecorded() const noexcept { return count_ != 0; }

  /// Call it with the GIL released. The allocator's mutex may be held by a thread that waits for
  /// the device, and so for a host call that needs the GIL.
  void record() {
    for (const NativeTensor& tensor : std::span(unrecorded_).first(std::exchange(count_, 0))) {
      if (native_) internals_.record_stream(tensor, *native_);
    }
  }

 private:
  const Internals& internals_;
  PyObject* stream_;
  std::optional<NativeStream> native_;
  int ordinal_;
  bool is_current_;
  std::uint64_t capture_ = 0;
  std::array<NativeTensor, 16> unrecorded_{};
  std::size_t count_ = 0;
};

}  // namespace tenure::python::detail::torch
