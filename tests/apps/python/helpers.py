import contextlib
import ctypes
import importlib
import os
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import tenure

SIMULATED = "simulated" in os.environ.get("TENURE_CUDA_DRIVER", "")
KERNELS = """
extern "C" __global__ void assign(float* to, float value, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    to[i] = value;
}
extern "C" __global__ void twice(float* to, const float* from, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    to[i] = 2 * from[i];
}
"""
# The simulated driver knows this kernel by name.
SAXPY = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  for (int i = 0; i < n; ++i) y[i] += a * x[i];
}"""


def framework(name):
    if os.environ.get("TENURE_REQUIRE_GPU"):
        return importlib.import_module(name)
    return pytest.importorskip(name)


class Driver:
    """Raw calls, on the driver that Tenure uses."""

    def __init__(self):
        self.library = ctypes.CDLL(os.environ.get("TENURE_CUDA_DRIVER") or "libcuda.so.1")

    def take_violations(self):
        return ctypes.CFUNCTYPE(ctypes.c_int).in_dll(self.library, "simulator_control")()

    def fail_call(self, nth):
        control = (ctypes.c_void_p * 3).in_dll(self.library, "simulator_control")
        return ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(control[2])(nth)

    @contextlib.contextmanager
    def current(self):
        context = ctypes.c_void_p()
        assert self.library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert self.library.cuCtxPushCurrent_v2(context) == 0
        yield self.library
        assert self.library.cuCtxPopCurrent_v2(ctypes.byref(context)) == 0
        assert self.library.cuDevicePrimaryCtxRelease_v2(0) == 0

    @contextlib.contextmanager
    def holding(self, stream):
        """Holds up a stream until the block ends, or for ten seconds, which is a failure."""
        word = stream.device.empty(1, "uint32", pinned=True)
        opened = np.from_dlpack(word)
        opened[0] = 0
        with self.current() as cuda:
            handle, address = ctypes.c_void_p(stream.native()), ctypes.c_void_p(word.address)
            assert cuda.cuStreamWaitValue32_v2(handle, address, 1, 0) == 0
        stream.retain(word)
        watchdog = threading.Timer(10, opened.fill, [1])
        watchdog.start()
        try:
            yield
            assert opened[0] == 0, "the test waited for work that it was holding up"
        finally:
            watchdog.cancel()
            opened[0] = 1


class Foreign:
    """A producer with the array API's two methods and no exchange table."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.streams = []

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return self.tensor.__dlpack__(stream=stream, max_version=max_version)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class Interface:
    """A producer with only `__cuda_array_interface__`, as an attribute of the instance."""

    def __init__(self, tensor, **changes):
        self.tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | changes


def upload(device, array):
    stream = device.create_stream()
    tensor = device.empty(array.shape, array.dtype)
    stream.copy(tensor, array)
    stream.synchronize()
    return tensor


def download(tensor):
    return np.from_dlpack(tensor, device="cpu", copy=True)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def still(condition):
    """Gives a wrong release every chance to happen."""
    tenure.collect()
    time.sleep(0.01)
    tenure.collect()
    return condition()


def run_script(source, **environment):
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    done = subprocess.run(
        [sys.executable, "-B", "-c", textwrap.dedent(source)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, ""), f"{done.returncode}: {done.stderr}"
    return done.stdout


def random_view(rng, array, tensor):
    """The same random view of both."""
    rank = array.ndim
    match rng.choice(["index", "index", "permute", "reshape", "squeeze", "unsqueeze", "broadcast"]):
        case "index":
            key = [random_index(rng, extent) for extent in array.shape]
            first = rng.randint(0, rank)
            key[first : rng.randint(first, rank)] = [...]
            if rng.random() < 0.2:
                key.insert(rng.randint(0, len(key)), None)
            return array[tuple(key)], tensor[tuple(key)]
        case "permute":
            axes = [axis - rng.choice([0, rank]) for axis in rng.sample(range(rank), rank)]
            return array.transpose(axes), tensor.permute(axes)
        case "reshape":
            shape = random_factors(rng, array.size)
            try:
                viewed = array.reshape(shape, copy=False)
            except ValueError:
                with np.testing.assert_raises_regex(tenure.UsageError, "contiguous"):
                    tensor.reshape(shape)
                return array, tensor
            return viewed, tensor.reshape(shape)
        case "squeeze":
            return array.squeeze(), tensor.squeeze()
        case "unsqueeze":
            axis = rng.randint(-rank - 1, rank)
            return np.expand_dims(array, axis), tensor.unsqueeze(axis)
    shape = [rng.randint(1, 2), *(rng.randint(1, 3) if n == 1 else n for n in array.shape)]
    return np.broadcast_to(array, shape), tensor.broadcast(shape)


def random_index(rng, extent):
    if extent and rng.random() < 0.15:
        return rng.randrange(-extent, extent)
    begin, end = (
        rng.randint(-extent - 2, extent + 2) if rng.random() < 0.2 else None for _ in "be"
    )
    return slice(begin, end, rng.choice([None, 1, 1, -1, 2, -2, 3]))


def random_factors(rng, size):
    if size == 0:
        return [rng.randint(0, 3), 0]
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, 13) if size % n == 0]))
        size //= shape[-1]
    shape.insert(rng.randint(0, len(shape)), rng.choice([size, -1]))
    return shape
