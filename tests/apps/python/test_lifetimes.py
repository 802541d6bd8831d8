"""Python's objects in the lifetime graph, Python's code on other threads, and waits."""

import contextlib
import ctypes
import json
import signal
import threading
import weakref

import numpy as np
import pytest
from helpers import download, eventually, run_script, still, upload

import tenure


class Thing:
    def __call__(self):
        pass


@contextlib.contextmanager
def held_up(stream):
    gate = threading.Event()
    stream.call(lambda: gate.wait(10))
    try:
        yield
        assert not stream.done(), "the test waited for work that it was holding up"
    finally:
        gate.set()


@pytest.fixture
def errors():
    caught = []
    previous = tenure.set_error_handler(caught.append)
    yield caught
    assert tenure.set_error_handler(previous) == caught.append


def test_host_calls_run_in_order_on_another_thread(device):
    stream, seen = device.create_stream(), []
    word = np.from_dlpack(device.empty(1, "int32", pinned=True))
    for value in (1, 2):
        stream.fill(word, value)
        stream.call(lambda: seen.append((word[0], threading.get_ident())))
    stream.synchronize()
    assert [value for value, _ in seen] == [1, 2]
    assert threading.get_ident() not in dict(seen).values()
    with pytest.raises(TypeError, match="function of no arguments"):
        stream.call(3)


@pytest.mark.parametrize(
    "use",
    [
        lambda stream, x, thing: stream.call(thing),
        lambda stream, x, thing: stream.call(int, retain=tenure.own(thing)),
        lambda stream, x, thing: stream.retain(tenure.Group([x, None, thing])),
        lambda stream, x, thing: stream.fill(x, 1, retain=[tenure.own(thing)]),
        lambda stream, x, thing: stream.copy(x[:1], x[1:], retain=tenure.own(thing)),
        lambda stream, x, thing: (x.keep_alive(thing), stream.fill(x, 1)),
    ],
)
def test_work_keeps_any_object(device, use):
    stream, thing, x = device.create_stream(), Thing(), device.empty(2, "int32")
    alive = weakref.ref(thing)
    with held_up(stream):
        use(stream, x, thing)
        del thing, x
        assert still(lambda: alive() is not None)
    assert eventually(lambda: alive() is None)


def test_a_release_runs_once_after_the_last_use(device):
    stream, released = device.create_stream(), []
    owned = tenure.own("value", released.append)
    assert (owned.value, repr(owned)) == ("value", "<tenure.Owned of str>")
    with held_up(stream):
        stream.retain(owned)
        del owned
        assert still(lambda: released == [])
    stream.synchronize()
    assert released == ["value"]


def test_a_release_leaves_an_exception_in_flight_alone():
    released = []
    with pytest.raises(ZeroDivisionError):
        _ = [tenure.own(1, released.append), 1 / 0]
    assert released == [1]


def test_a_cycle_of_handles_is_refused():
    first = tenure.own(None)
    with pytest.raises(tenure.UsageError, match="cycle"):
        first.keep_alive(tenure.Group([first]))


def test_exceptions_go_to_the_error_handler(device, errors):
    stream = device.create_stream()
    stream.call(lambda: {}["call"])
    stream.call(stream.synchronize)
    stream.synchronize()
    tenure.own("release", {}.pop)
    assert [type(error) for error in errors] == [KeyError, tenure.UsageError, KeyError]
    assert (errors[0].args, errors[2].args) == (("call",), ("release",))
    assert errors[0].__traceback__ is not None
    errors.clear()


def test_without_a_handler_the_traceback_is_printed(capfd):
    tenure.own(0, lambda zero: 1 / zero)
    printed = capfd.readouterr().err
    assert "a release raised" in printed and "1 / zero" in printed


def test_what_the_handler_raises_is_unraisable(monkeypatch):
    seen = []
    monkeypatch.setattr("sys.unraisablehook", lambda event: seen.append(event.exc_type))
    previous = tenure.set_error_handler(lambda error: 1 / 0)
    tenure.own("key", {}.pop)
    tenure.set_error_handler(previous)
    assert seen == [ZeroDivisionError]


def test_an_exit_lets_queued_host_calls_run(device):
    printed = run_script(
        f"""
        import atexit, os, threading, time
        atexit.register(lambda: time.sleep(0.05))  # It runs after Tenure's.
        import tenure
        stream = tenure.Device.{"host" if device.place == "host" else "cuda"}().create_stream()
        begun = threading.Event()
        stream.call(lambda: (begun.set(), time.sleep(0.3), print("ended")))
        for _ in range(20):
            stream.call(lambda: print("late"), retain=tenure.own([]))
        # These globals hold the handle, which holds the function, which holds the globals.
        kept = tenure.own(os.write, lambda write: write(1, b"released"))
        begun.wait()
    """,
        PYTHONUNBUFFERED="1",
    )
    assert printed.split() == ["ended", *["late"] * 20, "released"]


