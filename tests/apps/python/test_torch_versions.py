"""PyTorch before 2.10, which has no DLPack exchange table. `.ci/run all` runs the oldest."""

import weakref

import numpy as np
import pytest
from helpers import KERNELS, eventually, framework, run_script, still

import tenure

torch = framework("torch")
N = 1 << 16


class Old(torch.Tensor):
    """Any version's tensor, as those before 2.10 are."""

    __dlpack_c_exchange_api__ = None


def test_a_tensor_that_requires_grad_is_imported_and_held():
    x = torch.ones(2, 3).as_subclass(Old).requires_grad_()
    storage = weakref.ref(x.untyped_storage())
    view = tenure.from_dlpack(x)
    assert (view.address, view.shape, view.strides) == (x.data_ptr(), (2, 3), (3, 1))
    del x
    assert still(lambda: storage() is not None)
    assert np.asarray(view).sum() == 6
    del view
    assert eventually(lambda: storage() is None)


def test_an_output_comes_from_pytorchs_allocator():
    out = tenure.empty_like(torch.ones(2).as_subclass(Old), shape=(3, 1), dtype="bfloat16")
    assert (type(out), out.shape, out.dtype) == (torch.Tensor, (3, 1), torch.bfloat16)


def test_a_version_before_the_oldest_is_refused_by_name():
    source = """
        import torch, tenure
        torch.__version__ = "2.3.1+cu121"
        for _ in range(2):
            try:
                tenure.from_dlpack(torch.ones(1))
            except tenure.Unavailable as error:
                print("2.3.1" in str(error), "2.4 or later" in str(error))
    """
    assert run_script(source) == "True True\n" * 2


@pytest.mark.parametrize("whose", ["tenure", "torch", "current"])
def test_memory_is_kept_for_a_late_kernel(real_gpu, driver, whose):
    assign = tenure.compile(KERNELS, real_gpu).kernel("assign", "float*, float, int")
    spare = [torch.zeros(N, device="cuda") for _ in range(8)]
    del spare
    x, theirs = torch.ones(N, device="cuda").as_subclass(Old), torch.cuda.Stream()
    torch.cuda.synchronize()
    side = real_gpu.create_stream() if whose == "tenure" else tenure.Stream.borrow(real_gpu, theirs)
    with driver.holding(side):
        with torch.cuda.stream(theirs if whose == "current" else None):
            side.launch(assign, 64, 256, x, 3.0, N)
        del x
        following = [torch.zeros(N, device="cuda") for _ in range(8)]
        torch.cuda.current_stream().synchronize()
    side.synchronize()
    assert [each.max().item() for each in following] == [0] * len(following)


def test_the_current_stream_is_pytorchs(real_gpu):
    x = torch.ones(1, device="cuda").as_subclass(Old)
    with torch.cuda.stream(theirs := torch.cuda.Stream()):
        assert tenure.current_stream(x).native() == theirs.cuda_stream
        assert tenure.empty_like(x).device == x.device


def test_a_compiled_launch_runs_even_where_it_cannot_be_traced(gpu, saxpy, monkeypatch):
    """PyTorch 2.4 cannot read a kernel's tracing key, and must break the graph."""
    stream = gpu.create_stream()

    @torch.compiler.disable
    def launch(kernel, grid, block, arguments, options):
        a, x, y, n = arguments
        copy = stream.upload(y)
        stream.launch(kernel, grid, block, a, stream.upload(x), copy, n)
        stream.copy(y, copy)
        stream.synchronize()

    for module in ("tenure._launch", "tenure._torch_operator"):
        monkeypatch.setattr(f"{module}._launch_on_current_stream", launch)

    def step(x):
        y = x + 1
        saxpy.launch(1, 1, 2.0, x, y, 2)
        return y * 2

    torch._dynamo.reset()
    assert torch.compile(step, backend="aot_eager")(torch.ones(2)).tolist() == [8, 8]
