/// All that Tenure assumes about PyTorch's C++ side, and the checks of those assumptions. A launch
/// goes there directly, because through Python these steps cost as much as the launch. Part of
/// <tenure/python.hpp>.
///
/// An adapter that is compiled against PyTorch would need a compiler on the user's machine, and the
/// stable AOTI shim has no negative bit, deleter, `record_stream` or version. If a check fails,
/// launches go the way of `to_tensor`, which holds the storage and uses only public calls.
#pragma once

#include "tenure/python/interpreter.hpp"

namespace tenure::python::detail::torch {

/// An `at::Tensor`, which is one pointer.
struct NativeTensor {
  void* implementation;
};

/// A `c10::Stream`, whose fields only PyTorch reads.
struct NativeStream {
  std::array<std::uint64_t, 2> words;
};

/// The start of a `c10::StorageImpl`.
struct NativeStorage {
  const void* virtual_table;
  std::uint64_t reference_counts;
  const std::byte* data;
  const void* deleter;
  const void* deleter_argument;
  std::uint64_t device;
  std::size_t bytes;
};

/// Functions are found by their mangled names, which spell their parameters' types. Fields are
/// compared with what PyTorch's Python API says of them.
class Internals {
 public:
  /// Checks the assumptions on `tensor` and its `storage`. Returns what is not as expected, or
  /// null.
  const char* check(PyObject* tensor, PyObject* storage) {
    PyObject* module = loaded_module("torch");
    if (!find_functions(get(module, "_C").get())) return "C++ functions";
    if (!find_word(tensor, tensor_word_) ||
        *storage_of(this->tensor(tensor)) != PyLong_AsVoidPtr(get(storage, "_cdata").get())) {
      return "layout of a tensor";
    }
    constexpr std::size_t size = 77;
    const Object probe = invoke_method(module, "UntypedStorage", to_object(size).get());
    if (!find_word(probe.get(), storage_word_)) return "layout of a storage";
    const NativeStorage fields = fields_of(probe.get());
    const void* data = PyLong_AsVoidPtr(invoke_method(probe.get(), "data_ptr").get());
    Dl_info code{};
    const bool is_expected = fields.data == data && fields.deleter_argument == data &&
                             fields.bytes == size && dladdr(fields.deleter, &code) != 0;
    return is_expected ? nullptr : "layout of a storage";
  }

  [[nodiscard]] const NativeTensor& tensor(PyObject* object) const noexcept {
    return *reinterpret_cast<const NativeTensor*>(word_of(object, tensor_word_));
  }
  /// As `tensor.untyped_storage()`, for a tensor that has a storage.
  [[nodiscard]] Object storage(const NativeTensor& tensor) const {
    return checked(wrap_storage_(storage_of(tensor)));
  }
  /// A copy, since the fields are not Tenure's to alias.
  [[nodiscard]] NativeStorage fields_of(PyObject* object) const noexcept {
    NativeStorage fields{};
    std::memcpy(&fields, *word_of(object, storage_word_), sizeof fields);
    return fields;
  }

  /// Empty if PyTorch has no CUDA, or does not give the same handle back.
  [[nodiscard]] std::optional<NativeStream> stream(void* handle, int ordinal) const {
    if (record_stream == nullptr) return {};
    const NativeStream wrapped = wrap_stream_(handle, static_cast<signed char>(ordinal));
    return handle_of_(&wrapped) == handle ? std::optional(wrapped) : std::nullopt;
  }

  /// Null before PyTorch 2.10. It throws if DLPack cannot describe the tensor.
  void (*describe)(const NativeTensor&, DLTensor*) = nullptr;
  bool (*is_neg)(const NativeTensor&) = nullptr;
  bool (*is_conj)(const NativeTensor&) = nullptr;
  bool (*is_inference)(const NativeTensor&) = nullptr;
  void (*bump_version)(const NativeTensor&) = nullptr;
  /// Null if PyTorch has no CUDA.
  void (*record_stream)(const NativeTensor&, NativeStream) = nullptr;

 private:
  static void* const* word_of(PyObject* object, std::size_t index) noexcept {
    return reinterpret_cast<void* const*>(object + 1) + index;
  }

  /// A `c10::TensorImpl` begins with its virtual table, its reference counts and its storage.
  static void* const* storage_of(const NativeTensor& tensor) noexcept {
    return static_cast<void* const*>(tensor.implementation) + 2;
  }

  /// Finds the C++ object in a Python one. Older versions have a flag before the pointer.
  static bool find_word(PyObject* object, std::size_t& index) {
    const void* wanted = PyLong_AsVoidPtr(get(object, "_cdata").get());
    index = *word_of(object, 0) == wanted ? 0 : 1;
    return *word_of(object, index) == wanted;
  }

  bool find_functions(PyObject* native) {
    const Object path = checked(PyUnicode_EncodeFSDefault(get(native, "__file__").get()));
    // The search covers the libraries that the module links.
    void* library = dlopen(PyBytes_AsString(path.get()), RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [library]<class Function>(Function*& function, const char* symbol) {
      function = reinterpret_cast<Function*>(dlsym(library, symbol));
      return function != nullptr;
    };
    const bool has_cuda = attribute(native, "_cuda_getCurrentRawStream") != nullptr;
    if (library == nullptr) return false;
    find(describe, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor");
    return find(wrap_storage_, "_ZN5torch14createPyObjectERKN3c107StorageE") &&
           find(is_neg, "_ZN2at6native6is_negERKNS_6TensorE") &&
           find(is_conj, "_ZN2at6native7is_conjERKNS_6TensorE") &&
           find(is_inference, "_ZN2at6native12is_inferenceERKNS_6TensorE") &&
           find(bump_version, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE") &&
           (!has_cuda ||
            (find(record_stream, "_ZN2at6native18record_stream_cudaERNS_6TensorEN3c106StreamE") &&
             find(wrap_stream_, "_ZN3c104cuda21getStreamFromExternalEP11CUstream_sta") &&
             find(handle_of_, "_ZNK3c104cuda10CUDAStream6streamEv")));
  }

  /// Where the pointer to the C++ object is, in words after Python's header.
  std::size_t tensor_word_ = 0;
  std::size_t storage_word_ = 0;
  PyObject* (*wrap_storage_)(void* const*) = nullptr;
  NativeStream (*wrap_stream_)(void*, signed char) = nullptr;
  void* (*handle_of_)(const NativeStream*) = nullptr;
};

}  // namespace tenure::python::detail::torch
