"""Tenure against cuda.core, CuPy and PyTorch, in alternating pairs."""

import argparse
import itertools
import json
import os
import sys
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from textwrap import indent
from typing import Any

import tenure

Sample = Callable[[], float]
Sides = tuple[Sample, Sample]

EMPTY = 'extern "C" __global__ void empty(float*, float*, float*, int) {}'
WAIT = "stream.synchronize()"
LAUNCH = "kernel.launch(1, 32, a, b, c, 1)"
STREAM_LAUNCH = "stream.launch(kernel, 1, 32, a, b, c, 1)"
EXTENSION_LAUNCH = """
void launch(cudaStream_t stream, float* a, float* b, float* c, int n) {
  empty<<<1, 32, 0, stream>>>(a, b, c, n);
}"""
EXTENSION = """
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/utils/pybind.h>
void launch(cudaStream_t stream, float* a, float* b, float* c, int n);
void run(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c, int n) {
  for (const at::Tensor* x : {&a, &b, &c}) TORCH_CHECK(x->is_cuda() && x->is_contiguous());
  const c10::cuda::CUDAGuard guard(a.device());
  launch(c10::cuda::getCurrentCUDAStream(), a.data_ptr<float>(), b.data_ptr<float>(),
         c.data_ptr<float>(), n);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", run); }
"""


@dataclass
class Row:
    name: str
    against: str
    set_up: Callable[[], Sides]
    target: float | None = None
    pairs: int = 201


def timed(statement: str, calls: int, names: dict[str, Any], after: str = "pass") -> Sample:
    """Nanoseconds for each run of the statement. `after` is not timed."""
    timer, drain = timeit.Timer(statement, globals=names), timeit.Timer(after, globals=names)

    def sample() -> float:
        seconds = timer.timeit(calls)
        drain.timeit(1)
        return seconds * 1e9 / calls

    return sample


def quantile(values: list[float], fraction: float) -> float:
    return sorted(values)[int(fraction * (len(values) - 1))]


def compare(ours: Sample, baseline: Sample, pairs: int) -> dict[str, float]:
    for _ in range(1 + pairs // 20):
        ours()
        baseline()
    # Ours, the baseline and the baseline again, through all six orders.
    sides = ours, baseline, baseline
    samples: list[list[float]] = [[], [], []]
    for order in itertools.islice(itertools.cycle(itertools.permutations(range(3))), pairs):
        for side in order:
            samples[side].append(sides[side]())
    ratios, _, controls = ([a / b for a, b in zip(s, samples[1], strict=True)] for s in samples)
    return {
        "ours": quantile(samples[0], 0.5),
        "baseline": quantile(samples[1], 0.5),
        "ratio": quantile(ratios, 0.5),
        "low": quantile(ratios, 0.25),
        "high": quantile(ratios, 0.75),
        "control": quantile(controls, 0.5),
        "pairs": pairs,
    }


def imports(library: str, stream: int = -1) -> Sides:
    from cuda.core.utils import StridedMemoryView

    place = {"device": "cuda"} if library == "torch" else {}
    names = {
        "x": __import__(library).ones((64, 64), **place),
        "ours": tenure.from_dlpack,
        "theirs": StridedMemoryView.from_dlpack,
    }
    # Tenure's import is always safe for any stream. With -1 the baseline's is ordered with none.
    return timed("ours(x)", 512, names), timed(f"theirs(x, {stream})", 512, names)


def imports_on_side_stream() -> Sides:
    """Unlike the default stream, this one is fenced at once, and so is the baseline's."""
    import torch

    torch.cuda.set_stream(torch.cuda.Stream())
    return imports("torch", 1)


def launch_names(peer: str, on_side: bool = False) -> tuple[dict[str, Any], str]:
    """What a launch's statement can use, and the statement of the baseline."""
    import numpy
    import torch

    tensors = [torch.ones(1024, device="cuda") for _ in range(3)]
    device = tenure.Device.cuda(0)
    theirs = torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.default_stream() if on_side else theirs)
    names: dict[str, Any] = dict(zip("abc", tensors, strict=True))
    names |= {
        "stream": tenure.Stream.borrow(device, theirs),
        "kernel": tenure.compile(EMPTY, device).kernel("empty", "float*, float*, float*, int"),
        "one": numpy.int32(1),
    }
    if peer == "cuda.core":
        import cuda.core as core

        core.Device(0).set_current()
        program = core.Program(EMPTY, "c++", core.ProgramOptions(arch=f"sm_{device.architecture}"))
        names |= {
            "launch": core.launch,
            "queue": core.Device(0).create_stream(names["stream"]),
            "config": core.LaunchConfig(grid=1, block=32),
            "peer": program.compile("cubin").get_kernel("empty"),
        }
        baseline = "launch(queue, config, peer, a.data_ptr(), b.data_ptr(), c.data_ptr(), one)"
    else:
        import cupy

        names |= {name: cupy.ones(1024, dtype="float32") for name in "xyz"}
        names |= {"peer": cupy.RawKernel(EMPTY, "empty")}
        names |= {"queue": cupy.cuda.Stream.from_external(names["stream"])}
        names["queue"].use()
        baseline = "peer((1,), (32,), (x, y, z, one))"
    return names, baseline


