"""For the race check: finds PyTorch's operators that overtake an exclusive batch's commands."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Views are left out too. None of these queues work that reads or writes a tensor's elements.
_HARMLESS = {
    "_lazy_clone",
    "_unsafe_view",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "record_stream",
    "set_",
}
_reported: set[str] = set()


class OperatorWatch(TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self, stream: int, device: int, has_run: Callable[[], bool], report: Callable[[str], None]
    ) -> None:
        super().__init__()
        # PyTorch calls the legacy default stream 0, and the driver calls it 1.
        self._stream = 0 if stream == 1 else stream
        self._device = torch.device("cuda", device)
        self._has_run = has_run
        self._report = report

    def __torch_dispatch__(
        self,
        operator: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        overtakes = self._has_run()
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not overtakes or is_view or name in _HARMLESS or name in _reported:
            return result
        tensors = (each for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each))
        if (
            any(tensor.device == self._device for tensor in tensors)
            and torch.cuda.current_stream(self._device).cuda_stream == self._stream
        ):
            _reported.add(name)
            self._report(name)
        return result
