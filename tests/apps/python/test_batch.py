import contextlib
import ctypes
import weakref

import numpy as np
import pytest
from helpers import Foreign, Interface, download, eventually, still, upload

import tenure

ADD = """extern "C" __global__ void add(int* to, const int* from, int n) {
  for (int i = 0; i < n; ++i) to[i] += from[i];
}"""


@pytest.fixture(scope="module")
def add(gpu):
    return tenure.compile(ADD, gpu).kernel("add", "int*, const int*, int")


def submitted(stream):
    counts = stream.batch_statistics()
    return counts.replayed + counts.patched + counts.direct


def test_a_loop_is_replayed_with_its_changes(gpu, add):
    stream, total = gpu.create_stream(), upload(gpu, np.zeros(1, "int32"))
    for turn in range(1, 6):
        with stream.batch():
            step = stream.empty(1, "int32")
            stream.fill(step, turn)
            for _ in range(4):
                stream.launch(add, 1, 1, total, step, 1)
            del step
    counts = stream.batch_statistics()
    assert (counts.direct, counts.replayed, counts.patched, counts.built) == (5, 17, 3, 1)
    assert download(total)[0] == 60


def test_a_launch_in_clusters_is_replayed_too(gpu, add):
    if not gpu.properties.has_clusters:
        pytest.skip("needs clusters")
    stream, total = gpu.create_stream(), upload(gpu, np.ones(1, "int32"))
    for _ in range(2):
        with stream.batch():
            for _ in range(4):
                stream.launch(add, 4, 1, total, total, 0, cluster=2)
    assert stream.batch_statistics().replayed == 4
    with pytest.raises(tenure.UsageError, match="does not divide"):
        stream.launch(add, 3, 1, total, total, 0, cluster=2)


def test_an_exception_still_submits_and_an_import_is_held(gpu, add):
    stream, total = gpu.create_stream(), upload(gpu, np.zeros(1, "int32"))
    step = np.from_dlpack(gpu.empty(1, "int32", pinned=True))
    step[0] = 7
    alive = weakref.ref(step)
    with pytest.raises(KeyError), stream.batch():
        stream.launch(add, 1, 1, total, tenure.from_dlpack(Foreign(upload(gpu, step))), 1)
        stream.retain(step)
        del step
        assert still(lambda: alive() is not None)
        assert submitted(stream) == 0
        raise KeyError
    assert submitted(stream) == 1
    assert eventually(lambda: alive() is None)
    assert download(total)[0] == 7


def test_raw_work_in_an_enqueue_block_overtakes_nothing(gpu, driver, add):
    stream, total = gpu.create_stream(), upload(gpu, np.zeros(1, "int32"))
    one = upload(gpu, np.ones(1, "int32"))
    with stream.batch(), stream.enqueue(total) as native, driver.current() as cuda:
        stream.launch(add, 1, 1, total, one, 1)
        address, queue = ctypes.c_void_p(total.address), ctypes.c_void_p(native)
        assert cuda.cuMemsetD32Async(address, 5, ctypes.c_size_t(1), queue) == 0
    assert download(total)[0] == 5


def test_a_stream_that_others_see_needs_exclusive(gpu, add):
    stream, total = gpu.create_stream(), upload(gpu, np.ones(1, "int32"))
    stream.native()
    for exclusive, at_once in [(False, 1), (True, 1)]:
        with stream.batch(exclusive=exclusive):
            stream.launch(add, 1, 1, total, total, 1)
            assert submitted(stream) == at_once
    assert download(total)[0] == 4


def test_a_block_is_entered_once_at_a_time_and_does_nothing_on_the_host():
    stream = tenure.Device.host().create_stream()
    block, array = stream.batch(), np.zeros(2)
    with block:
        with pytest.raises(tenure.UsageError, match="already begun"):
            block.__enter__()
        stream.fill(array, 3)
    stream.synchronize()
    assert (array.tolist(), submitted(stream)) == ([3, 3], 0)


def test_reuse_is_an_option_of_pools_and_captures(gpu):
    stream = gpu.create_stream()

    def addresses(memory):
        return {stream.empty(64, "int32", memory=memory).address for _ in range(3)}

    assert len(addresses(gpu.create_pool(reuse=True))) == 1
    with stream.capture(reuse_memory=True) as capture:
        for _ in range(3):
            stream.fill(stream.empty(64, "int32"), 0)
        assert len(addresses(gpu.memory())) == 1
    with pytest.raises(tenure.UsageError, match="reuse_memory"):
        capture.graph.nodes()[0].remove()


def test_retain_says_what_to_do_with_any_other_object(gpu):
    with pytest.raises(TypeError, match=r"tenure\.own"):
        gpu.create_stream().retain([object()])


class Unrelated(Foreign):
    """Exports an alias each time, since an export of the tensor itself would end the run."""

    def __dlpack__(self, **keywords):
        t = self.tensor
        alias = tenure.from_address(t.address, t.shape, t.dtype, place=t.place, owner=None)
        return alias.__dlpack__(**keywords)


@pytest.mark.parametrize("producer", [Unrelated, Interface])
def test_another_librarys_array_neither_stops_a_batch_nor_ends_later_ones(gpu, saxpy, producer):
    stream, y = gpu.create_stream(), upload(gpu, np.zeros(2, "float32"))
    x = producer(upload(gpu, np.ones(2, "float32")))
    stream.launch(saxpy, 1, 1, 1, x, y, 2)
    for _ in range(4):
        with stream.batch():
            for _ in range(4):
                stream.launch(saxpy, 1, 1, 1, x, y, 2)
    statistics = stream.batch_statistics()
    assert statistics.why_direct.exposed_stream == 0
    assert statistics.replayed + statistics.patched >= 8
    assert stream.download(y).tolist() == [17, 17]


@pytest.mark.parametrize("work", ["a run", "a direct command", "a capture"])
def test_a_batch_waits_for_an_arrays_default_stream(gpu, driver, saxpy, work):
    stream, default = gpu.create_stream(), tenure.Stream.borrow(gpu, 1)
    memory, y = (upload(gpu, np.zeros(2, "float32")) for _ in range(2))
    x = Interface(memory)
    stream.launch(saxpy, 1, 1, 0, y, y, 2, priority=0)
    with driver.holding(default):
        default.fill(memory, 3)
        with stream.batch():
            with stream.capture() if work == "a capture" else contextlib.nullcontext() as capture:
                for _ in range(2):
                    stream.launch(saxpy, 1, 1, 1, x, y, 2, priority=0 if "direct" in work else None)
            if capture:
                stream.launch(capture.graph.instantiate())
        assert still(lambda: not stream.done())
    assert stream.download(y).tolist() == [6, 6]
