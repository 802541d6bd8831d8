import ctypes
import weakref

import numpy as np
import pytest
from helpers import Driver, download, eventually, framework, upload

import tenure

MIX = """extern "C" __global__ void mix(unsigned* to, const unsigned* from, unsigned salt, int n) {
  for (int i = 0; i < n; ++i) to[i] = 31 * to[i] + from[i] + salt;
}"""


class Library:
    def __init__(self):
        self.calls = 0
        self.offset = 0


def set_words(native, library, to, value):
    library.calls += 1
    if value < 0:
        raise ArithmeticError("negative")
    with Driver().current() as cuda:
        address, count = ctypes.c_void_p(to.address), ctypes.c_size_t(to.shape[0])
        word = value + library.offset
        assert cuda.cuMemsetD32Async(address, word, count, ctypes.c_void_p(native)) == 0


def test_a_call_joins_a_run_until_an_argument_or_its_handle_changes(gpu):
    mix = tenure.compile(MIX, gpu, early_start=True).kernel("mix")
    stream, state = gpu.create_stream(), upload(gpu, np.zeros(2, "uint32"))
    words, library = upload(gpu, np.zeros(2, "uint32")), Library()
    handle, expected = tenure.own(library), 0

    def step(value):
        nonlocal expected
        with stream.batch(parallel=True):
            stream.invoke(lambda *all: set_words(*all), handle, words, value)
            stream.launch(mix, 1, 1, state, words, 0, 2)
        expected = (31 * expected + value + library.offset) % 2**32

    for _ in range(4):
        step(5)
    assert library.calls == 1
    step(6)
    handle.value.offset = 10
    step(6)
    counts = stream.batch_statistics()
    assert (library.calls, counts.captured, counts.patched, counts.why_direct.new_run) == (
        3,
        3,
        2,
        2,
    )
    assert list(download(state)) == [expected] * 2

    alive = weakref.ref(library)
    handle = library = None
    assert eventually(lambda: alive() is None)


def test_views_of_one_address_are_other_arguments(gpu):
    stream, words = gpu.create_stream(), upload(gpu, np.zeros(4, "uint32"))
    handle = tenure.own(Library())
    with stream.batch():
        stream.invoke(set_words, handle, words.reshape((1, 4)), 1)
        stream.invoke(set_words, handle, words.reshape((2, 2)), 1)
    assert list(download(words)) == [1, 1, 0, 0]


def test_an_exception_is_raised_once_and_loses_no_work(gpu):
    stream, words = gpu.create_stream(), upload(gpu, np.zeros(2, "uint32"))
    handle = tenure.own(Library())
    with stream.batch():
        stream.fill(words, 3)
        with pytest.raises(ArithmeticError, match="negative"):
            stream.invoke(set_words, handle, words, -1)
        stream.invoke(set_words, handle, words[:1], 4)
    assert list(download(words)) == [4, 3]
    assert stream.batch_statistics().why_direct.not_captured == 1


def test_it_runs_on_a_stream_in_a_capture_and_in_a_graph(gpu):
    stream, words = gpu.create_stream(), upload(gpu, np.zeros(3, "uint32"))
    handle = tenure.own(Library())
    stream.invoke(set_words, handle, words, 1)
    with stream.capture() as captured:
        stream.invoke(set_words, handle, tenure.writes(words[:2]), 2)
    graph = tenure.Graph(gpu)
    assert graph.invoke(set_words, handle, words[:1], 3).type == "child"
    stream.launch(captured.graph.instantiate())
    stream.launch(graph.instantiate())
    stream.synchronize()
    assert list(download(words)) == [3, 2, 1]


def test_what_a_batch_cannot_compare_is_refused(gpu):
    stream, hidden = gpu.create_stream(), []
    for function in (lambda native: hidden, lambda native, size=1: size):
        with pytest.raises(tenure.UsageError, match="closure or default values"):
            stream.invoke(function)
    with pytest.raises(TypeError, match="plain function"):
        stream.invoke(hidden.append)
    with pytest.raises(TypeError, match=r"wrap it with tenure\.own"):
        stream.invoke(set_words, hidden)


def multiply(native, out, a, b):
    torch = framework("torch")
    with torch.cuda.stream(torch.cuda.ExternalStream(native)):
        torch.mm(a, b, out=out)


def test_a_product_of_pytorchs_joins_an_exclusive_batch(real_gpu):
    torch = framework("torch")
    matrix = torch.randn(64, 64, device="cuda") / 8
    x, y = torch.ones(64, 8, device="cuda"), torch.empty(64, 8, device="cuda")
    expected = x.clone()
    stream = tenure.current_stream(x)
    for _ in range(5):
        expected = matrix @ expected
        with stream.batch(exclusive=True):
            stream.invoke(multiply, y, tenure.reads(matrix), tenure.reads(x))
            stream.copy(x, y)
    assert torch.equal(x, expected)
    assert stream.batch_statistics().replayed >= 6


def add_twice(native, out, x):
    torch = framework("torch")
    with torch.cuda.stream(torch.cuda.ExternalStream(native)):
        out.add_(2 * x)


def test_a_function_with_a_temporary_of_pytorchs_is_called_directly(real_gpu):
    torch = framework("torch")
    total, x = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda")
    stream = tenure.Stream.borrow(real_gpu, (side := torch.cuda.Stream()).cuda_stream)
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(4):
        with stream.batch(exclusive=True):
            stream.invoke(add_twice, total, tenure.reads(x))
        torch.cuda.empty_cache()
    stream.synchronize()
    assert total.tolist() == [8] * 4
    assert stream.batch_statistics().why_direct.not_captured == 4


def test_the_check_reports_an_operator_that_overtakes_an_exclusive_batch(real_gpu):
    torch = framework("torch")
    x = torch.zeros(4, device="cuda")
    stream, reports = tenure.current_stream(x), []
    was_on = tenure.check_races()
    previous = tenure.set_error_handler(lambda error: reports.append(str(error)))
    try:
        with stream.batch(exclusive=True):
            stream.fill(x, 1.0)
            stream.fill(torch.empty_like(x).unsqueeze_(0)[0], 1.0)
            torch.ones(2).add_(1)
            with stream.enqueue(x):
                x.add_(1)
            assert not reports
            stream.fill(x, 1.0)
            x.mul_(2)
    finally:
        tenure.set_error_handler(previous)
        tenure.check_races(was_on)
    assert len(reports) == 1
    assert "operator mul_" in reports[0]
