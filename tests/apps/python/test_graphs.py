import weakref

import numpy as np
import pytest
from helpers import Foreign, download, eventually, still, upload

import tenure


def pinned(gpu, value):
    array = np.from_dlpack(gpu.empty((2, 2), "int32", pinned=True))
    array[:] = value
    return array


def captured_copy(stream, to, source):
    with stream.capture() as capture:
        stream.copy(to, source)
    return capture.graph


def test_a_replay_keeps_what_was_captured_until_it_has_run(gpu, driver):
    stream, target = gpu.create_stream(), upload(gpu, np.zeros((2, 2), "int32"))
    source = pinned(gpu, [[1, 2], [3, 4]])
    alive = weakref.ref(source)
    graph = captured_copy(stream, target.permute(1, 0), source)
    assert graph.to_dot().startswith("digraph")
    executable = graph.instantiate()
    executable.upload(stream)
    del source, graph
    assert not download(target).any()
    with driver.holding(stream):
        stream.launch(executable)
        del executable
        assert still(lambda: alive() is not None)
    assert download(target).tolist() == [[1, 3], [2, 4]]
    assert eventually(lambda: alive() is None)


def test_an_update_lets_go_of_the_old_arguments(gpu):
    stream, target = gpu.create_stream(), gpu.empty((2, 2), "int32")
    old = pinned(gpu, 1)
    alive = weakref.ref(old)
    executable = captured_copy(stream, target, old).instantiate()
    del old
    assert still(lambda: alive() is not None)
    executable.update(captured_copy(stream, target, pinned(gpu, 2)))
    assert eventually(lambda: alive() is None)
    stream.launch(executable)
    stream.synchronize()
    assert (download(target) == 2).all()


def test_an_exception_discards_the_capture_and_leaves_the_stream_usable(gpu):
    stream, target = gpu.create_stream(), upload(gpu, np.zeros(2, "int32"))
    with pytest.raises(KeyError), stream.capture() as capture:
        stream.fill(target, 1)
        raise KeyError
    with pytest.raises(tenure.UsageError, match="without an error"):
        _ = capture.graph
    stream.fill(target[1:], 2)
    assert download(target).tolist() == [0, 2]


def test_a_producer_is_not_told_to_order_a_stream_that_is_being_captured(gpu):
    stream, target = gpu.create_stream(), gpu.empty(2, "int32")
    source = Foreign(upload(gpu, np.array([4, 5], "int32")))
    stream.copy(target, source)
    with stream.capture() as capture:
        assert stream.is_capturing()
        stream.copy(target, source)
    assert len(source.streams) == 2
    assert stream.native() not in source.streams
    stream.fill(target, 0)
    stream.launch(capture.graph.instantiate())
    stream.synchronize()
    assert download(target).tolist() == [4, 5]


def test_launch_takes_an_executable_alone(gpu):
    stream = gpu.create_stream()
    graph = captured_copy(stream, pinned(gpu, 0), gpu.empty((2, 2), "int32"))
    for arguments in ([], [graph], [None], [graph.instantiate(), 1]):
        with pytest.raises(TypeError, match="executable"):
            stream.launch(*arguments)
