/// When PyTorch's allocator keeps memory for as long as work needs it, so that holding a tensor
/// would only hoard. Part of <tenure/python.hpp>.
#pragma once

#include "tenure/python/torch.hpp"

namespace tenure::python::detail::torch {

/// The streams that `record_stream` may be given: PyTorch's own, which it never destroys.
class LastingStreams {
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
      streams_.emplace_back(name, Object(Py_NewRef(object)));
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
  [[nodiscard]] PyObject* find(Writer name) const noexcept {
    for (const auto& [known, object] : streams_) {
      if (known == name) return object.get();
    }
    return nullptr;
  }

  /// PyTorch has a fixed number on each device.
  std::vector<std::pair<Writer, Object>> streams_;
  /// The latest that was found not to last, so that a loop on it asks only once.
  Stream refused_;
};

/// The private pool of the graph that PyTorch is capturing. Its memory lasts as long as that graph.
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

  /// PyTorch does not say which it is. But only a graph's pool serves the streams of a capture and
  /// not the default stream. Null if the capture is not PyTorch's.
  static Object pool_of_capture(PyObject* stream, int ordinal) {
    Object inside = pool_for(stream, ordinal);
    return same(inside, pool_for(to_object(0).get(), ordinal)) ? nullptr : std::move(inside);
  }

  std::uint64_t capture_ = 0;
  Object pool_;
  Segments segments_;
};

/// The storages that `record_stream` heeds. It ignores memory that PyTorch only wraps, and memory
/// that has been sent to another process.
class Recordable {
 public:
  Recordable() { Sending::install(the<Library>().storage.get()); }

  /// `data` is an address in `storage`.
  bool has(PyObject* storage, const void* data) {
    if (!is_true(invoke(the<Library>().resizable.get(), storage))) return false;
    // Asking at each launch would add 4% to its cost. Only a send changes an address's answer.
    const void*& known = unsent_[reinterpret_cast<std::uintptr_t>(data) / block % unsent_.size()];
    if (known == data) return true;
    if (!has_standard_deleter_ ||
        !is_true(invoke(has_standard_deleter_.get(), get(storage, "_cdata").get()))) {
      return false;
    }
    known = data;
    return true;
  }

 private:
  /// The allocator's unit, in bytes.
  static constexpr std::size_t block = 512;
  static constexpr char send_name[] = "_share_cuda_";

  static PyObject* send(PyObject* /*storage*/, PyObject* /*arguments*/, const Original& original) {
    Recordable& self = the<Recordable>();
    PyObject* result = original();
    self.unsent_ = {};
    return result;
  }
  using Sending = Wrapped<send_name, send>;

  /// Null in a build without CUDA.
  Object has_standard_deleter_ = attribute(the<Library>().native.get(), "_has_Standard_Deleter");
  /// Addresses that had the allocator's own deleter after the latest send. The size is a prime, so
  /// that large blocks spread out too.
  std::array<const void*, 4093> unsent_{};
};

/// One enqueue on one stream.
class Allocator {
 public:
  /// `name` is that of `stream`, and `current` is PyTorch's current stream.
  Allocator(const Stream& stream, Writer name, Writer current)
      : stream_(the<LastingStreams>().find(stream, name, current)),
        ordinal_(name.ordinal),
        is_current_(name == current),
        capture_(stream_ != nullptr && name.stream != legacy_stream ? capture_of(stream) : 0) {}

  [[nodiscard]] bool is_capturing() const noexcept { return capture_ != 0; }

  /// Has PyTorch keep the memory of `object` for the work that is about to be queued. False if it
  /// cannot. The caller holds the storage until the work is queued.
  bool keep(PyObject* object, PyObject* storage, const Tensor& tensor) const {
    if (stream_ == nullptr) return false;
    const Library& torch = the<Library>();
    const bool recordable = the<Recordable>().has(storage, tensor.data());
    const bool kept = capture_ == 0
                          ? recordable
                          : (recordable || is_current_) &&
                                the<GraphPool>().has(tensor.data(), capture_, stream_, ordinal_);
    if (kept) invoke(torch.record_stream.get(), object, stream_);
    return kept;
  }

 private:
  PyObject* stream_;
  int ordinal_;
  bool is_current_;
  std::uint64_t capture_;
};

}  // namespace tenure::python::detail::torch
