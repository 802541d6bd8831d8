"""PyTorch's allocator, streams and graphs, on a real GPU."""

import contextlib
import gc
import weakref

import pytest
from helpers import KERNELS, Foreign, eventually, framework, run_script, still

import tenure

torch = framework("torch")
N = 1 << 20


@pytest.fixture(scope="module")
def twice(real_gpu):
    return tenure.compile(KERNELS, real_gpu).kernel("twice", "float*, const float*, int")


@pytest.fixture(autouse=True)
def warm(real_gpu):
    """Whatever would load code or get memory from the driver is done before a stream is held."""
    spare = [torch.full((N,), 7.0, device="cuda").half().float() for _ in range(8)]
    del spare
    torch.cuda.synchronize()


def doubled(twice, x):
    out = torch.empty_like(x)
    twice.launch(256, 256, out, x, x.numel())
    return out


def sevens():
    return [torch.full((N,), 7.0, device="cuda") for _ in range(6)]


@pytest.mark.parametrize("way", ["checked", "grouped"])
def test_a_resize_is_as_safe_under_the_check_and_after_a_group(gpu, driver, way):
    world = tenure.Communicator.from_environment(gpu)
    side = tenure.Stream.borrow(gpu, torch.cuda.Stream())
    x, out = torch.ones(N, device="cuda"), torch.zeros(N, device="cuda")
    world.all_reduce(side, out, x * 0)
    side.synchronize()
    was_on = tenure.check_races(way == "checked")
    with driver.holding(side):
        with world.group() if way == "grouped" else contextlib.nullcontext():
            world.all_reduce(side, out, x)
        x.untyped_storage().resize_(0)
        sevens()
    side.synchronize()
    tenure.check_races(was_on)
    assert out.eq(1).all()


@pytest.mark.parametrize("whose", ["tenure", "torch", "external"])
@pytest.mark.parametrize("change", ["del", "half", "data", "resize"])
def test_a_late_kernel_reads_what_it_was_given(gpu, driver, twice, whose, change):
    if change == "resize" and whose != "torch":
        pytest.skip("resizing the storage itself is safe only on PyTorch's streams")
    own = gpu.create_stream()
    side = {
        "tenure": lambda: own,
        "torch": lambda: tenure.Stream.borrow(gpu, torch.cuda.Stream()),
        "external": lambda: tenure.Stream.borrow(gpu, torch.cuda.ExternalStream(own.native())),
    }[whose]()
    module = torch.nn.ParameterList([torch.ones(N, device="cuda")])
    out = torch.zeros(N, device="cuda")
    storage = weakref.ref(module[0].untyped_storage())
    with driver.holding(side):
        side.launch(twice, 64, 256, out, module[0], N)
        if change == "del":
            del module
        elif change == "half":
            module.half()
        elif change == "data":
            module[0].data = torch.zeros(1, device="cuda")
        else:
            module[0].untyped_storage().resize_(0)
        gc.collect(0)
        following = sevens()
        torch.cuda.current_stream().synchronize()
    side.synchronize()
    assert (out.min().item(), out.max().item(), following[0][0].item()) == (2, 2, 7)
    assert change == "resize" or eventually(lambda: storage() is None)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("allocated_on", ["default", "another"])
def test_a_block_of_another_stream_is_not_reused_early(driver, twice, allocated_on, batched):
    """The launch is on the current stream, and only `record_stream` protects the block."""
    home = torch.cuda.Stream() if allocated_on == "another" else torch.cuda.default_stream()
    with torch.cuda.stream(home):
        sevens()
        x, out = torch.ones(N, device="cuda"), torch.zeros(N, device="cuda")
    torch.cuda.synchronize()
    storage, address = weakref.ref(x.untyped_storage()), x.data_ptr()
    with torch.cuda.stream(torch.cuda.Stream()):
        stream = tenure.current_stream(x)
        with driver.holding(stream):
            with stream.batch(exclusive=True) if batched else contextlib.nullcontext():
                twice.launch(64, 256, out, x, N)
                del x
            assert storage() is None
            with torch.cuda.stream(home):
                following = sevens()
            home.synchronize()
        assert (out.min().item(), out.max().item()) == (2, 2)
    assert address not in [each.data_ptr() for each in following]


def test_a_launch_beside_empty_cache_lets_a_host_call_have_the_gil():
    source = """
        import threading, time, torch, tenure
        from helpers import KERNELS
        x, gpu = torch.ones(4, device="cuda"), tenure.Device.cuda(0)
        twice = tenure.compile(KERNELS, gpu).kernel("twice")
        twice.launch(1, 4, x, x, 4)
        torch.empty(1 << 26, device="cuda")
        gpu.create_stream().call(lambda: time.sleep(0.5))
        # It holds the allocator's mutex in cudaFree, which waits for the host call.
        threading.Thread(target=torch.cuda.empty_cache).start()
        time.sleep(0.1)
        twice.launch(1, 4, x, x, 4)
        print(x.tolist())
    """
    assert run_script(source) == "[4.0, 4.0, 4.0, 4.0]\n"


