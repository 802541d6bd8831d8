"""Memory between processes, and parts of a GPU."""

import multiprocessing
import os
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from helpers import SIMULATED, download, eventually, framework, still

import tenure

spawn = multiprocessing.get_context("spawn")


def shared(gpu, array):
    tensor = gpu.shareable_memory().empty(array.shape, array.dtype)
    gpu.create_stream().copy(tensor, array)
    return tensor


def held_bytes(gpu):
    """By every process. The simulated driver's shared memory is in files."""
    tenure.synchronize()
    if not SIMULATED:
        return gpu.memory_bytes - gpu.free_bytes()
    with open("/proc/self/maps") as maps:
        mapped = sum("simulated_gpu" in line for line in maps)
    with os.scandir("/proc/self/fd") as entries:
        return (mapped + sum("simulated_gpu" in os.readlink(entry) for entry in entries)) << 26


def fill_and_return(tensor, inbox, outbox):
    while tensor is not None:
        seen = download(tensor).tolist()
        tensor.device.create_stream().fill(tensor, -1)
        outbox.put((seen, tensor))
        tensor = inbox.get()


def test_a_tensor_crosses_a_queue_with_no_copy(gpu, driver):
    whole = shared(gpu, np.zeros((2, 3), np.int32))
    stream = gpu.create_stream()
    inbox, outbox = spawn.Queue(), spawn.Queue()
    child = spawn.Process(target=fill_and_return, args=(whole[:, 0], inbox, outbox), daemon=True)
    child.start()
    assert outbox.get(timeout=60)[0] == [0, 0]
    with driver.holding(stream):
        stream.fill(whole[0, 1:], 7)
        inbox.put(whole[0, ::-1])
    seen, returned = outbox.get(timeout=60)
    inbox.put(None)
    child.join()
    assert seen == [7, 7, -1]
    assert download(whole).tolist() == [[-1, -1, -1], [-1, 0, 0]]
    stream.fill(returned, 5)
    stream.synchronize()
    assert download(whole[0]).tolist() == [5, 5, 5]


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def describe_views(pipe):
    whole = pipe.recv()
    before = open_descriptors()
    views = pipe.recv()
    pipe.send(([view.address - whole.address for view in views], open_descriptors() - before))
    pipe.send(views[1])
    pipe.recv()


def test_the_views_of_an_allocation_share_one_mapping_and_one_descriptor(gpu):
    whole = shared(gpu, np.zeros(100, np.int32))
    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=describe_views, args=(theirs,), daemon=True)
    child.start()
    ours.send(whole)
    before = open_descriptors()
    views = ForkingPickler.dumps([whole[index:] for index in range(100)])
    assert open_descriptors() - before < 5
    ours.send_bytes(views)
    assert ours.poll(60)
    offsets, descriptors = ours.recv()
    returned = ours.recv()
    ours.send(None)
    child.join()
    assert offsets == list(range(0, 400, 4))
    assert descriptors == 0
    assert returned.address == whole[1:].address


def test_a_second_load_of_one_pickle_says_that_it_has_been_received(gpu, capfd):
    tensor = shared(gpu, np.ones(2, np.int8))
    first, second = ForkingPickler.dumps(tensor), ForkingPickler.dumps(tensor)
    ForkingPickler.loads(first)
    with pytest.raises(tenure.UsageError, match="already been received"):
        ForkingPickler.loads(first)
    assert download(ForkingPickler.loads(second)).tolist() == [1, 1]
    assert capfd.readouterr().err == ""


def test_a_sender_holds_a_tensor_until_it_has_been_received(gpu):
    before = held_bytes(gpu)
    used = gpu.shareable_memory().statistics().used_bytes
    pickled = ForkingPickler.dumps(shared(gpu, np.ones(2, np.int8)))
    tenure.synchronize()
    assert download(ForkingPickler.loads(pickled)).tolist() == [1, 1]
    assert eventually(lambda: gpu.shareable_memory().statistics().used_bytes <= used)
    assert not SIMULATED or eventually(lambda: held_bytes(gpu) <= before)


