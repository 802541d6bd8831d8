"""Tells the race check of the waits that PyTorch and CuPy make, which Tenure cannot see itself."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from . import _tenure


def follow(name: str) -> None:
    """The extension module calls this once for each framework, when the check first needs it."""
    # Another thread may still be importing the framework. This call waits until it has.
    framework = importlib.import_module(name)
    {"torch": _follow_pytorch, "cupy": _follow_cupy}[name](framework)


def _after(owner: type, name: str, tell: Callable[..., object]) -> None:
    """Wraps a method or a property, so that each use then calls `tell(result, *arguments)`."""
    member = getattr(owner, name)
    method = member.__get__ if isinstance(member, property) else member

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        tell(result, *arguments, *keywords.values())
        return result

    wrapped = functools.wraps(member)(wrapper)
    setattr(owner, name, property(wrapped) if isinstance(member, property) else wrapped)


def _follow_pytorch(torch: Any) -> None:
    if not torch.backends.cuda.is_built():
        return
    from torch.cuda import _gpu_trace as trace

    # A callback is not told the device, but PyTorch makes the stream's device current for it.
    # `torch.cuda.current_device` would start `torch.cuda` in the middle of the call.
    device = torch._C._cuda_getDevice
    trace.register_callback_for_event_record(
        lambda event, stream: _tenure._note_record(device(), stream, event)
    )
    trace.register_callback_for_event_wait(
        lambda event, stream: _tenure._note_wait(device(), stream, event)
    )
    trace.register_callback_for_stream_synchronization(
        lambda stream: _tenure._note_stream_finished(device(), stream)
    )
    trace.register_callback_for_device_synchronization(
        lambda: _tenure._note_device_finished(device())
    )
    trace.register_callback_for_event_synchronization(_tenure._note_event_finished)
    trace.register_callback_for_event_deletion(_tenure._forget_event)
    torch._C._activate_gpu_trace()

    # The trace leaves queries out.
    def event_queried(done: bool, event: Any) -> None:
        if done:
            _tenure._note_event_finished(event.cuda_event)

    def stream_queried(done: bool, stream: Any) -> None:
        if done:
            _tenure._note_stream_finished(stream.device_index, stream.cuda_stream)

    _after(torch.cuda.Event, "query", event_queried)
    _after(torch.cuda.Stream, "query", stream_queried)


def _follow_cupy(cupy: Any) -> None:
    def name_of(stream: Any) -> tuple[int, int]:
        # The default stream belongs to the current device.
        return stream.device_id if stream.device_id >= 0 else cupy.cuda.get_device_id(), stream.ptr

    def recorded(event: Any, stream: Any = None) -> None:
        _tenure._note_record(*name_of(stream or cupy.cuda.get_current_stream()), event.ptr)

    # `synchronize` gives None, and `done` a bool.
    def stream_finished(result: bool | None, stream: Any) -> None:
        if result is not False:
            _tenure._note_stream_finished(*name_of(stream))

    def event_finished(result: bool | None, event: Any) -> None:
        if result is not False:
            _tenure._note_event_finished(event.ptr)

    streams, events = cupy.cuda.stream._BaseStream, cupy.cuda.Event
    _after(streams, "record", lambda event, stream, *_: recorded(event, stream))
    _after(events, "record", lambda _, *arguments: recorded(*arguments))
    _after(streams, "wait_event", lambda _, on, event: _tenure._note_wait(*name_of(on), event.ptr))
    for name in ("synchronize", "done"):
        _after(streams, name, stream_finished)
        _after(events, name, event_finished)
    # An event may die after the module's globals have been cleared.
    _after(events, "__del__", lambda _, event, forget=_tenure._forget_event: forget(event.ptr))