def test_a_kernel_launches_on_the_current_stream_whichever_that_is(gpu, driver, twice):
    x, own = torch.ones(N, device="cuda"), gpu.create_stream()
    external = torch.cuda.ExternalStream(own.native())
    for theirs in (torch.cuda.Stream(), torch.cuda.default_stream(), external) * 2:
        torch.cuda.synchronize()
        with torch.cuda.stream(theirs):
            x.fill_(1)
            with driver.holding(tenure.Stream.borrow(gpu, theirs.cuda_stream)):
                x.fill_(4)
                out = doubled(twice, x)
                x.fill_(0)
            assert (out.min().item(), out.max().item()) == (8, 8)


def shrunk():
    view = torch.ones(2048, device="cuda")[1024:]
    view.untyped_storage().resize_(4096)
    return view


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(4, device="cuda")._neg_view(), "resolve_neg"),
        (lambda: torch.ones(4, device="cuda", dtype=torch.complex64).conj(), "resolve_conj"),
        (shrunk, "resized"),
        (lambda: torch.ones(2, 2, device="cuda").to_sparse(), "not strided"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]).cuda(), "nested"),
        (lambda: torch.ones(4, device="cuda").double(), "memory of float64"),
        (lambda: torch.ones(8, device="cuda")[::2], "not contiguous"),
        (lambda: torch.ones(4), "host memory"),
    ],
)
def test_a_launch_refuses_what_is_not_a_plain_tensor_of_its_type(twice, make, words):
    out = torch.zeros(4, device="cuda")
    with pytest.raises((BufferError, RuntimeError), match=words):
        twice.launch(1, 4, out, make(), 4)
    assert out._version == 0


