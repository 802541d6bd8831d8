"""Ways to pass a kernel argument, and a launch's size. They are Python so that Dynamo can trace."""

import operator
from collections.abc import Sequence
from typing import Any

# The extension module imports this file, so `_tenure.UsageError` is looked up only when raised.
import tenure


class Argument:
    """The result of `strided`, `address_of`, `unmanaged`, `reads`, `writes` or `as_is`."""

    __slots__ = ("_how", "_value")

    def __init__(self, how: str, value: Any) -> None:
        self._how = how
        self._value = value


def strided(tensor: object) -> Argument:
    """Passes a tensor with its shape and strides, for a `tenure::Strided` parameter."""
    return Argument("strided", tensor)


def address_of(tensor: object) -> Argument:
    """Passes the address of a tensor's first element, whatever its layout."""
    return Argument("address_of", tensor)


def unmanaged(address: int) -> Argument:
    """Passes an address that keeps nothing alive."""
    if not 0 <= operator.index(address) < 1 << 64:
        raise TypeError(f"unmanaged: {address} is not an address")
    return Argument("unmanaged", operator.index(address))


def reads(memory: object) -> Argument:
    """Says that a command only reads an argument, or what it retains or enqueues with."""
    return Argument("reads", memory)


def writes(memory: object) -> Argument:
    """Says that a command may write the memory, whatever the parameter's type says."""
    return Argument("writes", memory)


def as_is(argument: object) -> Argument:
    """Passes an argument's bits to a parameter of another type, on purpose."""
    return Argument("as_is", argument)


def cover(
    threads: int | Sequence[int], block: int | Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """(grid, block), with the smallest grid that gives each of `threads` a thread.

    Use it as `kernel.launch(*cover(n, 256), x, n)`. An axis that is left out has an extent of 1.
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
                f"cover {threads} threads with blocks of {block}: that cannot be done"
            )
        grid.append((count + size - 1) // size)
    return tuple(grid), sizes
