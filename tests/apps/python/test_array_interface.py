"""`__cuda_array_interface__`, in and out."""

import weakref

import numpy as np
import pytest
from helpers import Interface, download, eventually, still, upload

import tenure

ARRAY = np.arange(24).reshape(4, 6)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex128"])
def test_views_round_trip_with_numpys_own_description(gpu, dtype):
    array = ARRAY.astype(dtype)
    tensor = upload(gpu, array)
    for key in (..., np.s_[1:, ::-2], np.s_[2, 3, ...], np.s_[:0]):
        ours, numpys = tensor[key].__cuda_array_interface__, array[key].__array_interface__
        assert all(ours[name] == numpys[name] for name in ("shape", "typestr", "strides"))
        back = tenure.from_dlpack(Interface(tensor[key]))
        assert (back.place, back.dtype, back.is_read_only) == ("cuda:0", dtype, False)
        np.testing.assert_array_equal(download(back), array[key])
    assert tenure.from_dlpack(Interface(tensor.as_read_only())).is_read_only


def test_a_tensor_that_it_cannot_describe_lacks_the_attribute(gpu):
    for tensor in (tenure.from_dlpack(ARRAY), gpu.empty(2, "bfloat16")):
        assert not hasattr(tensor, "__cuda_array_interface__")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mask": ARRAY}, "has a mask"),
        ({"typestr": ">i8"}, "big-endian"),
        ({"typestr": "|V8"}, r"'\|V8', is not a number's"),
        ({"typestr": ""}, "is not a number's"),
        ({"strides": (48, 3)}, "no whole number of elements"),
        ({"shape": None}, "has no 'shape'"),
        ({"data": (ARRAY.ctypes.data, False)}, "does not know the address"),
    ],
)
def test_a_wrong_description_is_refused_by_name(gpu, change, words):
    with pytest.raises(BufferError, match=words):
        tenure.from_dlpack(Interface(upload(gpu, ARRAY), **change))


def test_an_owner_is_kept_whatever_its_description_says(gpu):
    tensor = upload(gpu, ARRAY)
    records = Interface(tensor, typestr="|V8")
    alias = tenure.from_address(tensor.address, 24, "int64", place=gpu, owner=records)
    assert download(alias).sum() == ARRAY.sum()


def test_a_use_waits_for_the_producers_stream_and_keeps_the_producer(gpu, driver):
    producer, consumer = gpu.create_stream(), gpu.create_stream()
    memory, target = upload(gpu, np.zeros(4, "int32")), gpu.empty(4, "int32")
    source = Interface(memory, stream=producer.native())
    assert tenure.current_stream(source).native() == producer.native()
    with driver.holding(producer):
        producer.fill(memory, 9)
        consumer.copy(target, source)
        source = weakref.ref(source)
        assert still(lambda: not consumer.done() and source() is not None)
    assert consumer.download(target).tolist() == [9] * 4
    assert eventually(lambda: source() is None)


def test_the_named_stream_follows_tenures_work_and_its_own_work_keeps_the_memory(gpu, driver):
    side, default, released = gpu.create_stream(), tenure.Stream.borrow(gpu, 1), []
    tensor = gpu.empty(4, "int32")
    tensor.keep_alive(tenure.own(None, released.append))
    with driver.holding(side):
        side.fill(tensor, 1)
        assert tensor.__cuda_array_interface__["stream"] == 1
        assert still(lambda: not default.done())
    tenure.synchronize()
    with driver.holding(default):
        del tensor
        assert still(lambda: not released)
    assert eventually(lambda: released)
