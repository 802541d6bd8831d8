"""`Kernel.launch`. It is Python because torch.compile can trace into nothing else."""

import sys
from typing import Any

from ._tenure import Kernel, _launch_on_current_stream


def launch(self: Kernel, grid: Any, block: Any, /, *arguments: Any, **options: Any) -> None:
    """As `Stream.launch`, on the current stream of PyTorch or CuPy. torch.compile can trace it."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from . import _torch_operator

        _torch_operator.trace_launch(self, grid, block, arguments, options)
    else:
        _launch_on_current_stream(self, grid, block, arguments, options)


Kernel.launch = launch  # type: ignore[method-assign]
