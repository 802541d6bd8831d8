import ctypes
import math
import random
import struct
import weakref

import numpy as np
import pytest
from helpers import SIMULATED, download, eventually, framework, still, upload

import tenure

# The simulated driver knows these kernels by name.
SOURCE = """
#include <tenure/strided.hpp>
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    y[i] += a * x[i];
}
extern "C" __global__ void add_matrix(int* to, tenure::Strided<const int, 2> from) {
  for (int i = 0; i < from.size(); ++i) to[i] += from.flat(i);
}
"""


@pytest.fixture(scope="module")
def code(gpu):
    return tenure.compile(SOURCE, gpu)


@pytest.fixture
def saxpy(code):
    return code.kernel("saxpy", "float, const float*, float*, int")


@pytest.fixture
def stream(gpu):
    return gpu.create_stream()


@pytest.fixture
def x(gpu):
    return upload(gpu, np.arange(4, dtype="float32"))


@pytest.fixture
def y(gpu):
    return upload(gpu, np.zeros(4, "float32"))


def test_bare_numbers_follow_the_signature(stream, saxpy, x, y):
    stream.launch(saxpy, 2, (2, 1), 0.5, x, y, 4)
    stream.launch(saxpy, 1, 4, 2, x, y, 4, shared_bytes=16, priority=None)
    assert download(y).tolist() == [0, 2.5, 5, 7.5]


def test_sized_scalars_need_no_signature(stream, code, x, y):
    for a in (np.float32(1), ctypes.c_float(2), struct.pack("f", 4)):
        stream.launch(code.kernel("saxpy"), 1, 4, a, x, y, np.int32(4))
    assert download(y).tolist() == [0, 7, 14, 21]


def test_a_numpy_scalar_converts_where_a_plain_number_would(stream, saxpy, x, y):
    for a in (np.float64(0.5), np.int8(1), np.float16(2)):
        stream.launch(saxpy, 1, 4, a, x, y, np.int64(4))
    assert download(y).tolist() == [0, 3.5, 7, 10.5]


def test_a_bfloat16_scalar_is_taken_as_it_is_or_converted():
    value = framework("ml_dtypes").bfloat16(1.5)
    assert filled("bfloat16", value) == value.tobytes()
    assert filled("float32", value) == struct.pack("f", 1.5)


def test_an_empty_grid_runs_nothing(stream, saxpy, x, y):
    stream.launch(saxpy, 0, 4, 2, x, y, 4)
    with stream.capture() as capture:
        stream.launch(saxpy, (1, 0), 4, 2, x, y, 4)
    stream.launch(capture.graph.instantiate())
    stream.synchronize()
    assert download(y).tolist() == [0] * 4


def test_an_error_names_a_kernel_as_its_source_does_and_advises_python(real_gpu, stream, x):
    source = "namespace my { template <class T> __global__ void scale(T*, void (*)(int)) {} }"
    kernel = tenure.compile(source, real_gpu, names=["my::scale<float>"]).kernel("my::scale<float>")
    with pytest.raises(tenure.UsageError, match=r"^launch 'my::scale<float>': it takes 2"):
        stream.launch(kernel, 1, 1, x)
    with pytest.raises(tenure.UsageError, match=r"^launch 'my::scale<float>'.*stream\.contiguous"):
        stream.launch(kernel, 1, 1, x[::2], None)


def test_no_scalar_is_misread(stream, code, saxpy, x, y):
    plain = code.kernel("saxpy")
    sourceless = tenure.Code.from_bytes(bytes(code), stream.device).kernel("saxpy")
    for kernel, arguments, words in [
        (sourceless, (2.0, x, y, np.int32(4)), "argument 0: .*signature"),
        (sourceless, (np.float32(2), x, y, 4), "argument 3: .*signature"),
        (plain, (2.0, x, y, 4.5), "no integer"),
        (sourceless, (np.float64(2), x, y, np.int32(4)), "8 bytes.*4 bytes"),
        (plain, (np.float32(2), ctypes.c_void_p(x.address), y, np.int32(4)), "unmanaged"),
        (saxpy, (2.0, x, y, ctypes.c_float(4)), "float32.*int32"),
        (saxpy, (2.0, x, y, np.float32(4)), "no integer"),
        (saxpy, (2.0, x, y, np.int64(1 << 31)), "does not fit in int32"),
        (saxpy, (2.0, x, y, 4.0), "no integer"),
        (saxpy, (2.0, x, y, 1 << 31), "does not fit in int32"),
        (saxpy, (1e39, x, y, 4), "does not fit in float32"),
        (saxpy, (2j, x, y, 4), "complex"),
        (saxpy, (2.0, x.address, y, 4), "unmanaged"),
        (saxpy, (2.0, x.reinterpret("int32"), y, 4), "int32.*float32"),
        (saxpy, (2.0, x, y.as_read_only(), 4), "read-only"),
        (saxpy, (2.0, x[::2], y, 2), "not contiguous"),
        (saxpy, (2.0, np.zeros(4, "float32"), y, 4), "cannot reach"),
        (saxpy, (2.0, x, y), "4 arguments"),
    ]:
        with pytest.raises(tenure.UsageError, match=f"'saxpy'.*{words}"):
            stream.launch(kernel, 1, 4, *arguments)
    assert download(y).tolist() == [0] * 4


