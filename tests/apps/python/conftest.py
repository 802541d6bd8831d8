import gc
import os

import pytest
from helpers import SAXPY, SIMULATED, Driver

import tenure

# Streams that share a hardware queue would wait at each other's gates.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ["TENURE_CACHE"] = "0"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: reads the free memory, so nothing may run beside it")


@pytest.fixture(scope="session")
def gpu():
    if tenure.Device.cuda_count() == 0:
        if os.environ.get("TENURE_REQUIRE_GPU"):
            pytest.fail("there is no GPU")
        pytest.skip("needs a GPU")
    gpu = tenure.Device.cuda(0)
    gpu.create_stream()
    # This process has its queues now. Those that tests start open the GPU sooner with fewer.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"
    return gpu


@pytest.fixture(scope="session")
def driver(gpu):
    return Driver()


@pytest.fixture(scope="session")
def real_gpu(gpu):
    if SIMULATED:
        pytest.skip("needs a real GPU")
    return gpu


@pytest.fixture(params=["host", "gpu"])
def device(request):
    return tenure.Device.host() if request.param == "host" else request.getfixturevalue("gpu")


@pytest.fixture(scope="module")
def saxpy(gpu):
    return tenure.compile(SAXPY, gpu).kernel("saxpy")


@pytest.fixture
def reports():
    found = []
    handler = tenure.set_error_handler(lambda error: found.append(str(error)))
    was_on = tenure.check_races(True)
    yield found
    tenure.check_races(was_on)
    tenure.set_error_handler(handler)


@pytest.fixture(autouse=True)
def leaves_nothing_pending():
    yield
    gc.collect(0)
    tenure.synchronize()
    assert tenure.pending_bytes() == 0
    if SIMULATED:
        assert Driver().take_violations() == 0
