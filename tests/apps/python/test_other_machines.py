"""Drivers and GPUs that only the simulated driver can stand in for."""

import textwrap

import pytest
from helpers import SIMULATED, run_script

pytestmark = pytest.mark.skipif(not SIMULATED, reason="needs the simulated driver")

# Every machine must manage this, which takes the built-in copy kernels.
COMMON = """
import numpy as np, pytest, tenure
gpu = tenure.Device.cuda(0)
stream = gpu.create_stream()
x, out = stream.empty(4, "int32"), np.zeros(4, "int32")
stream.fill(x, 1)
stream.fill(x[::2], 2)
stream.copy(out, x)
stream.synchronize()
assert out.tolist() == [2, 1, 2, 1]
"""


def on_machine(script, **environment):
    run_script(COMMON + textwrap.dedent(script), **environment)


def test_a_driver_for_cuda_12_4_refuses_by_name_only_what_it_lacks():
    script = """
        start, end = gpu.create_event(timed=True), gpu.create_event(timed=True)
        stream.record(start), stream.record(end), stream.synchronize()
        assert end.since(start) >= 0
        assert tenure.core_dump_settings().flags is None
        with pytest.raises(tenure.Unavailable, match="flags needs a driver for CUDA 12.5"):
            tenure.set_core_dump_settings(flags=1)
        graph = tenure.Graph(gpu)
        with pytest.raises(tenure.Unavailable, match="switch node needs a driver for CUDA 12.8"):
            graph.run_switch(graph.create_condition(), 3)
        with pytest.raises(tenure.Unavailable, match="partition .* needs a driver for CUDA 12.5"):
            gpu.create_partitions([1])
    """
    on_machine(script, SIMULATED_CUDA_VERSION="12040")


def test_a_gpu_with_no_pools_lacks_only_those():
    script = """
        with pytest.raises(tenure.Unavailable, match="has none"):
            gpu.create_pool()
    """
    on_machine(script, SIMULATED_CUDA_LACKS="115")


def test_the_copy_kernels_need_no_compiler_in_the_driver():
    on_machine("", CUDA_DISABLE_PTX_JIT="1")


def test_a_prefetch_is_only_a_hint_and_managed_memory_is_of_device_zero():
    script = """
        managed = tenure.Device.cuda(1).managed_memory().empty(4, "int32")
        stream.prefetch(managed, gpu)
        assert managed.__dlpack_device__() == (13, 0)
    """
    on_machine(script, SIMULATED_CUDA_LACKS="89")


def test_advice_is_only_a_hint_but_is_still_checked():
    script = """
        managed = gpu.managed_memory().empty(4, "int32")
        stream.fill(managed, 7)
        tenure.advise(managed, "read_mostly")
        for advice in ("preferred_location", "accessed_by", "not_accessed_by"):
            tenure.advise(managed, advice, gpu)
            tenure.advise(managed, advice, tenure.Device.host())
        with pytest.raises(tenure.UsageError, match="managed_memory"):
            tenure.advise(x, "read_mostly")
        stream.copy(out, managed)
        stream.synchronize()
        assert out.tolist() == [7] * 4
    """
    on_machine(script, SIMULATED_CUDA_LACKS="89")


def test_after_a_reset_the_error_says_so():
    script = """
        from helpers import Driver
        Driver().library.cuDevicePrimaryCtxReset_v2(0)
        with pytest.raises(tenure.DeviceError, match="The device was reset"):
            stream.fill(x, 1)
    """
    on_machine(script)


def test_an_attribute_that_only_the_driver_knows_is_given(gpu):
    assert gpu.attribute(240) == 1
