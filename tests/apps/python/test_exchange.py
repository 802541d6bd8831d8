import pathlib
import sys
import weakref

import numpy as np
import pytest
from helpers import Foreign, download, eventually, run_script, still, upload

import tenure

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"


@pytest.mark.parametrize("dtype", [*DTYPES.split(), "complex64", "complex128"])
def test_numpy_round_trips_without_a_copy(dtype):
    array = np.arange(24).astype(dtype).reshape(4, 6)[::-1, ::2]
    tensor = tenure.from_dlpack(array)
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((4, 3), (-6, 2), dtype)
    back = np.from_dlpack(tensor)
    assert back.__array_interface__ == array.__array_interface__


def test_a_view_keeps_the_array_and_the_last_one_releases_it():
    array = np.arange(10)
    alive = weakref.ref(array)
    back = np.from_dlpack(tenure.from_dlpack(array)[2:][::3])
    del array
    assert alive() is not None
    assert back.tolist() == [2, 5, 8]
    del back
    assert alive() is None


def test_no_path_leaks_a_reference():
    array = np.arange(4)
    before = sys.getrefcount(array)
    tensor = tenure.from_dlpack(array)
    tensor.__dlpack__()
    tensor.__dlpack__(max_version=(1, 0))
    tenure.from_dlpack(tensor.__dlpack__())
    with pytest.raises(tenure.UsageError):
        tensor.reshape(3)
    del tensor
    assert sys.getrefcount(array) == before


def test_a_capsule_is_consumed_once():
    capsule = np.arange(3).__dlpack__()
    assert tenure.from_dlpack(capsule).shape == (3,)
    for used in (capsule, [1], None):
        with pytest.raises(TypeError, match="DLPack"):
            tenure.from_dlpack(used)


def test_a_producer_without_max_version_is_taken_and_a_producers_error_is_kept():
    class Old:
        def __dlpack__(self, stream=None):
            return np.arange(3).__dlpack__()

    class Broken:
        def __dlpack__(self, **_):
            raise KeyError("mine")

    assert np.from_dlpack(tenure.from_dlpack(Old())).tolist() == [0, 1, 2]
    with pytest.raises(KeyError, match="mine"):
        tenure.from_dlpack(Broken())


def test_read_only_survives_views_and_export():
    array = np.arange(6)
    array.flags.writeable = False
    view = tenure.from_dlpack(array)[1:]
    assert not np.from_dlpack(view).flags.writeable
    assert np.from_dlpack(view, copy=True).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        view.__dlpack__()
    with pytest.raises(tenure.UsageError, match="read-only"):
        tenure.Device.host().create_stream().fill(view, 0)


def test_export_follows_the_array_api(gpu):
    array = np.arange(6).reshape(2, 3)
    host, tensor = tenure.from_dlpack(array), upload(gpu, array)
    assert (host.__dlpack_device__(), tensor.__dlpack_device__()) == ((1, 0), (2, 0))
    assert not np.shares_memory(np.from_dlpack(host, copy=True), array)
    np.testing.assert_array_equal(np.from_dlpack(tensor.permute(1, 0), device="cpu"), array.T)
    moved = tenure.from_dlpack(host.__dlpack__(dl_device=(2, 0)))
    assert moved.device == gpu
    np.testing.assert_array_equal(download(moved), array)
    assert tenure.from_dlpack(tensor.__dlpack__(stream=-1)).address == tensor.address
    for keywords in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (4, 0)}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(**keywords)
    for owner, stream in ((tensor, 0), (tensor, -2), (host, 1)):
        with pytest.raises(ValueError, match="stream"):
            owner.__dlpack__(stream=stream)


def test_a_host_consumer_sees_finished_work(device):
    stream = device.create_stream()
    tensor = device.empty(1 << 20, "int32", pinned=True)
    stream.fill(tensor, 7)
    assert (np.from_dlpack(tensor) == 7).all()


def test_an_array_lives_until_the_work_on_it_has_run(gpu, driver):
    stream, target = gpu.create_stream(), gpu.empty(4, "int64")
    array = np.from_dlpack(gpu.empty(4, "int64", pinned=True))
    array[:] = 5
    alive = weakref.ref(array)
    with driver.holding(stream):
        stream.copy(target, array)
        del array
        assert still(lambda: alive() is not None)
    # This thread only sleeps: the deleter gets the GIL on the background thread.
    assert eventually(lambda: alive() is None)
    assert download(target).tolist() == [5] * 4


@pytest.mark.parametrize("directly", [True, False])
def test_a_consumer_waits_for_a_producer_that_is_still_writing(gpu, driver, directly):
    producer, consumer = gpu.create_stream(), gpu.create_stream()
    source, target = upload(gpu, np.zeros(4, "int32")), gpu.empty(4, "int32")
    with driver.holding(producer):
        producer.fill(source, 9)
        foreign = Foreign(source)
        consumer.copy(target, foreign if directly else tenure.from_dlpack(foreign)[:])
        assert still(lambda: not consumer.done())
    assert (foreign.streams == [None]) != directly
    assert download(target).tolist() == [9] * 4


@pytest.mark.parametrize("late", [0, 1])
def test_a_launch_waits_for_the_producer_of_each_argument(gpu, driver, saxpy, late):
    producer, consumer = gpu.create_stream(), gpu.create_stream()
    tensors = [upload(gpu, np.ones(2, "float32")) for _ in range(2)]
    consumer.launch(saxpy, 1, 1, 0, *map(Foreign, tensors), 2)
    with driver.holding(producer):
        producer.fill(tensors[late], 5)
        consumer.launch(saxpy, 1, 1, 1, *map(Foreign, tensors), 2)
        assert still(lambda: not consumer.done())
    assert consumer.download(tensors[1]).tolist() == [6, 6]


