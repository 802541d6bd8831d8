"""What is particular to PyTorch, and needs no GPU."""

import weakref

import numpy as np
import pytest
from helpers import Foreign, eventually, framework, run_script, still

import tenure

torch = framework("torch")


@pytest.fixture
def host():
    return tenure.Device.host().create_stream()


@pytest.mark.parametrize("swap", ["half", "data"])
def test_an_import_outlives_the_replacing_of_a_parameters_storage(swap):
    module = torch.nn.Linear(64, 64)
    torch.nn.init.ones_(module.weight)
    storage = weakref.ref(module.weight.untyped_storage())
    view = tenure.from_dlpack(module.weight)[1:]
    if swap == "half":
        module.half()
    else:
        module.weight.data = torch.zeros(3)
    assert still(lambda: storage() is not None)
    assert (np.from_dlpack(view) == 1).all()
    del view
    assert eventually(lambda: storage() is None)


def shrunk(size):
    view = torch.ones(2048)[1024:]
    view.untyped_storage().resize_(size)
    return view


def wrapper():
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(torch.ones(4), torch.ones(4))[1:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: shrunk(0), "resized"),
        (lambda: shrunk(8188), "resized"),
        (wrapper, "wraps other tensors"),
        (lambda: torch.ones(2, 2).to_sparse(), "not strided"),
        (lambda: torch.ones(2, 2).to_sparse_csr(), "not strided"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "quantized"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
    ],
)
def test_what_dlpack_cannot_describe_is_refused_by_name(make, words):
    with pytest.raises((BufferError, RuntimeError), match=words):
        tenure.from_dlpack(make())


def test_a_tensor_inside_vmap_is_refused_with_advice():
    with pytest.raises(RuntimeError, match="custom_op"):
        torch.vmap(tenure.from_dlpack)(torch.ones(2, 2))


def test_a_subclass_that_intercepts_calls_and_a_complex_parameter_import():
    class Guarded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            raise AssertionError

    guarded = torch.arange(3).as_subclass(Guarded)
    assert np.asarray(tenure.from_dlpack(guarded)).tolist() == [0, 1, 2]
    with pytest.raises(AssertionError):
        guarded.sum()
    assert np.asarray(tenure.from_dlpack(torch.tensor([2j], requires_grad=True))) == 2j


@pytest.mark.parametrize("through_view", [False, True])
@pytest.mark.parametrize("write", ["fill", "copy"])
def test_autograd_learns_of_a_write_to_what_it_has_saved(host, write, through_view):
    saved = torch.ones(4, requires_grad=True).exp()
    loss = saved.sum()
    target = tenure.from_dlpack(saved)[:] if through_view else saved
    host.copy(torch.empty(4), target)
    loss.backward(retain_graph=True)
    host.fill(target, 0) if write == "fill" else host.copy(target, torch.zeros(4))
    host.synchronize()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.fixture
def on_gpu(real_gpu):
    return lambda: torch.ones(2, device="cuda")


def versions_raised(action, *tensors):
    before = [each._version for each in tensors]
    action()
    return [each._version > old for each, old in zip(tensors, before, strict=True)]


def test_a_launch_raises_the_version_of_what_it_is_known_to_write(gpu, saxpy, on_gpu):
    stream, x, y = gpu.create_stream(), on_gpu(), on_gpu()

    def raised(*arguments, kernel=saxpy, **options):
        return versions_raised(lambda: stream.launch(kernel, 1, 1, *arguments, **options), x, y)

    assert raised(2, x, y, 2) == [False, True]
    assert raised(2, x, tenure.from_dlpack(y)[:], 2) == [False, True]
    assert raised(2, x, tenure.as_is(y), 2) == [False, True]
    assert raised(2, x, tenure.address_of(y), 2) == [False, True]
    assert raised(2, tenure.writes(x), tenure.reads(y), 0) == [True, False]
    assert raised(2, None, None, 0, retain=[tenure.writes([x]), y]) == [True, False]
    unknown = tenure.Kernel.borrow(gpu, saxpy.native(), owner=saxpy)
    assert raised(np.float32(2), x, y, np.int32(2), kernel=unknown) == [False, False]


def test_a_replay_raises_the_version_of_what_it_writes_now(gpu, saxpy, on_gpu):
    stream, graph, tensors = gpu.create_stream(), tenure.Graph(gpu), [on_gpu() for _ in range(4)]
    x, y, z, filled = tensors
    node = graph.launch(saxpy, 1, 1, 2, x, y, 2)
    graph.fill(filled, 0)
    executable = graph.instantiate()

    def raised():
        return versions_raised(lambda: stream.launch(executable), *tensors)

    assert raised() == raised() == [False, True, False, True]
    executable.change(node).set_argument(2, z)
    assert raised() == [False, False, True, True]
    executable.update(graph)
    assert raised() == [False, True, False, True]


def test_other_work_raises_the_version_of_what_it_is_said_to_write(gpu):
    place = "cuda" if torch.cuda.is_available() else "cpu"
    stream, x, y = gpu.create_stream(), torch.ones(2, device=place), torch.ones(2, device=place)
    uses = x, tenure.writes(y)

    def enqueue():
        with stream.enqueue(*uses):
            pass

    assert versions_raised(enqueue, x, y) == [False, True]
    assert versions_raised(lambda: stream.call(int, retain=uses), x, y) == [False, True]
    if x.is_cuda:
        assert versions_raised(lambda: stream.invoke(lambda *_: None, *uses), x, y) == [False, True]


def test_pytorchs_internals_are_as_expected_and_a_surprise_is_safe():
    source = """
        import warnings, torch, tenure
        if {surprise}:
            torch.Tensor._cdata = 8
        x = torch.ones(2)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for _ in range(2):
                tenure.Device.host().create_stream().fill(x, 2)
        print(x._version, [str(each.message).split(".")[0] for each in seen])
    """
    assert run_script(source.format(surprise=False)) == "2 []\n"
    warning = "Tenure does not know this PyTorch's layout of a tensor"
    assert run_script(source.format(surprise=True)) == f"2 {[warning]}\n"


def test_an_inference_tensor_can_be_written(host):
    with torch.inference_mode():
        x = torch.zeros(2)
    host.fill(x, 3)
    host.synchronize()
    assert x.tolist() == [3, 3]


def test_pytorch_takes_pinned_memory_and_others_are_still_told_what_it_is(gpu):
    pinned = gpu.empty(3, "float32", pinned=True)
    gpu.create_stream().fill(pinned, 2)
    assert torch.from_dlpack(pinned).tolist() == [2, 2, 2]
    assert tenure.from_dlpack(Foreign(pinned)).place == "pinned"


def test_tenure_never_imports_it():
    source = """
        import sys, numpy, tenure
        tenure.Device.host().create_stream().fill(numpy.zeros(4)[1:], 1)
        print({"torch", "cupy"} & set(sys.modules))
    """
    assert run_script(source) == "set()\n"


def test_the_interpreter_may_exit_with_storage_held():
    source = """
        import torch, tenure
        kept = tenure.from_dlpack(torch.ones(4))
        stream = tenure.Device.host().create_stream()
        for _ in range(200):
            stream.fill(torch.empty(1 << 18), 1)
        print("done")
    """
    assert run_script(source) == "done\n"
