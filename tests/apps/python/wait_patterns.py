"""Usual ways to order streams, for test_foreign_waits.py. Each has its wait only if `waits`."""

import json

from helpers import KERNELS, framework

import tenure

N = 1 << 16
PATTERNS = {}
torch = cupy = twice = None


def pattern(function):
    PATTERNS[function.__name__] = function
    return function


def handover(name, order):
    """A kernel on a side stream writes, `order(side, main)` runs, and a kernel on `main` reads."""

    def run(waits):
        x, y = torch.ones(2, N, device="cuda")
        side = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            twice.launch(64, 256, x, x, N)
        if waits:
            order(side, torch.cuda.current_stream())
        twice.launch(64, 256, y, x, N)

    PATTERNS[name] = run


def through_a_third_stream(side, main):
    third = torch.cuda.Stream()
    third.wait_stream(side)
    main.wait_stream(third)


def poll(subject):
    while not subject.query():
        pass


def read_back(side, _):
    with torch.cuda.stream(side):
        torch.ones(1, device="cuda").item()


def by_autograd(side, _):
    with torch.cuda.stream(side):
        loss = torch.ones(1, device="cuda", requires_grad=True).exp()
    loss.backward()


def by_tenure(side, main):
    gpu = tenure.Device.cuda(0)
    tenure.Stream.borrow(gpu, main).wait(tenure.Event.borrow(gpu, side.record_event()))


handover("wait_stream", lambda side, main: main.wait_stream(side))
handover("wait_event", lambda side, main: main.wait_event(side.record_event()))
handover("a third stream", through_a_third_stream)
handover("Event.synchronize", lambda side, _: side.record_event().synchronize())
handover("Stream.synchronize", lambda side, _: side.synchronize())
handover("torch.cuda.synchronize", lambda *_: torch.cuda.synchronize())
handover("Event.query", lambda side, _: poll(side.record_event()))
handover("Stream.query", lambda side, _: poll(side))
handover("item", read_back)
handover("backward", by_autograd)
handover("PyTorch's event, awaited by Tenure", by_tenure)


@pattern
def prefetcher(waits):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    total = torch.zeros(N, device="cuda")

    def fetch():
        with torch.cuda.stream(side):
            batch = torch.ones(N).pin_memory().cuda(non_blocking=True)
            twice.launch(64, 256, batch, batch, N)
        return batch

    coming = fetch()
    for _ in range(5):
        if waits:
            main.wait_stream(side)
        batch, coming = coming, fetch()
        twice.launch(64, 256, total, batch, N)


@pattern
def warm_up_for_a_graph(waits):
    x, y = torch.ones(2, N, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    twice.launch(64, 256, x, x, N)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            twice.launch(64, 256, y, x, N)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            twice.launch(64, 256, y, x, N)
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    twice.launch(64, 256, x, y, N)


def cupy_handover(name, order):
    def run(waits):
        # An import of its own, since the check forgets a passed array once its work has finished.
        x = tenure.from_dlpack(cupy.ones(N, "float32"))
        y, side, main = (
            cupy.ones(N, "float32"),
            *(cupy.cuda.Stream(non_blocking=True) for _ in "ab"),
        )
        cupy.cuda.Device().synchronize()
        with side:
            twice.launch(64, 256, x, cupy.ones(N, "float32"), N)
        if waits:
            order(side, main)
        with main:
            twice.launch(64, 256, y, x, N)

    PATTERNS[name] = run


def by_event(side, _):
    event = cupy.cuda.Event()
    event.record(side)
    event.synchronize()


def until_done(subject):
    while not subject.done:
        pass


cupy_handover("CuPy's Stream.done", lambda side, _: until_done(side))
cupy_handover("CuPy's Event.done", lambda side, _: until_done(side.record()))
cupy_handover("CuPy's wait_event", lambda side, main: main.wait_event(side.record()))
cupy_handover("CuPy's Event.synchronize", by_event)
cupy_handover("CuPy's Stream.synchronize", lambda side, _: side.synchronize())


def main():
    global torch, cupy, twice
    torch, cupy = framework("torch"), framework("cupy")
    twice = tenure.compile(KERNELS, tenure.Device.cuda(0)).kernel("twice")
    outcomes = {name: ([], []) for name in PATTERNS}
    for name, run in PATTERNS.items():
        for waits, found in zip((True, False), outcomes[name], strict=True):
            tenure.set_error_handler(lambda error, found=found: found.append(str(error)))
            run(waits)
            torch.cuda.synchronize()
            tenure.synchronize()
    print(json.dumps(outcomes))