def extension_launch() -> Callable[..., None]:
    """What one would write without Tenure: a pybind11 function with PyTorch's usual checks."""
    from torch.utils.cpp_extension import load_inline

    with tempfile.TemporaryDirectory() as folder:
        module = load_inline(
            "bench_extension",
            EXTENSION,
            EMPTY + EXTENSION_LAUNCH,
            extra_cflags=["-O2"],
            build_directory=folder,
            no_implicit_headers=True,
        )
    launch: Callable[..., None] = module.run
    return launch


def launches(
    ours: str = LAUNCH, peer: str = "cuda.core", on_side: bool = False, fresh: bool = False
) -> Sides:
    names, baseline = launch_names(peer, on_side)
    if "extension" in ours:
        names["extension"] = extension_launch()
    statements = [ours, baseline]
    after = WAIT
    if fresh:
        import torch

        # They are made, and freed, outside the time.
        def refill() -> None:
            made = [[torch.empty(1024, device="cuda") for _ in range(3)] for _ in range(128)]
            names.update(made=made, sets=iter(made))

        refill()
        names["refill"] = refill
        statements = [f"a, b, c = next(sets); {statement}" for statement in statements]
        after += "; refill()"
    return timed(statements[0], 128, names, after), timed(statements[1], 128, names, after)


def batched_launches(library: str) -> Sides:
    """128 launches, with an argument that differs at each. The baseline has the same loop."""
    names, baseline = launch_names("cuda.core")
    stream = names["stream"]
    given = [stream.empty(1024, "float32") if library == "tenure" else names[x] for x in "abc"]
    names |= dict(zip("xyz", given, strict=True), turns=itertools.count(1, 128))
    loop = "first = next(turns)\nfor i in range(first, first + 128): "
    start = "stream.launch(kernel, " if library == "tenure" else "kernel.launch("
    ours = loop + start + "1, 32, x, y, z, i)"
    sides = (
        timed(f"with stream.batch(exclusive=True):\n{indent(ours, ' ')}", 1, names, WAIT),
        timed(loop + baseline, 1, names, WAIT),
    )
    return (lambda: sides[0]() / 128), (lambda: sides[1]() / 128)


def simulation(way: str) -> Sides:
    """200 steps of the heat example and one residual, to the end, for each launch."""
    import cupy
    import heat
    import numpy

    cupy.cuda.Stream.null.use()
    plate, steps = heat.Plate(), 200
    launches = plate.launches
    raw = [
        (
            cupy.RawKernel(heat.SOURCE, kernel.name),
            tuple(numpy.int32(x) if isinstance(x, int) else x for x in arguments),
        )
        for kernel, arguments in launches
    ]
    grid, block = heat.GRID, heat.BLOCK
    current, own = tenure.current_stream(plate.temperature), tenure.Device.cuda(0).create_stream()

    def by_cupy() -> None:
        for kernel, arguments in raw * steps:
            kernel(grid, block, arguments)

    def plain() -> None:
        for _ in range(steps):
            plate.step()

    def on_own_stream() -> None:
        with own.batch():
            for kernel, arguments in launches * steps:
                own.launch(kernel, grid, block, *arguments)
        current.wait(own)

    def per_launch(advance: Callable[[], None]) -> Sample:
        names = {"advance": advance, "plate": plate}
        sample = timed("advance(); plate.residual()", 1, names)
        return lambda: sample() / (steps * len(launches))

    ours = {"plain": plain, "batch": lambda: plate.advance(steps), "own": on_own_stream}[way]
    return per_launch(ours), per_launch(by_cupy)