def export_until_told(pipe):
    gpu = tenure.Device.cuda(0)
    tensor = gpu.shareable_memory().empty(1 << 24, "int32")
    gpu.create_stream().fill(tensor, 3)
    pipe.send(tensor)
    if pipe.recv() == "drops":
        del tensor
        tenure.synchronize()
        gpu.create_stream().fill(gpu.shareable_memory().empty(1 << 24, "int32"), 0)
        tenure.synchronize()
        pipe.send(None)
        pipe.recv()


@pytest.mark.alone
@pytest.mark.parametrize("fate", ["drops", "exits", "is killed"])
def test_it_survives_under_the_importers_work_an_exporter_that(gpu, driver, fate):
    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=export_until_told, args=(theirs,), daemon=True)
    child.start()
    assert ours.poll(60)
    tensor = ours.recv()
    stream = gpu.create_stream()
    result = gpu.empty(4, "int32")
    with driver.holding(stream):
        stream.copy(result, tensor[-4:])
        child.kill() if fate == "is killed" else ours.send(fate)
        ours.recv() if fate == "drops" else child.join()
    stream.synchronize()
    assert download(result).tolist() == [3] * 4
    child.kill()
    child.join()
    before = held_bytes(gpu)
    del tensor
    assert eventually(lambda: held_bytes(gpu) <= before - (1 << 26))


def test_an_export_waits_for_work_on_another_librarys_view(gpu, driver):
    tensor = shared(gpu, np.zeros(2, np.int32))
    # PyTorch wraps the address like this, and its own export does not lead back to Tenure's.
    view = tenure.from_address(
        tensor.address, 2, "int32", place="cuda:0", owner=[tensor.__dlpack__()]
    )
    stream = gpu.create_stream()
    exporting = threading.Thread(target=tenure.export_memory, args=(tensor,))
    with driver.holding(stream):
        stream.fill(view, 1)
        exporting.start()
        assert still(exporting.is_alive)
    exporting.join()


def test_what_cannot_cross_says_why(gpu):
    for tensor in (gpu.empty(1, "int8"), tenure.Device.host().empty(0, "int8")):
        with pytest.raises(tenure.UsageError, match="shareable_memory"):
            ForkingPickler.dumps(tensor)
    for tensor in (gpu.empty((0, 3), "int8"), shared(gpu, np.ones(2, np.int8)).as_read_only()):
        again = ForkingPickler.loads(ForkingPickler.dumps(tensor))
        assert (again.shape, again.is_read_only) == (tensor.shape, tensor.is_read_only)

    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=export_until_told, args=(theirs,), daemon=True)
    child.start()
    assert ours.poll(60)
    ours.send("exits")
    child.join()
    with pytest.raises(tenure.Unavailable, match="has ended"):
        ours.recv()


def test_a_descriptor_can_be_passed_by_hand(gpu):
    exported = tenure.export_memory(shared(gpu, np.arange(4, dtype=np.int32))[1:])
    arguments = gpu, exported.descriptor.value, exported.bytes
    rest = tenure.import_memory(*arguments, dtype="int32", offset=exported.offset)
    assert download(rest).tolist() == [1, 2, 3]
    with pytest.raises(tenure.UsageError, match="does not fit in 16 bytes"):
        tenure.import_memory(*arguments, shape=5, dtype="int32")
    with pytest.raises(tenure.UsageError, match="strides need a shape"):
        tenure.import_memory(*arguments, strides=(2,))
    del exported
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(arguments[1])


def test_a_partition_has_streams(gpu):
    small, rest = gpu.create_partitions([1, 0])
    assert small.multiprocessors + rest.multiprocessors == gpu.multiprocessors
    stream = small.create_stream(ordered=True)
    x = stream.empty(2, "int32")
    stream.fill(x, 4)
    stream.synchronize()
    assert download(x).tolist() == [4, 4]


def test_pytorchs_current_stream_may_be_of_a_green_context(real_gpu):
    torch = framework("torch")
    from torch.cuda.green_contexts import GreenContext

    green = GreenContext.create(num_sms=8, device_id=0)
    with torch.cuda.stream(green.Stream()):
        x = torch.zeros(4, device="cuda")
        tenure.current_stream(x).fill(tenure.from_dlpack(x), 2)
        assert x.tolist() == [2] * 4
