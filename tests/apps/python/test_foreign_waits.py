"""The race check on programs that order their streams through PyTorch or CuPy."""

import json
import re
from pathlib import Path

import pytest
from helpers import run_script
from wait_patterns import PATTERNS

import tenure


@pytest.fixture(scope="module")
def outcomes(real_gpu):
    """PyTorch's trace cannot be turned off again, so the patterns get a process of their own."""
    return json.loads(run_script("import wait_patterns; wait_patterns.main()", TENURE_CHECK="1"))


@pytest.mark.parametrize("name", PATTERNS)
def test_it_is_silent_with_the_wait_and_names_both_lines_without(outcomes, name):
    with_wait, without = outcomes[name]
    assert with_wait == []
    assert without
    source = Path(__file__).with_name("wait_patterns.py").read_text().splitlines()
    for report in without:
        lines = re.findall(r"'twice' \(\S*wait_patterns.py:(\d+)", report)
        assert [".launch(" in source[int(line) - 1] for line in lines] == [True, True]


def test_a_frameworks_callbacks_order_streams_and_nothing_else(gpu, reports):
    """Stands in for the framework, so that it runs with no GPU too."""
    tell, x, event = tenure._tenure, gpu.empty(2, "int32"), gpu.create_event()
    handle = event.native()

    def races(between):
        first, middle, last = (gpu.create_stream() for _ in range(3))
        tenure.synchronize()
        first.fill(x, 1)
        between(first, middle, last)
        count = len(reports)
        last.fill(x, 2)
        return len(reports) > count

    def record(stream):
        tell._note_record(0, stream.native(), handle)

    def wait(stream):
        tell._note_wait(0, stream.native(), handle)

    assert races(lambda a, b, c: None)
    assert not races(lambda a, b, c: (record(a), wait(c)))
    assert not races(lambda a, b, c: (record(a), wait(b), record(b), wait(c)))
    assert races(lambda a, b, c: (record(a), record(b), wait(c)))
    assert races(lambda a, b, c: (record(a), tell._forget_event(handle), wait(c)))
    assert not races(lambda a, b, c: (record(a), tell._note_event_finished(handle)))
    assert not races(lambda a, b, c: tell._note_stream_finished(0, a.native()))
    assert races(lambda a, b, c: tell._note_stream_finished(0, b.native()))
    assert not races(lambda a, b, c: tell._note_device_finished(0))
    # One library records the event, and the other waits for it.
    borrowed = tenure.Event.borrow(gpu, handle)
    assert not races(lambda a, b, c: (record(a), c.wait(borrowed)))
    assert not races(lambda a, b, c: (record(a), borrowed.synchronize()))
    assert not races(lambda a, b, c: (a.record(borrowed), wait(c)))


def test_a_wait_for_a_gpu_says_nothing_of_the_hosts_streams(gpu, reports):
    host = tenure.Device.host()
    x = host.empty(2, "int32")
    host.create_stream().call(int, retain=x)
    tenure._tenure._note_device_finished(0)
    host.create_stream().call(int, retain=x)
    assert len(reports) == 1
