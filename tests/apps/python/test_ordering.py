import pickle
import re
import time

import numpy as np
import pytest
from helpers import download, framework, run_script, upload

import tenure


def ones(gpu):
    return upload(gpu, np.ones(2, "float32"))


def test_plain_numbers_need_no_signature_even_after_pickling(gpu, saxpy):
    stream, x, y = gpu.create_stream(), ones(gpu), ones(gpu)
    assert saxpy.signature is None
    assert saxpy.inferred_signature == "float32, const float32*, float32*, int32"
    stream.launch(saxpy, 1, 1, 2, x, y, 2)
    stream.launch(pickle.loads(pickle.dumps(saxpy)), 1, 1, 0.5, x, y, True)
    stream.synchronize()
    assert download(y).tolist() == [3.5, 3]
    with pytest.raises(tenure.UsageError, match=r"argument 3.*no integer"):
        stream.launch(saxpy, 1, 1, 2, x, y, 2.0)


def test_a_strict_kernel_refuses_what_any_other_does(gpu, saxpy):
    stream, x = gpu.create_stream(), ones(gpu)
    with pytest.raises(tenure.UsageError, match="argument 2 is memory of float64"):
        stream.launch(saxpy.strict(), 1, 1, 2, x, gpu.empty(2, "float64"), 2)


def test_ordered_streams_wait_where_a_command_writes(gpu, driver, saxpy):
    first, second = (gpu.create_stream(ordered=True) for _ in range(2))
    x, y, z = ones(gpu), ones(gpu), ones(gpu)

    def waits(command):
        tenure.synchronize()
        with driver.holding(first):
            first.copy(z, x)
            command()
            time.sleep(0.03)
            return not second.done()

    def foreign(*uses):
        with second.enqueue(*uses):
            pass

    assert not waits(lambda: second.launch(saxpy, 1, 1, 2, x, y, 2))
    assert waits(lambda: second.launch(saxpy, 1, 1, 2, tenure.writes(x), y, 2))
    assert not waits(lambda: second.launch(saxpy, 1, 1, 0, y, tenure.reads(x), 0))
    assert waits(lambda: second.fill(y, 0, retain=[x]))
    assert not waits(lambda: second.fill(y, 0, retain=tenure.reads([x])))
    assert waits(lambda: foreign(x))
    assert not waits(lambda: foreign(tenure.reads(x), y))


def test_the_check_knows_a_storage_across_imports_and_not_at_a_recycled_address(reports):
    torch = framework("torch")
    first, second = (tenure.Device.host().create_stream() for _ in range(2))

    def fill_and_let_go(stream, tensor):
        stream.fill(tensor, 1)
        while tenure.pending_bytes():
            tenure.collect()

    memory = np.zeros(4, "float32")
    kept = torch.from_numpy(memory)
    fill_and_let_go(first, kept)
    fill_and_let_go(second, torch.from_numpy(memory))
    assert reports == []
    fill_and_let_go(second, kept[1:])
    assert len(reports) == 1
    assert "12 bytes" in reports[0]


def test_a_report_has_both_lines_and_hides_none_from_other_lines(gpu, reports):
    first, second = gpu.create_stream(), gpu.create_stream()
    x = ones(gpu)

    def fill(stream):
        stream.fill(x, 0)

    inner = fill.__code__.co_firstlineno + 1
    for _ in range(3):
        fill(first)
        fill(second)
        tenure.synchronize()
    fill(first)
    fill(second)
    pattern = rf"test_ordering.py:{inner}, called from \S*test_ordering.py:(\d+)\)"
    lines = [[int(line) - inner for line in re.findall(pattern, each)] for each in reports]
    assert lines == [[5, 4], [8, 7]]


def test_a_report_that_no_handler_takes_fails_the_run():
    script = """
        import numpy, tenure
        memory = tenure.from_dlpack(numpy.zeros(4))
        streams = [tenure.Device.host().create_stream() for _ in range(2)]
        for stream in streams:
            stream.call(int, retain=memory)
    """
    with pytest.raises(AssertionError, match=r"^66: tenure: check: .* nothing orders"):
        run_script(script, TENURE_CHECK="1")