def test_a_launch_that_overwrites_what_autograd_has_saved_is_an_error(twice):
    saved = torch.ones(4, device="cuda", requires_grad=True).exp()
    twice.launch(1, 4, torch.empty_like(saved), saved, 4)
    saved.sum().backward(retain_graph=True)
    twice.launch(1, 4, saved, torch.zeros(4, device="cuda"), 4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_a_launch_inside_a_custom_op_compiles(twice):
    @torch.library.custom_op("tests::doubled", mutates_args=(), device_types="cuda")
    def operator(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        tenure.current_stream(x).launch(twice, 1, 32, out, x, x.numel())
        return doubled(twice, out)

    operator.register_fake(torch.empty_like)
    x = torch.arange(5.0, device="cuda")
    torch.library.opcheck(operator, (x,))
    compiled = torch.compile(lambda x: operator(x + 1) - 1, fullgraph=True)
    assert torch.equal(compiled(x), 4 * x + 3)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_keeps_a_launchs_writes_to_views_and_inputs(twice, mode):
    def step(cache, x):
        twice.launch(*tenure.cover(x.numel(), 32), cache[1], x + 1, x.numel())
        before = cache * 1
        twice.launch(1, 32, cache[1], tenure.reads(cache[1]), x.numel())
        return before + cache

    compiled = torch.compile(step, mode=mode, fullgraph=True)
    ours, theirs = torch.zeros(2, 3, 50, device="cuda")
    torch._dynamo.mark_static_address(ours)
    for _ in range(4):
        x = torch.randn(50, device="cuda")
        assert torch.equal(compiled(ours, x), step(theirs, x))
        assert torch.equal(ours, theirs)


def test_a_generic_stream_and_event_can_be_borrowed(gpu):
    stream, event = torch.Stream(device="cuda"), torch.Event(device="cuda")
    with stream:
        assert tenure.Stream.borrow(gpu, stream).native() == torch.cuda.current_stream().cuda_stream
    event.record(stream)
    stream.synchronize()
    assert tenure.Event.borrow(gpu, event).done()


def test_a_tensor_that_is_pinned_before_cuda_has_started_is_pinned():
    source = """
        import os, torch, tenure
        plain = tenure.from_dlpack(torch.ones(4)).place
        pinned = torch.ones(4).pin_memory()
        print(plain, torch.cuda.is_initialized(), tenure.from_dlpack(pinned).place, flush=True)
        if os.fork() == 0:
            print(tenure.from_dlpack(torch.ones(4)).place, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(source, PYTHONWARNINGS="ignore") == "host False pinned\nhost\n"


def test_memory_that_pytorch_only_wraps_is_held_on_its_streams_too(gpu, driver, twice):
    cupy = framework("cupy")
    x = torch.from_dlpack(cupy.ones(N, "float32"))
    storage = weakref.ref(x.untyped_storage())
    with torch.cuda.stream(torch.cuda.Stream()):
        out = torch.empty_like(x)
        stream = tenure.current_stream(x)
        with driver.holding(stream):
            stream.launch(twice, 64, 256, out, x, N)
            del x
            assert still(lambda: storage() is not None)
    assert eventually(lambda: storage() is None)
    assert out.min().item() == 2


@pytest.mark.parametrize("captured", [False, True])
def test_a_chain_of_operations_takes_the_memory_of_bare_pointers(twice, captured):
    def peak(given):
        def chain():
            x = torch.ones(32 * N, device="cuda")
            for _ in range(64):
                out = torch.empty_like(x)
                tenure.current_stream(x).launch(twice, 1024, 256, given(out), given(x), 32 * N)
                x = out
            return x

        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = chain()
            graph.replay()
        else:
            result = chain()
        assert result[-1].item() == 2.0**64
        return torch.cuda.max_memory_reserved() - before

    ours, bare = peak(lambda x: x), peak(lambda x: tenure.unmanaged(x.data_ptr()))
    print(f"peak reserved, chain, captured={captured}: {ours >> 20} MiB for {bare >> 20}")
    assert ours <= 1.1 * bare


@pytest.mark.parametrize("source", ["another graph", "a MemPool"])
@pytest.mark.parametrize("whose", ["torch", "tenure"])
def test_a_graph_holds_memory_of_any_pool_but_its_own(twice, source, whose):
    if source == "another graph":
        pool = torch.cuda.CUDAGraph()
        with torch.cuda.graph(pool):
            x = torch.ones(N, device="cuda")
        pool.replay()
    else:
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            x = torch.ones(N, device="cuda")
    out, storage = torch.zeros(N, device="cuda"), weakref.ref(x.untyped_storage())
    torch.cuda.synchronize()
    if whose == "torch":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tenure.current_stream(x).launch(twice, 64, 256, out, x, N)
        replay = graph.replay
    else:
        with torch.cuda.stream(torch.cuda.Stream()):
            stream = tenure.current_stream(x)
            with stream.capture() as graph:
                stream.launch(twice, 64, 256, out, x, N)

        def replay(executable=graph.graph.instantiate()):  # noqa: B008
            stream.launch(executable)

    del x
    assert still(lambda: storage() is not None)
    replay()
    torch.cuda.synchronize()
    assert out.min().item() == 2
    del graph, replay
    assert eventually(lambda: storage() is None)


def test_a_side_stream_joins_pytorchs_capture():
    bias_gelu = framework("fused").bias_gelu
    x, bias = torch.zeros(64, 64, device="cuda"), torch.ones(64, device="cuda")
    bias_gelu(x.T, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = bias_gelu((x + 1).T, bias) * 2
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, 2 * torch.nn.functional.gelu(x.T + 2))


@pytest.mark.parametrize("through_method", [False, True])
def test_an_import_waits_for_a_side_stream_on_every_path(gpu, driver, through_method):
    class Forwarding(Foreign):
        def __dlpack__(self, **keywords):
            return self.tensor.__dlpack__(**keywords)

    reader = gpu.create_stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        z, out = (torch.full((4,), 0, dtype=torch.complex64, device="cuda") for _ in range(2))
        torch.cuda.synchronize()
        with driver.holding(tenure.current_stream(z)):
            z.fill_(5)
            view = tenure.from_dlpack(Forwarding(z) if through_method else z)
            with torch.cuda.stream(torch.cuda.default_stream()):
                reader.copy(out, view)
            assert still(lambda: not reader.done())
    reader.synchronize()
    assert out.tolist() == [5] * 4


def test_pinned_tensors_are_pinned_and_ordered(gpu, driver, twice):
    h, x = torch.zeros(N).pin_memory(), torch.full((N,), 3.0, device="cuda")
    assert tenure.from_dlpack(h).place == "pinned"
    side, host, seen = gpu.create_stream(), tenure.Device.host().create_stream(), torch.zeros(N)
    out = torch.zeros(N, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        with driver.holding(tenure.current_stream(x)):
            h.copy_(x, non_blocking=True)
            side.launch(twice, 64, 256, out, h, N)
            view = tenure.from_dlpack(h)
            assert still(lambda: not side.done())
    host.copy(seen, view)
    tenure.synchronize()
    assert (out.min().item(), seen.min().item()) == (6, 3)
    assert torch.from_dlpack(gpu.empty(4, "float32", pinned=True)).is_pinned()


@pytest.mark.parametrize("size", [N // 64, 32 * N])
def test_a_batch_keeps_temporaries_until_it_has_submitted_and_hoards_few(twice, size):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for _ in range(4):
            x = torch.ones(size, device="cuda")
            stream = tenure.current_stream(x)
            with stream.batch(exclusive=True):
                for _ in range(40):
                    x = doubled(twice, x)
            assert (x.min().item(), x.max().item()) == (2.0**40, 2.0**40)
        assert torch.cuda.max_memory_allocated() - before <= 2 * 4 * size + (64 << 20)
        assert size > N or stream.batch_statistics().built > 0