def test_a_malformed_call_is_a_type_error(stream, saxpy, x, y):
    for arguments, options in [
        ((saxpy, 1), {}),
        ((None, 1, 1), {}),
        ((saxpy, 1.5, 1, 2.0, x, y, 4), {}),
        ((saxpy, 1, 1, "2", x, y, 4), {}),
        ((saxpy, 1, 1, 2.0, x, y, 4), {"shared": 1}),
        ((saxpy, 1, 1, 2.0, x, y, 4), {"shared_bytes": -1}),
    ]:
        with pytest.raises(TypeError):
            stream.launch(*arguments, **options)


def test_a_strided_tensor_carries_its_layout(gpu, stream, code):
    array = np.arange(12, dtype="int32").reshape(3, 4)
    view, total = upload(gpu, array).permute(1, 0)[::-2], upload(gpu, np.zeros((2, 3), "int32"))
    stream.launch(code.kernel("add_matrix"), 1, 1, total, tenure.strided(view))
    stream.launch(code.kernel("add_matrix", "int*, Strided<const int, 2>"), 1, 1, total, view)
    np.testing.assert_array_equal(download(total), 2 * array.T[::-2])


def test_what_is_reached_by_address_is_retained_on_request(stream, driver, saxpy, x, y):
    extra = np.zeros(1)
    alive = weakref.ref(extra)
    with driver.holding(stream):
        addresses = tenure.unmanaged(x.address), tenure.address_of(y[::2])
        stream.launch(saxpy, 1, 4, 1, *addresses, 4, retain=[x, extra, saxpy])
        del extra
        assert still(lambda: alive() is not None)
    assert eventually(lambda: alive() is None)
    assert download(y).tolist() == [0, 1, 2, 3]


def filled(dtype, value):
    device = tenure.Device.host()
    tensor = device.empty(1, dtype)
    device.create_stream().fill(tensor, value)
    return np.from_dlpack(tensor.reinterpret("uint8")).tobytes()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_floats_round_as_numpys_do(dtype):
    rng = random.Random(0)
    numbers = [0.0, -0.0, -1.0, np.inf, np.nan, 2049.0, 2051.0, 65519.0, 2.0**-25, 1e-45, 5e-324]
    for number in numbers + [rng.uniform(-2, 2) * 2.0 ** rng.randint(-30, 14) for _ in range(100)]:
        assert filled(dtype, number) == np.array(number, dtype).tobytes(), number
    assert filled("bfloat16", 1.00390625 + 2**-20) == struct.pack("H", 0x3F81)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers_are_taken_up_to_their_limits(dtype):
    limits = np.iinfo(dtype)
    for number in (limits.min, limits.max):
        assert filled(dtype, number) == np.array(number, dtype).tobytes()
    for number in (limits.min - 1, limits.max + 1):
        with pytest.raises(tenure.UsageError, match="does not fit"):
            filled(dtype, number)


def test_compiling_needs_no_gpu_and_errors_carry_the_log():
    assert bytes(tenure.compile(SOURCE, "sm_90")).startswith(b"\x7fELF")
    with pytest.raises(tenure.CompileError, match=r"(?s)mine\.cu.*missing"):
        tenure.compile("__global__ void f() { missing(); }", "sm_90", filename="mine.cu")


def test_compile_options_take_effect():
    source = """
        #include "mine.h"
        #warning "look here"
        template <int N> __global__ void put(int* to) { *to = N + FROM_HEADER + FROM_OPTION; }
    """
    options = {"headers": {"mine.h": "#define FROM_HEADER 1"}, "defines": ["FROM_OPTION=2"]}
    code = tenure.compile(source, "sm_90", names=["put<3>"], standard="c++20", **options)
    assert b"_Z3putILi3EEvPi" in bytes(code)
    assert "look here" in code.log
    with pytest.raises(tenure.UsageError, match="max_registers"):
        tenure.compile(SOURCE, "sm_90", max_registers=1)
    with pytest.raises(TypeError):
        tenure.compile(SOURCE, "sm_90", defines="ONE")


def test_an_extension_takes_and_returns_tensors(gpu):
    extension = pytest.importorskip("fused_extension")
    x, bias = np.linspace(-2, 2, 12, dtype="float32").reshape(3, 4), np.ones(3, "float32")
    out = extension.bias_gelu(upload(gpu, x).permute(1, 0), upload(gpu, bias))
    gelu = np.vectorize(lambda v: v * (1 + math.erf(v / math.sqrt(2))) / 2)
    np.testing.assert_allclose(download(out), gelu(x.T + bias), atol=1e-6)
    np.testing.assert_array_equal(download(extension.transposed(upload(gpu, x))), x.T)
    with pytest.raises(RuntimeError, match=r"bias: expected shape \[4\]"):
        extension.bias_gelu(upload(gpu, x), upload(gpu, bias))
    with pytest.raises(TypeError, match="DLPack"):
        extension.transposed("x")


def test_events_order_and_time_streams(device):
    first, second = device.create_stream(), device.create_stream()
    start = first.record(timed=True)
    second.wait(start)
    second.wait(first)
    end = second.record(timed=True)
    end.synchronize()
    assert end.done()
    assert end.since(start) >= 0


@pytest.mark.skipif(not SIMULATED, reason="only the simulated driver can be made to fail")
def test_a_drivers_error_carries_its_code(gpu, driver):
    tenure.synchronize()
    with driver.current(), pytest.raises(tenure.DeviceError) as caught:
        driver.fail_call(1)
        gpu.create_stream()
    assert driver.fail_call(0) is not None
    assert caught.value.code != 0
    assert f"({caught.value.code})" in str(caught.value)
