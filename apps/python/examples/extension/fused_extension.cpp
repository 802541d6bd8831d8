/// A Python extension that works on PyTorch tensors on a side stream. It needs neither PyTorch's
/// headers nor `record_stream`.
#include <Python.h>

#include <array>
#include <exception>
#include <memory>

#include "tenure/python.hpp"

namespace {

namespace py = tenure::python;

constexpr const char* source = R"(
extern "C" __global__ void bias_gelu(float* out, const float* x, const float* bias,
                                     long long size, long long columns) {
  const long long i = blockIdx.x * 256LL + threadIdx.x;
  if (i >= size) return;
  const float v = x[i] + bias[i % columns];
  out[i] = 0.5f * v * (1.0f + erff(v * 0.70710678f));
})";

struct Gpu {
  tenure::Device device = tenure::Device::cuda(0);
  tenure::Stream side = device.create_stream();
  tenure::Kernel kernel =
      tenure::compile(tenure::Source::cuda(source), {.target = device})
          .kernel<void(float*, const float*, const float*, long long, long long)>("bias_gelu");
};

const Gpu& the_gpu() {
  static const Gpu gpu;
  return gpu;
}

/// gelu(x + bias), in memory from the caller's allocator.
PyObject* bias_gelu(PyObject* arguments) {
  PyObject* x_object = nullptr;
  PyObject* bias_object = nullptr;
  if (PyArg_ParseTuple(arguments, "OO", &x_object, &bias_object) == 0) return nullptr;
  const Gpu& gpu = the_gpu();

  const tenure::Tensor x = py::to_tensor(x_object);
  const tenure::Tensor bias = py::to_tensor(bias_object);
  x.expect({.dtype = tenure::dtype::float32, .shape = {{-1, -1}}, .name = "x"});
  bias.expect({.dtype = tenure::dtype::float32, .shape = x.shape()[1], .name = "bias"});

  std::unique_ptr<PyObject, void (*)(PyObject*)> result(py::empty_like(x_object), Py_DecRef);
  if (x.size() == 0) return result.release();
  const tenure::Tensor out = py::to_tensor(result.get());
  const tenure::Stream current = py::current_stream(x_object);
  py::without_gil([&] {
    gpu.side.launch(gpu.kernel, {.grid = (x.size() + 255) / 256, .block = 256}, out,
                    gpu.side.contiguous(x), gpu.side.contiguous(bias), x.size(), x.shape()[1]);
    current.wait(gpu.side);
  });
  return result.release();
}

/// A row-major transpose, in Tenure's memory, which the caller's library then holds.
PyObject* transposed(PyObject* x_object) {
  const tenure::Stream& side = the_gpu().side;
  const tenure::Tensor view = py::to_tensor(x_object).permute({1, 0});
  return py::from_tensor(py::without_gil([&] { return side.contiguous(view); }), x_object);
}

template <PyObject* (*Function)(PyObject*)>
PyObject* guarded(PyObject* /*module*/, PyObject* arguments) try {
  return Function(arguments);
} catch (const py::PythonError& error) {
  error.restore();
  return nullptr;
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

std::array<PyMethodDef, 3> functions{{{"bias_gelu", guarded<bias_gelu>, METH_VARARGS, nullptr},
                                      {"transposed", guarded<transposed>, METH_O, nullptr}}};

}  // namespace

PyMODINIT_FUNC PyInit_fused_extension() {
  static PyModuleDef module{PyModuleDef_HEAD_INIT,
                            "fused_extension",
                            nullptr,
                            -1,
                            functions.data(),
                            nullptr,
                            nullptr,
                            nullptr,
                            nullptr};
  return PyModule_Create(&module);
}
