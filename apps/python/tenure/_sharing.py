"""Lets multiprocessing pass a tensor of shareable memory to another process, with no copy."""

import os
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

from . import _offers
from ._tenure import Device, Stream, Tensor, Unavailable, export_memory, import_memory


def _find_device(ordinal: int, pci_address: str) -> Device:
    # CUDA_VISIBLE_DEVICES may number the GPUs differently here. Opening a GPU takes memory on it,
    # so the likeliest comes first.
    for index in sorted(range(Device.cuda_count()), key=lambda index: index != ordinal):
        if (device := Device.cuda(index)).properties.pci_address == pci_address:
            return device
    raise Unavailable(
        f"receive a tensor: its GPU, at {pci_address}, is not visible to this process; check "
        "CUDA_VISIBLE_DEVICES, and start processes with 'spawn' or 'forkserver'"
    )


def _rebuild(
    where: tuple[int, str],
    ticket: _offers.Ticket | None,
    view: dict[str, Any],
    read_only: bool,
) -> Tensor:
    if ticket is None:
        return _find_device(*where).shareable_memory().empty(view["shape"], view["dtype"])
    descriptor = _offers.redeem(ticket)
    try:
        tensor = import_memory(_find_device(*where), descriptor, **view)
    finally:
        os.close(descriptor)
    return tensor.as_read_only() if read_only else tensor


def _reduce(tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    device = tensor.device
    view: dict[str, Any] = {"shape": tensor.shape, "dtype": tensor.dtype}
    ticket = None
    on_gpu = tensor.place.startswith("cuda:")
    if tensor.size != 0 or not on_gpu:
        if on_gpu:
            # PyTorch and CuPy work on the default stream without telling Tenure.
            Stream.borrow(device, 0).retain(tensor)
        exported = export_memory(tensor)
        view.update(bytes=exported.bytes, offset=exported.offset, strides=tensor.strides)
        # A new process also gets a ticket: nothing says when an inherited descriptor can be closed.
        ticket = _offers.offer(tensor, tensor.address - exported.offset, exported.descriptor.value)
    where = (int(tensor.place.partition(":")[2]), device.properties.pci_address)
    return _rebuild, (where, ticket, view, tensor.is_read_only)


reduction.register(Tensor, _reduce)