def copies(shape: tuple[int, ...], axes: tuple[int, ...], dtype: str) -> Sides:
    import torch

    x = torch.ones(shape, dtype=getattr(torch, dtype), device="cuda").permute(axes)
    names = {"x": x, "stream": tenure.current_stream(x), "wait": torch.cuda.synchronize}
    return (
        timed("stream.contiguous(x); wait()", 1, names, WAIT),
        timed("x.contiguous(); wait()", 1, names, WAIT),
    )


VIEW = "cuda.core StridedMemoryView.from_dlpack(x, -1)"
ORDERED = "cuda.core StridedMemoryView.from_dlpack(x, 1)"
BARE = "cuda.core launch on data_ptr()"
TORCH = "torch contiguous()"
CUPY = "CuPy RawKernel"
ROWS = [
    Row("Python import, torch", VIEW, lambda: imports("torch")),
    Row("Python import, NumPy", VIEW, lambda: imports("numpy")),
    Row("Python import, CuPy", VIEW, lambda: imports("cupy")),
    Row("Python import, torch, both ordered", ORDERED, lambda: imports("torch", 1)),
    Row("Python import, CuPy, both ordered", ORDERED, lambda: imports("cupy", 1)),
    Row("transpose 8192 x 8192 float32", TORCH, lambda: copies((8192, 8192), (1, 0), "float32"), 1),
    Row("transpose 8192 x 8192 float16", TORCH, lambda: copies((8192, 8192), (1, 0), "float16"), 1),
    Row("NCHW to NHWC float32", TORCH, lambda: copies((64, 256, 56, 56), (0, 2, 3, 1), "float32")),
    Row("swap outer axes float32", TORCH, lambda: copies((512, 512, 128), (1, 0, 2), "float32")),
    Row("Python import, torch on a side stream", ORDERED, imports_on_side_stream),
    Row("Python launch, 3 torch tensors", BARE, launches, 1.45),
    Row("Python launch, 3 fresh torch tensors", BARE, lambda: launches(fresh=True), 1.5),
    Row("Python launch in a batch, 3 torch tensors", BARE, lambda: batched_launches("torch"), 0.8),
    Row("Python launch in a batch, 3 tensors", BARE, lambda: batched_launches("tenure"), 0.35),
    Row("Python launch, 3 torch tensors, stream kept", BARE, lambda: launches(STREAM_LAUNCH)),
    Row(
        "Python launch, 3 torch tensors, side stream",
        BARE,
        lambda: launches(STREAM_LAUNCH, on_side=True),
    ),
    Row("Python launch, 3 torch tensors, by CuPy", CUPY, lambda: launches(peer="cupy")),
    Row("Python launch by a C++ extension", BARE, lambda: launches("extension(a, b, c, 1)")),
    Row("Python simulation on CuPy arrays", CUPY, lambda: simulation("plain"), 1.2, 61),
    Row("Python simulation in a batch", CUPY, lambda: simulation("batch"), 0.45, 61),
    Row("Python simulation in a batch, own stream", CUPY, lambda: simulation("own"), 0.45, 61),
]


def run(row: Row, path: str | None) -> bool:
    record: dict[str, object] = {"name": row.name, "against": row.against, "unit": "ns"}
    if row.target:
        record["target"] = row.target
    ok = True
    try:
        if tenure.Device.cuda_count() == 0:
            record["skipped"] = line = "needs a GPU"
            ok = not os.environ.get("TENURE_REQUIRE_GPU")
        else:
            found = compare(*row.set_up(), row.pairs)
            record |= found
            line = (
                "{ours:10.1f} /{baseline:10.1f} ns  = {ratio:6.3f} [{low:.3f}, {high:.3f}] "
                "control {control:.3f}".format(**found)
            )
            if row.target:
                met = found["ratio"] <= row.target
                line += f" target {row.target} {'met' if met else 'MISSED'}"
    except Exception as error:
        record["failed"] = line = repr(error)
        ok = False
    print(f"{row.name:44} {line}", flush=True)
    if path:
        with open(path, "a") as file:
            print(json.dumps(record), file=file)
    return ok


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", default="", help="run the rows whose name has this text")
    parser.add_argument("--json", help="append a line of JSON for each row to this file")
    options = parser.parse_args()
    outcomes = [run(row, options.json) for row in ROWS if options.filter in row.name]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
