"""`Kernel.launch`. It is written in Python, because torch.compile cannot trace native code."""

import sys
from typing import Any

from ._tenure import Kernel, _launch_on_current_stream


def launch(self: Kernel, grid: Any, block: Any, /, *arguments: Any, **options: Any) -> None:
    """
    Queues the kernel on the current stream of PyTorch or CuPy, like one of their operators.

    The arguments and keyword options are those of `Stream.launch`. At least one argument must
    be a tensor of one of those libraries. With tensors of both, the kernel goes to the first
    one's stream, and the other library's stream waits for it.

    `torch.compile` traces the call, also with `fullgraph=True`, dynamic shapes and
    `mode="reduce-overhead"`. You register no operator: each launch becomes one generic
    operator, which mutates the tensors that the kernel may write. That is tested with PyTorch
    2.11 and 2.13. On PyTorch 2.4 every launch breaks the graph.

    - Compile kernels outside the compiled function. A kernel that has been traced stays loaded
      until the process ends.
    - Arguments may be tensors, Python numbers, `bytes` and `None`, also inside `reads`,
      `writes`, `strided`, `address_of` and `as_is`. Each value of a `float` is a compilation of
      its own, so pass one that changes in a tensor.
    - A launch breaks the graph if it writes no tensor, uses a `__device__` variable, has
      `retain`, or has any other sort of argument. With `fullgraph=True` the error then names
      `launch_that_a_graph_cannot_describe`. Wrap such a launch, or a `Stream.launch`, in a
      `torch.library.custom_op`.
    - Compiled code keeps only the elements of a view. So a kernel must not index beyond its
      argument, even through `address_of`.

    Raises:
        UsageError: If no argument is a tensor of PyTorch or CuPy, or `Stream.launch` would
            refuse the launch.

    Example:
        ::

            x, y = torch.ones(n, device="cuda"), torch.zeros(n, device="cuda")
            kernel.launch(*tenure.cover(n, 256), 2.0, x, y, n)
    """
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        from . import _torch_operator

        _torch_operator.trace_launch(self, grid, block, arguments, options)
    else:
        _launch_on_current_stream(self, grid, block, arguments, options)


Kernel.launch = launch  # type: ignore[method-assign]
