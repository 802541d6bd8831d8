"""PyTorch, CuPy and JAX, on a real GPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import KERNELS, download, eventually, framework, still, upload

import tenure

N = 1 << 20


@pytest.fixture(scope="module")
def torch(real_gpu):
    return framework("torch")


@pytest.fixture(scope="module")
def cupy(real_gpu):
    return framework("cupy")


@pytest.fixture(scope="module")
def jax(real_gpu):
    return framework("jax")


@pytest.fixture(scope="module")
def assign(real_gpu):
    return tenure.compile(KERNELS, real_gpu).kernel("assign", "float*, float, int")


@pytest.fixture(scope="module")
def twice(real_gpu):
    return tenure.compile(KERNELS, real_gpu).kernel("twice", "float*, const float*, int")


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "complex64", "float8_e4m3fn"]
)
def test_torch_round_trips(torch, dtype, place):
    x = torch.arange(24.0).reshape(4, 6).to(getattr(torch, dtype)).to(place)[1:, ::2]
    tensor = tenure.from_dlpack(x).expect(dtype=x.dtype, shape=x.shape)
    assert (tensor.strides, tensor.address, tensor.dtype) == (x.stride(), x.data_ptr(), dtype)
    back, expected = torch.from_dlpack(tensor.permute(1, 0)[1:]), x.T[1:]
    assert (back.data_ptr(), back.stride()) == (expected.data_ptr(), expected.stride())
    assert (back.dtype, back.device) == (x.dtype, x.device)
    assert back.cpu().tolist() == expected.cpu().tolist()


def test_an_extension_hands_its_memory_to_torch(torch):
    x = torch.randn(300, 500, device="cuda")
    assert torch.equal(pytest.importorskip("fused_extension").transposed(x + 1), x.T + 1)


def test_a_lazily_conjugated_torch_tensor_is_refused(torch):
    with pytest.raises((BufferError, RuntimeError), match="conj"):
        tenure.from_dlpack(torch.ones(2, dtype=torch.complex64).conj())


@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "complex128"])
def test_cupy_round_trips(cupy, dtype):
    array = np.arange(24).astype(dtype).reshape(4, 6)
    x = cupy.asarray(array)[1:, ::2]
    tensor = tenure.from_dlpack(x)
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((3, 3), (6, 2), dtype)
    back = cupy.from_dlpack(tensor)
    assert (back.data.ptr, back.strides, back.dtype) == (x.data.ptr, x.strides, x.dtype)
    np.testing.assert_array_equal(download(tensor[::-1]), array[:0:-1, ::2])
    assert isinstance(tenure.empty_like(x, shape=5), cupy.ndarray)


def test_cupys_managed_memory_reaches_numpy_once_it_is_written(cupy, gpu, driver, assign):
    x = cupy.ndarray(4, "float32", cupy.cuda.malloc_managed(16))
    tensor = tenure.from_dlpack(x)
    assert tensor.place == "managed:0"
    stream = gpu.create_stream()
    stream.launch(assign, 1, 4, tensor, 1, 4)
    with ThreadPoolExecutor(1) as pool:
        with driver.holding(stream):
            stream.launch(assign, 1, 4, tensor, 3, 4)
            export = pool.submit(np.from_dlpack, tensor)
            assert still(lambda: not export.done())
        assert export.result().tolist() == [3] * 4


def test_a_cupy_array_may_outlive_the_stream_that_imported_it(cupy, gpu):
    tensor = upload(gpu, np.arange(4, dtype="float32"))
    with cupy.cuda.Stream() as stream:
        array = cupy.from_dlpack(tensor)
    stream = weakref.ref(stream)
    gc.collect()
    assert stream() is not None
    assert array.tolist() == [0, 1, 2, 3]
    del array
    assert eventually(lambda: stream() is None)


def test_cupys_pinned_arrays_are_pinned_and_ordered(cupy, gpu, driver, twice):
    h, out = framework("cupyx").zeros_pinned(N, "float32"), gpu.empty(N, "float32")
    x, side = cupy.full(N, 3, "float32"), gpu.create_stream()
    assert tenure.from_dlpack(h[1:]).place == "pinned"
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream() as stream, driver.holding(tenure.Stream.borrow(gpu, stream)):
        x.get(out=h, blocking=False)
        side.launch(twice, 64, 256, out, h, N)
        assert still(lambda: not side.done())
    assert download(out).min() == 6


def test_an_earlier_import_can_first_be_used_while_a_blocking_stream_is_captured(
    cupy, gpu, driver, twice
):
    x, out = cupy.full(N, 1, "float32"), gpu.empty(N, "float32")
    x.fill(1)
    blocking = cupy.cuda.Stream()
    stream, side = tenure.Stream.borrow(gpu, blocking), gpu.create_stream()
    with driver.holding(tenure.Stream.borrow(gpu, 1)):
        x.fill(3)
        earlier = tenure.from_dlpack(x)
        with stream.capture() as capture:
            stream.launch(twice, 64, 256, out, earlier, N)
        side.launch(capture.graph.instantiate())
        assert still(lambda: not side.done())
    side.synchronize()
    assert download(out).min() == 6


@pytest.mark.parametrize("whose", ["default", "blocking", "non-blocking"])
def test_a_kernel_launches_on_cupys_current_stream(cupy, gpu, driver, twice, whose):
    x, out = cupy.ones(N, "float32"), cupy.zeros(N, "float32")
    x.fill(1)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(null=whose == "default", non_blocking=whose == "non-blocking") as theirs:
        stream = tenure.current_stream(x)
        assert stream.native() == (theirs.ptr or 1)
        with driver.holding(stream):
            x.fill(4)
            twice.launch(64, 256, out, x, N)
            x.fill(0)
        assert (out.min().item(), out.max().item()) == (8, 8)


def test_a_cupy_array_is_kept_for_a_late_kernel_and_no_longer(cupy, gpu, driver, twice):
    pool, side, out = cupy.get_default_memory_pool(), gpu.create_stream(), cupy.zeros(N, "float32")
    spare = [cupy.full(N, 1, "float32") for _ in range(4)]
    del spare
    gc.collect()
    before = pool.used_bytes()
    x = cupy.full(N, 3, "float32")
    side.launch(twice, 64, 256, out, x, N)
    with driver.holding(side):
        side.launch(twice, 64, 256, out, x, N)
        del x
        assert still(lambda: pool.used_bytes() == before + 4 * N)
        cupy.full(N, -1, "float32")
    side.synchronize()
    assert pool.used_bytes() == before
    assert out.min().item() == 6


def test_a_cupy_array_that_its_memorys_owner_holds_is_freed(cupy, twice):
    class Owner:
        def __init__(self):
            self.block = cupy.zeros(4, "float32")
            memory = cupy.cuda.UnownedMemory(self.block.data.ptr, 16, self)
            self.view = cupy.ndarray(4, "float32", cupy.cuda.MemoryPointer(memory, 0))

    owner = Owner()
    twice.launch(1, 4, owner.view, owner.view, 4)
    owner = weakref.ref(owner)
    tenure.synchronize()
    gc.collect()
    assert owner() is None


@pytest.mark.filterwarnings("ignore")
def test_a_cupy_array_that_is_reshaped_in_place_is_imported_again(cupy, gpu):
    stream, x = gpu.create_stream(), cupy.arange(6)
    assert stream.download(x).shape == (6,)
    x.shape = (2, 3)
    assert stream.download(x).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("default", [True, False])
def test_a_batch_replays_on_cupys_arrays_and_waits_for_cupys_work(
    cupy, gpu, driver, twice, default
):
    side = gpu.create_stream()
    with cupy.cuda.Stream(null=default):
        x, y = cupy.ones(N, "float32"), cupy.ones(N, "float32")
        current = tenure.current_stream(x)

        def step():
            with side.batch():
                twice.launch(1, 1, x, x, 0)
                side.launch(twice, 64, 256, y, x, N)
                side.launch(twice, 64, 256, x, y, N)
            current.wait(side)

        for _ in range(4):
            x.fill(1)
            step()
        assert x.min().item() == 4
        with driver.holding(current):
            x.fill(3)
            step()
            assert still(lambda: not side.done())
        assert x.min().item() == 12
    statistics = side.batch_statistics()
    assert (statistics.why_direct.exposed_stream, statistics.replayed > 0) == (0, True)


def test_the_simulation_has_the_same_bits_in_a_batch(cupy):
    batched, plain = (framework("heat").Plate() for _ in range(2))
    stream = tenure.current_stream(plain.temperature)
    before = stream.batch_statistics().replayed
    for _ in range(3):
        batched.advance(100)
        for _ in range(100):
            plain.step()
        assert batched.residual() == plain.residual() > 0
    assert (batched.temperature == plain.temperature).all()
    assert stream.batch_statistics().replayed - before > 1000


def test_both_libraries_see_a_launch_on_the_tensors_of_both(torch, cupy, gpu, driver, twice):
    x, out = torch.ones(N, device="cuda"), cupy.zeros(N, "float32")
    (out + 1).min().item()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        (out + 1).min().item()
        with driver.holding(tenure.current_stream(x)):
            twice.launch(64, 256, tenure.writes(x), x, N)
            twice.launch(64, 256, out, x, N)
            x.fill_(0)
        assert out.min().item() == 4


@pytest.mark.parametrize("consumer", ["default", "non-blocking"])
def test_cupy_takes_a_tensor_and_may_drop_it_under_its_work(cupy, gpu, driver, consumer):
    side = gpu.create_stream()
    with cupy.cuda.Stream(null=consumer == "default", non_blocking=consumer != "default") as theirs:
        (cupy.ones(N, "float32") + 1).min().item()
        tensor = side.empty(N, "float32")
        side.fill(tensor, 2)
        array = cupy.asarray(tensor)
        assert array.data.ptr == tensor.address
        with driver.holding(tenure.Stream.borrow(gpu, theirs)):
            result = array + 1
            del array, tensor
            side.fill(side.empty(N, "float32"), -1)
            side.synchronize()
        assert result.min().item() == 3


def test_numbas_arrays_come_in_and_go_out(real_gpu, driver, twice):
    cuda = framework("numba.cuda")
    theirs, side = cuda.stream(), real_gpu.create_stream()
    x = cuda.to_device(np.arange(12, dtype="float32").reshape(3, 4), stream=theirs)
    assert tenure.current_stream(x).native() == tenure.Stream.borrow(real_gpu, theirs).native()
    out = side.empty((3, 4), "float32")
    side.launch(twice, 1, 32, out, x, 12)
    assert side.download(x[:, 1]).tolist() == [1, 5, 9]
    assert cuda.as_cuda_array(out[1:, ::2]).copy_to_host().tolist() == [[8, 12], [16, 20]]


def test_jaxs_arrays_have_the_default_stream_and_batch(jax, gpu, twice):
    x, side = jax.numpy.ones(N), gpu.create_stream()
    assert tenure.current_stream(x).native() == 1
    out = gpu.empty(N, "float32")
    for _ in range(3):
        with side.batch():
            side.launch(twice, 64, 256, out, x + 1, N)
            side.launch(twice, 64, 256, out, out, N)
    assert side.download(out).min() == 8
    assert side.batch_statistics().why_direct.exposed_stream == 0
    with pytest.raises(tenure.UsageError, match="no current stream"):
        twice.launch(64, 256, out, x, N)


def test_jax_round_trips(jax, gpu, twice):
    array = np.arange(24, dtype="float32").reshape(4, 6)
    x = jax.device_put(array)
    tensor = tenure.from_dlpack(x)
    assert (tensor.shape, tensor.strides, tensor.place) == ((4, 6), (6, 1), "cuda:0")
    stream = gpu.create_stream()
    out = stream.empty(x.shape, x.dtype)
    stream.launch(twice, 1, 32, out, x, x.size)
    np.testing.assert_array_equal(jax.dlpack.from_dlpack(out), 2 * array)
    np.testing.assert_array_equal(jax.dlpack.from_dlpack(tensor), array)


@pytest.mark.parametrize("retained", [True, False])
def test_only_a_bare_address_lets_a_late_kernel_corrupt_torchs_next_allocation(
    torch, gpu, driver, assign, retained
):
    side = gpu.create_stream()
    # Whatever would load code or get memory from the driver is done before the stream is held.
    spare = [torch.zeros(N, device="cuda") for _ in range(2)]
    del spare
    before = torch.cuda.memory_allocated()
    x = torch.zeros(N, device="cuda")
    torch.cuda.synchronize()
    with driver.holding(side):
        side.launch(assign, 64, 256, x if retained else tenure.unmanaged(x.data_ptr()), 7, N)
        del x
        assert still(lambda: (torch.cuda.memory_allocated() > before) == retained)
        following = torch.zeros(N, device="cuda")
        torch.cuda.current_stream().synchronize()
    side.synchronize()
    assert following.max().item() == (0 if retained else 7)
    assert torch.cuda.memory_allocated() == before + 4 * N


@pytest.mark.parametrize("directly", [True, False])
@pytest.mark.parametrize("default", [True, False])
def test_a_side_stream_waits_for_what_torch_has_queued(
    torch, gpu, driver, twice, default, directly
):
    side = gpu.create_stream()
    with torch.cuda.stream(torch.cuda.default_stream() if default else torch.cuda.Stream()):
        x, out = torch.zeros(N, device="cuda"), torch.zeros(N, device="cuda")
        current = tenure.current_stream(x)
        assert current.native() == (torch.cuda.current_stream().cuda_stream or 1)
        with driver.holding(current):
            x.fill_(4)
            side.launch(
                twice, 64, 256, *(t if directly else tenure.from_dlpack(t) for t in (out, x)), N
            )
            assert still(lambda: not side.done())
        current.wait(side)
        assert out.min().item() == 8


def test_torch_waits_for_an_export_and_may_drop_it_at_once(torch, gpu, driver):
    side = gpu.create_stream()
    tensor = upload(gpu, np.zeros(N, "float32"))
    (torch.ones(N, device="cuda") + 1).sum().item()
    with driver.holding(side):
        side.fill(tensor, 2)
        result = torch.from_dlpack(tensor) + 1
        del tensor
    assert result.min().item() == 3


def test_torch_allocates_the_output_and_captures_the_launch(torch, twice):
    x = torch.ones(N, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tenure.empty_like(x)
        tenure.current_stream(x).launch(twice, 64, 256, out, x + 1, N)
    x.fill_(5)
    graph.replay()
    assert isinstance(out, torch.Tensor)
    assert out.min().item() == 12


def test_a_torch_graph_keeps_the_tensors_of_a_captured_launch(torch, twice):
    out = torch.zeros(N, device="cuda")
    x = torch.full((N,), 3.0, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tenure.current_stream(x).launch(twice, 64, 256, out, x, N)
    with_x = torch.cuda.memory_allocated()
    del x
    assert still(lambda: torch.cuda.memory_allocated() == with_x)
    torch.full((N,), -1.0, device="cuda")
    graph.replay()
    assert out.min().item() == 6
    del graph
    assert eventually(lambda: torch.cuda.memory_allocated() <= with_x - 4 * N)


def test_a_tenure_graph_replays_on_dropped_torch_tensors(torch, gpu, twice):
    side, out = gpu.create_stream(), torch.zeros(N, device="cuda")
    x = torch.full((N,), 3.0, device="cuda")
    with side.capture() as capture:
        side.launch(twice, 64, 256, out, x, N)
    executable = capture.graph.instantiate()
    del x, capture
    torch.full((N,), -1.0, device="cuda")
    side.launch(executable)
    side.synchronize()
    assert out.min().item() == 6


def test_a_tenure_graph_replays_on_dropped_cupy_arrays(cupy, gpu, twice):
    side, out = gpu.create_stream(), cupy.zeros(N, "float32")
    x = cupy.full(N, 3, "float32")
    side.launch(twice, 64, 256, x, x, N)
    with side.capture() as capture:
        side.launch(twice, 64, 256, out, x, N)
    del x
    cupy.full(N, -1, "float32")
    side.launch(capture.graph.instantiate())
    side.synchronize()
    assert out.min().item() == 12


def test_a_loop_of_gigabyte_temporaries_stays_within_the_budget(torch, gpu, assign):
    side, size = gpu.create_stream(), 1 << 28
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(40):
        side.launch(assign, 8, 256, torch.empty(size, device="cuda"), 1, size)
    side.synchronize()
    assert 2 << 30 <= torch.cuda.max_memory_allocated() - before <= 5 << 30
    assert torch.cuda.memory_allocated() == before
    torch.cuda.empty_cache()


def test_a_copy_of_more_than_four_billion_elements_equals_torchs(torch):
    x = torch.randint(0, 255, (3, (1 << 32) // 3 + 5), dtype=torch.uint8, device="cuda")
    stream = tenure.current_stream(x)
    packed = torch.from_dlpack(stream.contiguous(x.T))
    assert torch.equal(packed[-1000:], x.T[-1000:])
    assert torch.equal(packed[::4099], x.T[::4099])
    del x, packed
    torch.cuda.empty_cache()
