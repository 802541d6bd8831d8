"""The one PyTorch operator that stands for every `Kernel.launch` in a compiled graph.

The operator's lists carry what varies from call to call: tensors, integers and floats. Its `plan`
is a string of words that says how to put them back together as the launch's arguments.

A traced launch calls a second operator, `prepare`, which decomposes into `launch`. It raises the
written tensors' versions while the graph is traced, so that PyTorch sees a write to a saved tensor.
"""

import ast
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ._arguments import Argument
from ._tenure import Kernel, _launch_on_current_stream, _traced_kernel

type Tensors = list[torch.Tensor]

# No `repr` has a tab in it.
SEPARATOR = "\t"
read_constant = functools.cache(ast.literal_eval)


def is_too_large(value: Any) -> bool:
    """Whether `value` is an integer that PyTorch's own, which are signed, cannot hold."""
    return isinstance(value, int) and statically_known_true(value >= 1 << 63)


class Encoder:
    """Sorts a launch's values into the operator's arguments. Dynamo traces this code."""

    def __init__(self) -> None:
        self.words: list[str] = []
        self.lists: dict[str, list[Any]] = {"written": [], "read": [], "int": [], "float": []}
        self.is_complete = True

    def add(self, value: Any, is_written: bool | None = None, is_marked: bool = False) -> None:
        """`is_written` is None where no tensor is allowed. Of nested marks, the outermost wins."""
        if isinstance(value, torch.Tensor) and is_written is not None:
            self.append("written" if is_written else "read", value)
        elif isinstance(value, Argument) and value._how != "unmanaged":
            self.words.append(value._how)
            if value._how in ("reads", "writes") and not is_marked:
                is_written, is_marked = value._how == "writes", True
            self.add(value._value, is_written, is_marked)
        elif isinstance(value, (tuple, list)):
            self.words.append(f"tuple:{len(value)}")
            for item in value:
                self.add(item)
        elif value is None or isinstance(value, (bool, bytes)) or is_too_large(value):
            self.words.append(f"constant:{value!r}")
        elif isinstance(value, (int, torch.SymInt)):
            self.append("int", value)
        elif isinstance(value, (float, torch.SymFloat)):
            self.append("float", value)
        elif isinstance(value, complex):
            self.words.append(f"complex:{value!r}")
        else:
            self.is_complete = False

    def append(self, name: str, value: Any) -> None:
        self.words.append(name)
        self.lists[name].append(value)


def decode(word: str, words: Iterator[str], lists: dict[str, Iterator[Any]]) -> Any:
    """The value that begins with `word`."""
    if word in lists:
        return next(lists[word])
    kind, _, text = word.partition(":")
    if kind == "tuple":
        return tuple(decode(next(words), words, lists) for _ in range(int(text)))
    if kind == "constant":
        return read_constant(text)
    if kind == "complex":
        return complex(text)
    return Argument(word, decode(next(words), words, lists))


def run(
    plan: str, written: Tensors, read: Tensors, integers: list[int], floats: list[float]
) -> None:
    words = iter(plan.split(SEPARATOR))
    lists: dict[str, Iterator[Any]] = {
        "written": iter(written),
        "read": iter(read),
        "int": iter(integers),
        "float": iter(floats),
    }
    kernel = _traced_kernel(int(next(words)))
    grid, block, arguments = (decode(next(words), words, lists) for _ in range(3))
    options = {name: decode(next(words), words, lists) for name in words}
    _launch_on_current_stream(kernel, grid, block, arguments, options)


def prepare(
    plan: str, written: Tensors, read: Tensors, integers: list[int], floats: list[float]
) -> None:
    """Runs as PyTorch traces the graph, and leaves only `launch` in it."""
    # So that overwriting a tensor that autograd has saved is an error, as in eager mode.
    torch.autograd.graph.increment_version(written)
    # PyTorch may give the kernel copies, and keeps tensors aliased only if all are mutated.
    given = {"written": iter(written), "read": iter(read)}
    lists: dict[str, Tensors] = {"written": [], "read": []}
    words = plan.split(SEPARATOR)
    for index, word in enumerate(words):
        if word in given:
            tensor = next(given[word])
            if any(torch._C._is_alias_of(tensor, each) for each in written):
                words[index] = "written"
            lists[words[index]].append(tensor)
    torch.ops.tenure.launch(SEPARATOR.join(words), *lists.values(), integers, floats)


SCHEMA = "(str plan, Tensor(a!)[] written, Tensor[] read, SymInt[] integers, float[] floats) -> ()"
library = torch.library.Library("tenure", "DEF")
library.define("prepare" + SCHEMA)
library.impl("prepare", prepare, "CompositeImplicitAutograd")
library.define(
    "launch" + SCHEMA,
    # Without this tag, Inductor could change the strides of a tensor that the kernel gets.
    tags=[getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)],
)
library.impl("launch", run, "CompositeExplicitAutograd")
torch.library.register_fake("tenure::launch", lambda *_: None, lib=library)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def launch_that_a_graph_cannot_describe(*launch: Any) -> None:
    """Breaks the graph. With `fullgraph=True`, PyTorch's error names this function."""
    _launch_on_current_stream(*launch)


def trace_launch(
    kernel: Kernel, grid: Any, block: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> None:
    # The key is None if Dynamo has given up and runs this function as it is. PyTorch 2.4 cannot
    # read the key as it traces, and would take `is None` for false.
    if not isinstance(kernel._tracing_key, str):
        launch_that_a_graph_cannot_describe(kernel, grid, block, arguments, options)
        return
    number, modes, variables = kernel._tracing_key.split(" ")
    encoder = Encoder()
    encoder.add(grid)
    encoder.add(block)
    encoder.words.append(f"tuple:{len(arguments)}")
    for index, value in enumerate(arguments):
        encoder.add(value, modes[index : index + 1] != "r")
    for name, value in options.items():
        encoder.words.append(name)
        encoder.add(value)
    # The compiler orders and removes operators by their tensors alone.
    has_hidden_effects = variables != "0" or "retain" in options or not encoder.lists["written"]
    if has_hidden_effects or not encoder.is_complete:
        launch_that_a_graph_cannot_describe(kernel, grid, block, arguments, options)
        return
    with torch.no_grad():  # As in eager mode, autograd does not record a launch.
        torch.ops.tenure.prepare(SEPARATOR.join([number, *encoder.words]), *encoder.lists.values())
