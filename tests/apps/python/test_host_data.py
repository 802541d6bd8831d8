"""`upload`, `download`, `item` and `cover`."""

import ml_dtypes
import numpy as np
import pytest

import tenure


@pytest.mark.parametrize("dtype", ["bool", "int8", "float32", "complex64", ml_dtypes.bfloat16])
def test_any_layout_goes_up_and_comes_down(device, dtype):
    stream, array = device.create_stream(), np.arange(24).reshape(4, 6).astype(dtype)
    for view in (array, array.T, array[::-1, 1::2], array[1, 2], array[:0]):
        tensor = stream.upload(view)
        assert (tensor.shape, tensor.place) == (view.shape, device.place)
        back = stream.download(tensor)
        assert (back.dtype, back.tolist()) == (view.dtype, view.tolist())
    assert stream.download(stream.upload(array)[1:, ::-2]).tolist() == array[1:, ::-2].tolist()


def test_an_upload_takes_the_values_at_once_and_does_not_wait(gpu, driver):
    stream, values = gpu.create_stream(), np.ones(4)
    stream.upload(values)
    with driver.holding(stream):
        tensor = stream.upload(values)
        values[:] = 2
    assert stream.download(tensor).tolist() == [1] * 4
    assert stream.upload([1, 2], "float16").dtype == "float16"
    with pytest.raises(tenure.UsageError, match="object"):
        stream.upload([None])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("bool", True),
        ("int8", -3),
        ("uint64", 2**64 - 1),
        ("bfloat16", 1.5),
        ("float32", float("inf")),
        ("complex64", 1 - 2j),
    ],
)
def test_item_waits_for_the_work_and_gives_a_plain_number(device, dtype, value):
    stream, tensor = device.create_stream(), device.empty((2, 1), dtype)
    with stream.batch():
        stream.fill(tensor, value)
        found = tensor[1].item()
    assert (found, type(found)) == (value, type(value))
    with pytest.raises(tenure.UsageError, match=r"shape \[2, 1\], but must have one element"):
        tensor.item()


def test_cover_gives_the_smallest_grid():
    assert [tenure.cover(n, 256) for n in (0, 256, 257)] == [((n,), (256,)) for n in range(3)]
    assert tenure.cover([65, 8, 3], (32, 8)) == ((3, 1, 3), (32, 8, 1))
    for threads, block in ((-1, 32), (1, 0)):
        with pytest.raises(tenure.UsageError, match="cannot be done"):
            tenure.cover(threads, block)
