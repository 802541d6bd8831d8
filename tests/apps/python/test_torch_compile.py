"""What torch.compile makes of `Kernel.launch`. The tensors are on the host, so no CUDA is needed
in PyTorch. test_rms_norm.py and test_torch_gpu.py run the real thing, with Inductor."""

import pytest
from helpers import SAXPY, framework

import tenure

torch = framework("torch")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs PyTorch 2.11")


def unwrapped(value):
    return unwrapped(value._value) if isinstance(value, tenure.Argument) else value


@pytest.fixture(autouse=True)
def launches(gpu, monkeypatch):
    """Runs each launch on copies of its tensors, and lists the launches."""
    seen, stream = [], gpu.create_stream()

    @torch.compiler.disable
    def launch(kernel, grid, block, arguments, options):
        seen.append((kernel, grid, block, arguments, options))
        plain = [unwrapped(each) for each in arguments]
        copies = [stream.upload(x.detach()) if torch.is_tensor(x) else x for x in plain]
        stream.launch(kernel, 1, 1, *copies)
        plain[2].data.copy_(torch.from_numpy(stream.download(copies[2])))

    for module in ("tenure._launch", "tenure._torch_operator"):
        monkeypatch.setattr(f"{module}._launch_on_current_stream", launch)
    torch._dynamo.reset()
    return seen


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def test_one_graph_serves_every_size_forwards_and_backwards(saxpy, launches):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kernel):
            ctx.kernel, y = kernel, torch.zeros_like(x)
            kernel.launch(*tenure.cover(x.numel(), 2), 3.0, x, y, x.numel())
            return y

        @staticmethod
        def backward(ctx, dy):
            dx = torch.zeros_like(dy)
            ctx.kernel.launch(1, 1, 3, dy.contiguous(), dx, dy.numel())
            return dx, None

    run = compiled(lambda x: Triple.apply(x + 1, saxpy).square().sum(), dynamic=True)
    for size in (3, 4, 9):
        x = torch.arange(float(size), requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=size != 3):
            run(x).backward()
        assert torch.equal(x.grad, 18 * (x + 1))
    assert [launch[1] for launch in launches[::2]] == [(2,), (2,), (5,)]


def test_the_signature_and_the_marks_say_what_is_mutated(saxpy):
    def written(launch):
        graphs = []
        compiled(launch, backend=lambda graph, _: graphs.append(graph) or graph)(*torch.ones(2, 2))
        (node,) = (node for node in graphs[0].graph.nodes if "tenure" in str(node.target))
        return sorted(each.name for each in node.args[1])

    assert written(lambda x, y: saxpy.launch(1, 1, 2, x, y, 2)) == ["l_y_"]
    marked = written(lambda x, y: saxpy.launch(1, 1, 2, tenure.writes(x), tenure.reads(y), 0))
    assert marked == ["l_x_"]
    nested = written(lambda x, y: saxpy.launch(1, 1, 2, x, tenure.writes(tenure.reads(y)), 2))
    assert nested == ["l_y_"]


def test_overwriting_what_autograd_has_saved_is_an_error(saxpy):
    def loss(x):
        saved = x.exp()
        saxpy.launch(1, 1, 1, torch.ones(2), saved, 2)
        return saved.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compiled(loss)(torch.ones(2, requires_grad=True)).backward()


def test_arguments_that_overlap_still_do(saxpy, launches):
    def launch(x):
        y = x + 1
        saxpy.launch(1, 1, 1, y[:-1], y[1:], 3)
        return y

    compiled(launch)(torch.zeros(4))
    _, read, written, _ = launches[0][3]
    assert written.data_ptr() - read.data_ptr() == 4


def test_only_tracing_keeps_a_kernel(gpu):
    assert tenure.compile(SAXPY + "// Untraced.", gpu).kernel("saxpy")._tracing_key is None


def test_a_write_to_an_input_is_kept_and_a_wrong_dtype_is_refused(saxpy):
    run, y = compiled(lambda x, y: saxpy.launch(1, 1, 2, x, y[1], 2)), torch.ones(2, 2)
    run(torch.ones(2), y)
    assert y.tolist() == [[1, 1], [3, 3]]
    with pytest.raises(tenure.UsageError, match="argument 1 is memory of float64"):
        run(torch.ones(2).double(), y)


def test_another_kernel_is_another_graph(gpu, saxpy, launches):
    run = compiled(lambda kernel, y: kernel.launch(1, 1, 2, y, y, 2))
    kernels = [saxpy, tenure.compile(SAXPY + "// Again.", gpu).kernel("saxpy"), saxpy]
    for kernel in kernels:
        run(kernel, torch.ones(2))
    assert [launch[0].native() for launch in launches] == [each.native() for each in kernels]


def test_every_plain_value_and_option_arrives_as_it_was_given(saxpy, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "tenure._torch_operator._launch_on_current_stream", lambda *launch: seen.append(launch)
    )
    values = (None, True, -5, 2**64 - 1, 0.1, 1 - 2j, b"\x00 \xff", b"")
    options = {"shared_bytes": 64, "cluster": (2, 1), "cooperative": False, "priority": None}

    def launch(y):
        saxpy.launch((2, 3), [4], tenure.as_is(tenure.writes(y)), *values, **options)

    compiled(launch)(torch.ones(2))
    ((_, grid, block, (wrapped, *given), given_options),) = seen
    assert (grid, block, given_options) == ((2, 3), (4,), options)
    assert (wrapped._how, wrapped._value._how) == ("as_is", "writes")
    assert repr(tuple(given)) == repr(values)


@pytest.mark.parametrize("cause", ["writes nothing", "retains", "has a variable"])
def test_a_launch_with_effects_that_a_graph_cannot_see_breaks_the_graph(gpu, launches, cause):
    source = SAXPY
    if cause == "has a variable":
        source = "__device__ int calls;" + SAXPY.replace("for (", "++calls; for (")
    kernel = tenure.compile(source, gpu).kernel("saxpy")
    options = {"retain": None} if cause == "retains" else {}

    def launch(x):
        y = x + 1
        kernel.launch(1, 1, 2, x, tenure.reads(y) if cause == "writes nothing" else y, 2, **options)
        return x * 2

    with pytest.raises(Exception, match="launch_that_a_graph_cannot_describe"):
        compiled(launch)(torch.ones(2))
    compiled(launch, fullgraph=False)(torch.ones(2))
    assert len(launches) == 1