def test_back_pressure_lets_other_threads_run(gpu, driver):
    run_script("""
        import threading, numpy as np, tenure
        from helpers import Driver
        stream = tenure.Device.cuda().create_stream()
        tenure.set_pending_budget(100)
        def enqueue():
            for _ in range(8):
                stream.retain(np.zeros(100))
        worker = threading.Thread(target=enqueue)
        with Driver().holding(stream):
            worker.start()
            worker.join(0.1)
            assert worker.is_alive() and tenure.pending_bytes() <= 1600
        worker.join()
    """)


def test_the_interpreter_exits_with_work_pending(device):
    run_script(f"""
        import threading, numpy as np, tenure
        stream = tenure.Device.{"host" if device.place == "host" else "cuda"}().create_stream()
        def forever():
            while True:
                stream.copy(np.empty(1000), np.ones(1000))
                stream.synchronize()
        threading.Thread(target=forever, daemon=True).start()
        kept = tenure.from_dlpack(np.ones(1 << 18))
        for _ in range(50):
            stream.copy(np.empty(1 << 18), kept)
    """)


@pytest.mark.parametrize("method", ["__del__", "__dlpack__"])
def test_the_interpreter_exits_while_a_daemon_thread_is_in_a_producers_code(method):
    run_script(f"""
        import threading, time, numpy as np, tenure
        inside = threading.Event()
        def stay(self, **options):
            inside.set()
            while True:
                time.sleep(0)
        Array = type("Array", (np.ndarray,), {{"{method}": stay}})
        threading.Thread(target=lambda: tenure.from_dlpack(Array(1)), daemon=True).start()
        inside.wait()
    """)


def test_the_exchange_table_exports_imports_and_allocates(device):
    class Lookalike:
        __dlpack_c_exchange_api__ = tenure.Tensor.__dlpack_c_exchange_api__

    tensor = upload(device, np.arange(6, dtype="int16").reshape(2, 3))
    made = tenure.empty_like(tensor.permute(1, 0), dtype="float32")
    assert (type(made), made.device) == (tenure.Tensor, device)
    assert (made.shape, made.strides, made.dtype) == ((3, 2), (2, 1), "float32")
    with pytest.raises(MemoryError):
        tenure.empty_like(tensor, shape=1 << 57)
    with pytest.raises(TypeError, match="not a tenure"):
        tenure.from_dlpack(Lookalike())


def test_numpy_allocates_its_own_outputs():
    made = tenure.empty_like(np.zeros((2, 3)).T, dtype="int8")
    assert (type(made), made.shape, made.strides) == (np.ndarray, (3, 2), (2, 1))
    with pytest.raises(TypeError, match="exchange table"):
        tenure.current_stream(made)


def test_a_stream_is_borrowed_from_any_librarys_spelling(gpu):
    stream = gpu.create_stream()
    for name in ("cuda_stream", "ptr"):
        spelt = type("Theirs", (), {name: stream.native()})()
        assert tenure.Stream.borrow(gpu, spelt).native() == stream.native()
    assert tenure.Stream.borrow(gpu, stream).native() == stream.native()
    assert tenure.Stream.borrow(gpu, 0).native() == 1
    with pytest.raises(TypeError, match="stream"):
        tenure.Stream.borrow(gpu, "default")


def test_it_works_after_the_systems_cxx_library_is_loaded():
    folders = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64")
    found = [path for folder in folders for path in pathlib.Path(folder).glob("libstdc++.so.6")]
    if not found:
        pytest.skip("the system has no libstdc++")
    # Binding at once, so that a symbol which is missing fails in every plugin.
    script = """
        import ctypes, pathlib, tenure
        maps = pathlib.Path("/proc/self/maps").read_text().split()
        core = pathlib.Path(next(word for word in maps if word.endswith("libtenure.so")))
        for plugin in (core.parent / "tenure").glob("*.so"):
            ctypes.CDLL(plugin)
        print(tenure.Device.host().empty(3, "int8").shape)
    """
    assert run_script(script, LD_PRELOAD=str(found[0])) == "(3,)\n"


def test_asarray_gives_the_data_or_a_type_error(gpu):
    array = np.arange(6.0).reshape(2, 3)
    view = tenure.from_dlpack(array)[:, ::-2]
    np.testing.assert_array_equal(np.asarray(view), array[:, ::-2])
    assert np.shares_memory(np.asarray(view), array)
    assert not np.shares_memory(np.array(view), array)
    assert np.asarray(view, "int8").dtype == "int8"
    with pytest.raises(TypeError, match="bfloat16"):
        np.asarray(tenure.Device.host().empty(2, "bfloat16"))
    with pytest.raises(TypeError, match=r'cuda:0.*device="cpu"'):
        np.asarray(gpu.empty(2, "float32"))


def test_a_producer_is_given_each_keyword_that_it_knows():
    array, given = np.arange(2), []

    class Any:
        def __dlpack__(self, **keywords):
            given.append(keywords)
            return array.__dlpack__()

    class Versioned:
        def __dlpack__(self, *, max_version):
            return array.__dlpack__(max_version=max_version)

    class Bare:
        def __dlpack__(self):
            return array.__dlpack__()

    for producer in (Any, Versioned, Bare):
        assert tenure.from_dlpack(producer()).address == array.ctypes.data
    assert given[0]["stream"] is None
