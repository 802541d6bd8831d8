"""A storage whose memory PyTorch replaces while Tenure needs it."""

import contextlib
import weakref

import numpy as np
import pytest
from helpers import KERNELS, eventually, framework, run_script, still

import tenure

torch = framework("torch")
N = 1 << 16

REPLACEMENTS = {
    "empty": lambda storage: storage.resize_(0),
    "shrink": lambda storage: storage.resize_(8),
    "same": lambda storage: storage.resize_(4 * N),
    "grow": lambda storage: storage.resize_(16 * N),
    "share by descriptor": lambda storage: storage._share_fd_cpu_(),
    "share by name": lambda storage: storage._share_filename_cpu_(),
}


def sevens(device="cpu"):
    return [torch.full((N,), 7.0, device=device) for _ in range(8)]


@pytest.mark.parametrize("way", REPLACEMENTS)
def test_imports_keep_the_old_memory_and_the_storage_keeps_its_contents(way):
    x = torch.ones(N)
    storage = x.untyped_storage()
    views = [np.from_dlpack(tenure.from_dlpack(x)), np.from_dlpack(tenure.from_dlpack(x[1:]))]
    REPLACEMENTS[way](storage)
    following = sevens()
    assert all((view == 1).all() for view in views)
    for view in views:
        view[:] = 3
    assert all(each.eq(7).all() for each in following)
    kept = torch.empty(0).set_(storage)[:N]
    assert kept.numel() == {"empty": 0, "shrink": 2}.get(way, N)
    assert kept.eq(1).all()


def test_the_old_memory_is_freed_with_its_last_view():
    source = """
        import torch, tenure
        from helpers import eventually, still
        def resident():
            with open("/proc/self/statm") as pages:
                return int(pages.read().split()[1]) >> 8
        x = torch.ones(64 << 20, dtype=torch.uint8)
        view = tenure.from_dlpack(x)
        before = resident()
        x.untyped_storage().resize_(0)
        print(still(lambda: resident() > before - 32))
        del view
        print(eventually(lambda: resident() < before - 32))
    """
    assert run_script(source) == "True\nTrue\n"


def test_a_resize_that_fails_leaves_an_import_on_its_tensor():
    x = torch.ones(N)
    view = np.from_dlpack(tenure.from_dlpack(x))
    for size in (1 << 62, -1, "large"):
        with pytest.raises((RuntimeError, TypeError)):
            x.untyped_storage().resize_(size)
        x.add_(1)
    assert (x.untyped_storage().nbytes(), view[0], view[-1]) == (4 * N, 4, 4)


def test_a_storage_that_is_shared_again_stays_where_it_is():
    x = torch.ones(N).share_memory_()
    view = np.from_dlpack(tenure.from_dlpack(x))
    x.share_memory_().add_(1)
    assert view[0] == 2


@pytest.fixture(scope="module")
def assign(real_gpu):
    return tenure.compile(KERNELS, real_gpu).kernel("assign", "float*, float, int")


@pytest.fixture
def warm(assign):
    """Whatever would load code or get memory from the driver is done before a stream is held."""
    spare = sevens("cuda") + sevens("cuda")
    del spare
    torch.cuda.synchronize()


@pytest.mark.parametrize("route", ["launch", "import", "batch", "replay", "batch on pytorch's"])
def test_a_resize_under_a_late_kernel_neither_waits_nor_frees(gpu, driver, assign, warm, route):
    on_pytorchs = route == "batch on pytorch's"
    side = tenure.Stream.borrow(gpu, torch.cuda.Stream()) if on_pytorchs else gpu.create_stream()
    before = torch.cuda.memory_allocated()
    x = torch.ones(N, device="cuda")
    given = tenure.from_dlpack(x) if route == "import" else x
    if route == "replay":
        with side.capture() as capture:
            side.launch(assign, 64, 256, given, 3.0, N)
        given = capture.graph.instantiate()
        del capture
    batch = side.batch(exclusive=True) if "batch" in route else contextlib.nullcontext()
    with driver.holding(side), batch:
        if route == "replay":
            side.launch(given)
        else:
            side.launch(assign, 64, 256, given, 3.0, N)
        x.untyped_storage().resize_(0)
        following = sevens("cuda")
        torch.cuda.current_stream().synchronize()
    side.synchronize()
    assert [each.max().item() for each in following] == [7] * len(following)
    del given, following
    assert eventually(lambda: torch.cuda.memory_allocated() <= before)


def test_a_tensor_that_has_been_sent_is_held_on_pytorchs_streams(gpu, driver, assign, warm):
    from torch.multiprocessing.reductions import reduce_tensor

    x = torch.ones(N, device="cuda")
    side = tenure.Stream.borrow(gpu, torch.cuda.Stream())
    side.launch(assign, 64, 256, x, 1.0, N)
    side.synchronize()
    # What a queue does to send it, and then what the receiver does as it drops its tensor.
    counter = reduce_tensor(x)[1][-4:-2]
    torch.UntypedStorage._release_ipc_counter_cuda(*counter)
    storage = weakref.ref(x.untyped_storage())
    with driver.holding(side):
        side.launch(assign, 64, 256, x, 3.0, N)
        del x
        assert still(lambda: storage() is not None)
        following = sevens("cuda")
        torch.cuda.current_stream().synchronize()
    side.synchronize()
    assert [each.max().item() for each in following] == [7] * len(following)
    assert eventually(lambda: storage() is None)


@pytest.mark.parametrize("last", [0, 1])
def test_two_extension_modules_each_keep_the_old_memory(gpu, last):
    extension = pytest.importorskip("fused_extension")
    x = torch.ones(1, N)
    views = [extension.transposed(x).numpy(), np.from_dlpack(tenure.from_dlpack(x))]
    x.untyped_storage().resize_(0)
    views = views[last]
    tenure.synchronize()
    following = sevens()
    assert (views == 1).all()
    assert all(each.eq(7).all() for each in following)
