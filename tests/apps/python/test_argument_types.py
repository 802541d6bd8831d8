import pickle

import numpy as np
import pytest
from helpers import download, framework, upload

import tenure

# The simulated driver knows these kernels by name.
SOURCE = """
struct Pair { int a, b; };
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  for (int i = 0; i < n; ++i) y[i] += a * x[i];
}
extern "C" __global__ void read_late(float4*, const char*) {}
extern "C" __global__ void set_condition(Pair, unsigned) {}
"""


def repickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module", params=["compiled", "kernel pickled", "code pickled", "linked"])
def kernel(request, gpu):
    if request.param == "linked":
        part = repickled(tenure.compile(SOURCE, "sm_75", format="ltoir"))
        return tenure.link([part], gpu).kernel
    code = tenure.compile(SOURCE, gpu)
    if request.param == "kernel pickled":
        return lambda name: repickled(code.kernel(name))
    return repickled(code).kernel if request.param == "code pickled" else code.kernel


@pytest.fixture
def x(gpu):
    return upload(gpu, np.ones(8, "float32"))


def test_wrong_types_are_refused_with_no_signature(gpu, kernel, x):
    stream = gpu.create_stream()
    for name, arguments, words in [
        ("saxpy", (2.0, x, gpu.empty(8, "bfloat16"), 8), "argument 2 is memory of bfloat16"),
        ("saxpy", (2.0, x, x.as_read_only(), 8), "argument 2 is read-only"),
        ("saxpy", (2.0, x, x, np.float32(8)), "no integer"),
        ("read_late", (x[1:], x), "not aligned to 16"),
        ("set_condition", (np.float64(1), 1), "float64.*a struct"),
    ]:
        with pytest.raises(tenure.UsageError, match=words):
            stream.launch(kernel(name), 0, 1, *arguments)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_16_bit_integer_is_taken_neither_for_a_halfs_value_nor_for_its_bits(gpu, half):
    source = 'extern "C" __global__ void take_half(unsigned short) {}'
    kernel = gpu.load(bytes(tenure.compile(source, gpu))).kernel("take_half", half)
    stream = gpu.create_stream()
    with pytest.raises(tenure.UsageError, match=rf"uint16.*{half}.*as_is"):
        stream.launch(kernel, 1, 1, np.uint16(0x3F80))
    stream.launch(kernel, 1, 1, tenure.as_is(np.uint16(0x3F80)))
    stream.launch(kernel, 1, 1, np.int32(2))


def test_a_stated_alignment_survives_pickling(gpu, x):
    library = gpu.load(bytes(tenure.compile(SOURCE, gpu)))
    kernel = repickled(library.kernel("read_late", "alignas(16) void*, const char*"))
    with pytest.raises(tenure.UsageError, match="not aligned to 16"):
        gpu.create_stream().launch(kernel, 0, 1, x[1:], x)


def test_a_numpy_scalar_converts_with_no_signature(gpu, kernel, x):
    stream = gpu.create_stream()
    stream.launch(kernel("saxpy"), 1, 1, np.int32(2), x, x, np.prod((2, 2)))
    stream.synchronize()
    assert download(x).tolist() == [3] * 4 + [1] * 4


def test_as_is_passes_bits_unconverted_and_unchecked(gpu, kernel, x):
    stream, saxpy = gpu.create_stream(), kernel("saxpy")
    two, bits = tenure.as_is(np.float32(2).view("int32")), x.reinterpret("int32")
    stream.launch(saxpy, 1, 1, two, tenure.reads(tenure.as_is(bits)), tenure.as_is(bits), 1)
    stream.synchronize()
    assert download(x)[0] == 3
    with pytest.raises(tenure.UsageError, match="no size"):
        stream.launch(saxpy, 1, 1, tenure.as_is(2), x, x, 1)
    with pytest.raises(tenure.UsageError, match=r"8 bytes.*4 bytes"):
        stream.launch(saxpy, 1, 1, tenure.as_is(np.float64(2)), x, x, 1)


def test_a_change_to_a_node_has_the_same_rule(gpu, kernel, x):
    stream, graph = gpu.create_stream(), tenure.Graph(gpu)
    node = graph.launch(kernel("saxpy"), 1, 1, 0, x, x, 1)
    with pytest.raises(tenure.UsageError, match="memory of int32"):
        node.change().set_argument(2, x.reinterpret("int32"))
    node.change().set_argument(0, np.int32(2))
    stream.launch(graph.instantiate())
    stream.synchronize()
    assert download(x)[0] == 3


def test_what_autocast_makes_is_refused_for_a_float_pointer(real_gpu):
    torch = framework("torch")
    saxpy = tenure.compile(SOURCE, real_gpu).kernel("saxpy")
    x = torch.ones(4, 4, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        y = x @ x
    with pytest.raises(tenure.UsageError, match="argument 2 is memory of bfloat16"):
        tenure.current_stream(x).launch(saxpy, 1, 1, 2, x, y, 16)
