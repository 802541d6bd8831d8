"""`Kernel.launch`. It is Python because torch.compile can trace into nothing else."""

from typing import Any

from ._tenure import Kernel, _launch_on_current_stream


def launch(self: Kernel, grid: Any, block: Any, /, *arguments: Any, **options: Any) -> None:
    """As `Stream.launch`, on the current stream of PyTorch or CuPy. torch.compile can trace it."""
    _launch_on_current_stream(self, grid, block, arguments, options)


def _traced(self: Kernel, grid: Any, block: Any, /, *arguments: Any, **options: Any) -> None:
    from . import _torch_operator

    _torch_operator.trace_launch(self, grid, block, arguments, options)


# Dynamo traces this function in place of `launch`, so an eager launch need not ask whether it is
# being compiled.
launch._torchdynamo_inline = _traced  # type: ignore[attr-defined]
Kernel.launch = launch  # type: ignore[method-assign]