def test_an_exit_sees_out_the_call_that_has_begun_and_names_those_past_its_limit(device):
    printed = run_script(
        f"""
        import threading, time, tenure
        tenure.set_error_handler(print)
        stream = tenure.Device.{"host" if device.place == "host" else "cuda"}().create_stream()
        stream.label = "saver"
        begun = threading.Event()
        stream.call(lambda: (begun.set(), time.sleep(0.5), print("ended")))
        stream.call(lambda: print("late"))
        while not (stream.done() or begun.wait(0.01)):
            pass
    """,
        PYTHONUNBUFFERED="1",
        TENURE_EXIT_SECONDS="0.05",
    )
    assert "within 0.05 seconds" in printed and "2 host calls" in printed and "'saver'" in printed
    assert printed.endswith("ended\n") and "late" not in printed


def test_the_interpreter_exits_while_threads_make_host_calls(device):
    assert (
        run_script(f"""
        import threading, time, tenure
        stream = tenure.Device.{"host" if device.place == "host" else "cuda"}().create_stream()
        ran = threading.Event()
        def forever():
            try:
                while True:
                    stream.call(ran.set, retain=tenure.own([], list.clear))
                    stream.synchronize()
            except tenure.UsageError as error:
                assert "exiting" in str(error)
        threading.Thread(target=forever, daemon=True).start()
        print(ran.wait(20))
    """)
        == "True\n"
    )


@pytest.mark.parametrize("wait", ["stream", "event", "all", "unused", "ready"])
def test_ctrl_c_ends_a_wait(device, wait):
    stream, x = device.create_stream(), device.empty(1, "int32")
    with held_up(stream):
        stream.fill(x, 7)
        stream.mark_ready(x)
        function = {
            "stream": stream.synchronize,
            "event": stream.record().synchronize,
            "all": tenure.synchronize,
            "unused": lambda: tenure.wait_until_unused(x),
            "ready": lambda: tenure.wait_until_ready(x),
        }[wait]
        # A test runner that was started in the background ignores the signal.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.03, signal.raise_signal, [signal.SIGINT]).start()
            function()
        signal.signal(signal.SIGINT, previous)
    function()
    assert download(x).tolist() == [7]


def test_a_wait_is_refused_for_what_tenure_cannot_know():
    with pytest.raises(TypeError, match="synchronize the stream"):
        tenure.wait_until_unused(np.zeros(1))


def test_another_librarys_work_retains_its_uses(gpu, driver):
    stream, target, thing = gpu.create_stream(), upload(gpu, np.zeros(4, "uint8")), Thing()
    alive = weakref.ref(thing)
    with contextlib.ExitStack() as gate:
        with stream.enqueue(target, tenure.own(thing)) as native, driver.current() as cuda:
            gate.enter_context(held_up(stream))  # Only the end of the block comes after this.
            address, size = ctypes.c_void_p(target.address), ctypes.c_size_t(4)
            assert cuda.cuMemsetD8Async(address, 9, size, ctypes.c_void_p(native)) == 0
        del thing
        assert still(lambda: alive() is not None)
    assert download(target).tolist() == [9] * 4
    assert eventually(lambda: alive() is None)


def test_a_capture_takes_another_librarys_work(gpu, driver):
    stream, target, thing = gpu.create_stream(), upload(gpu, np.zeros(4, "uint8")), Thing()
    alive = weakref.ref(thing)
    with (
        driver.current() as cuda,
        stream.capture() as capture,
        stream.enqueue(target, tenure.own(thing)) as native,
    ):
        address, size = ctypes.c_void_p(target.address), ctypes.c_size_t(4)
        assert cuda.cuMemsetD8Async(address, 9, size, ctypes.c_void_p(native)) == 0
    executable = capture.graph.instantiate()
    del thing, capture
    assert still(lambda: alive() is not None) and not download(target).any()
    stream.launch(executable)
    stream.synchronize()
    assert download(target).tolist() == [9] * 4
    del executable
    assert eventually(lambda: alive() is None)


def test_a_host_stream_has_no_handle_to_lend():
    stream = tenure.Device.host().create_stream()
    with pytest.raises(tenure.UsageError, match="use call"), stream.enqueue():
        pass


def test_a_snapshot_says_why_a_tensor_is_alive(device):
    def labelled(owners):
        return {owner.label: owner for owner in owners if owner.label}

    tenure.track_owners()
    try:
        stream, weights, batch = device.create_stream(), *(device.empty(8, "int8") for _ in "ab")
        model = tenure.Group([weights])
    finally:
        tenure.track_owners(False)
    stream.label, weights.label, batch.label, model.label = "side", "weights", "batch", "model"
    assert (weights[1:].label, repr(model)) == ("weights", "<tenure.Group 'model'>")
    with held_up(stream):
        stream.fill(batch, 0)
        del weights, batch
        found = labelled(tenure.snapshot())
        assert "batch" not in labelled(tenure.leaks())
    assert (found["weights"].held_by, found["weights"].hold) == (found["model"].id, "handle")
    assert (found["batch"].in_use_on, found["batch"].hold) == ([found["side"].id], "work")
    part = tenure.Snapshot([found["model"], found["weights"]])
    assert '"weights", 8 bytes' in str(part) and part.to_dot().startswith("digraph")
    assert [owner["label"] for owner in json.loads(part.to_json())] == ["weights", "model"]
    del model
    stream.synchronize()
    assert list(labelled(tenure.snapshot())) == ["side"]
