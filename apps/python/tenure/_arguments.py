"""Ways to pass a kernel's arguments, and to size a launch."""

# These are written in Python so that torch.compile can trace them.

import operator
from collections.abc import Sequence
from typing import Any

# The extension module imports this file, so `_tenure.UsageError` is looked up only when raised.
import tenure


class Argument:
    """An argument of a command, with a note on how to pass it.

    `strided`, `address_of`, `unmanaged`, `reads`, `writes` and `as_is` return one; do not
    construct it yourself. `reads`, `writes` and `as_is` may wrap the others.
    """

    __slots__ = ("_how", "_value")

    def __init__(self, how: str, value: Any) -> None:
        self._how = how
        self._value = value


def strided(tensor: object) -> Argument:
    """Passes a tensor with its shape and strides, for a `tenure::Strided<T, Rank>` parameter.

    The kernel gets that type from `<tenure/strided.hpp>`. You need this call only if the
    kernel's types are unknown: otherwise a plain tensor is passed in this way already.

    Raises nothing.
    """
    return Argument("strided", tensor)


def address_of(tensor: object) -> Argument:
    """Passes the address of a tensor's first element, whatever the tensor's layout.

    Without it, a pointer parameter takes only a contiguous tensor. The tensor is still kept
    alive, and its dtype is still checked.

    Raises nothing.
    """
    return Argument("address_of", tensor)


def unmanaged(address: int) -> Argument:
    """Passes a bare address for a pointer parameter.

    The address keeps nothing alive, and neither ordered streams nor the race check see its use.
    Name the memory's owner in the launch's `retain`, or keep it alive yourself.

    Raises:
        TypeError: If `address` is not an integer from 0 to 2**64 - 1.
    """
    if not 0 <= operator.index(address) < 1 << 64:
        raise TypeError(f"unmanaged: {address} is not an address")
    return Argument("unmanaged", operator.index(address))


def reads(memory: object) -> Argument:
    """Marks memory that a command only reads.

    Use it on a kernel's argument, on an item of `retain`, or on what `Stream.enqueue` or
    `Stream.invoke` is given. Without a mark, a kernel reads what it takes by a pointer to
    `const`, and all other memory counts as written.

    Memory that is only read may be read-only, and keeps its version in PyTorch. Ordered streams
    and parallel batches let its readers run together.

    Example:
        ::

            stream.launch(kernel, *tenure.cover(n, 256), 2.0, tenure.reads(x), y, n)

    Raises nothing.
    """
    return Argument("reads", memory)


def writes(memory: object) -> Argument:
    """Marks memory that a command may write, whatever the parameter's type says.

    It goes wherever `reads` does. The command raises the version of a PyTorch tensor that is
    marked so, even if the kernel's types are unknown.

    Raises nothing.
    """
    return Argument("writes", memory)


def as_is(argument: object) -> Argument:
    """Passes an argument's bits with no conversion, and no check of their type.

    The size must still be the parameter's. A Python number has no size, so the launch refuses
    it: pass a scalar such as `numpy.int32(x)`.

    Raises nothing.
    """
    return Argument("as_is", argument)


def cover(
    threads: int | Sequence[int], block: int | Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns `(grid, block)`, with the smallest grid that has at least `threads` threads.

    Each argument is an integer or a sequence of them. An axis that is left out has an extent of
    1.

    Raises:
        UsageError: If a count of threads is negative, or an extent of the block is less than 1.

    Example:
        ::

            grid, block = tenure.cover((1920, 1080), (32, 8))  # (60, 135), (32, 8)
            stream.launch(kernel, *tenure.cover(n, 256), 2.0, x, y, n)
    """
    counts, sizes = (
        tuple(each) if isinstance(each, Sequence) else (each,) for each in (threads, block)
    )
    rank = max(len(counts), len(sizes))
    counts, sizes = (each + (1,) * (rank - len(each)) for each in (counts, sizes))
    grid = []
    for count, size in zip(counts, sizes, strict=True):
        if count < 0 or size < 1:
            raise tenure.UsageError(
                f"cover {threads} threads with blocks of {block}: that cannot be done; a count "
                "must not be negative, and a block needs at least one thread"
            )
        grid.append((count + size - 1) // size)
    return tuple(grid), sizes
