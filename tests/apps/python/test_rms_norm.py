"""The RMSNorm example, in each of the ways that PyTorch trains."""

import gc
import pickle

import pytest
from helpers import framework, run_script

import tenure

torch = framework("torch")
example = framework("rms_norm")
STEPS = 200


@pytest.fixture
def real_gpu(real_gpu):
    torch._dynamo.reset()
    return real_gpu


@pytest.mark.parametrize("name", example.TYPES.values())
def test_its_kernels_compile(name):
    assert bytes(tenure.compile(example.SOURCE, "sm_90", defines=[f"ELEMENT={name}", "BLOCK=256"]))


@pytest.mark.parametrize("dtype", example.TYPES)
@pytest.mark.parametrize("shape", [(7, 300), (0, 300), "transposed"])
def test_it_agrees_with_pytorch(real_gpu, dtype, shape):
    x = torch.randn((300, 7) if shape == "transposed" else shape, dtype=dtype, device="cuda")
    x = (x.T if shape == "transposed" else x).requires_grad_()
    norms, dy = (example.RMSNorm(300), example.PyTorchRMSNorm(300)), torch.randn_like(x)
    torch.nn.init.normal_(norms[0].weight)
    norms[1].load_state_dict(norms[0].state_dict())
    ours, theirs = ((y := norm(x), *torch.autograd.grad(y, (x, norm.weight), dy)) for norm in norms)
    torch.testing.assert_close(ours, theirs, rtol=2e-2 if dtype.itemsize == 2 else 1e-4, atol=1e-4)


def test_the_module_is_pickled_with_its_kernels(real_gpu):
    norm, x = example.RMSNorm(8), torch.randn(2, 8, device="cuda")
    assert torch.equal(pickle.loads(pickle.dumps(norm))(x), norm(x))


def test_the_check_is_silent_on_it_under_reduce_overhead(real_gpu):
    source = """
        import torch, rms_norm
        norm = torch.compile(rms_norm.RMSNorm(8), mode="reduce-overhead", fullgraph=True)
        for _ in range(4):
            x = torch.ones(2, 8, device="cuda", requires_grad=True)
            (total := norm(x * 3).sum()).backward()
            assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
            print(round(total.item()))
            norm.zero_grad()
    """
    assert run_script(source, TENURE_CHECK="1", PYTHONWARNINGS="ignore") == "16\n" * 4


def test_one_graph_serves_every_batch_size(real_gpu):
    norm, reference = example.RMSNorm(300), example.PyTorchRMSNorm(300)
    compiled = torch.compile(norm, fullgraph=True, dynamic=True)
    for rows in (7, 20, 33):
        x = torch.randn(rows, 300, device="cuda", requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=rows != 7):
            results = compiled(x), reference(x)
        ours, theirs = ((y, *torch.autograd.grad(y, x, x)) for y in results)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_a_wrong_dtype_is_refused(real_gpu, mode):
    norm = example.RMSNorm(8).to(torch.bfloat16)
    run = norm if mode == "eager" else torch.compile(norm, mode=mode, fullgraph=True)
    with pytest.raises(tenure.UsageError, match=r"'forward'.*argument 3 is memory of bfloat16"):
        run(torch.ones(2, 8, device="cuda"))


def graphed(step, tokens):
    given, side = tokens.clone(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(given)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(given)

    def replay(tokens):
        given.copy_(tokens)
        graph.replay()
        return loss

    return replay


def losses(norm, mode, steps=STEPS):
    model = run = example.transformer(norm)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4, capturable=True)
    if mode == "checkpoint":

        def run(x):
            return torch.utils.checkpoint.checkpoint_sequential(model, 3, x, use_reentrant=False)

    elif mode in ("default", "reduce-overhead"):
        run = torch.compile(model, mode=mode, fullgraph=True)

    def step(tokens):
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=mode == "autocast"):
            loss = example.loss_of(run, tokens)
        loss.backward()
        optimiser.step()
        return loss.detach()

    batches = example.batches(steps)
    take = graphed(step, batches[0]) if mode == "graph" else step
    return torch.stack([take(tokens).clone() for tokens in batches])


@pytest.mark.parametrize(
    "mode", ["eager", "autocast", "checkpoint", "graph", "default", "reduce-overhead"]
)
def test_its_loss_follows_pytorchs(real_gpu, mode):
    ours = losses(example.RMSNorm, mode)
    theirs = losses(example.PyTorchRMSNorm, mode if mode in ("autocast", "graph") else "eager")
    assert ours[-1] < ours[0] / 4
    torch.testing.assert_close(ours, theirs, rtol=0.03 if mode == "autocast" else 0.01, atol=0.002)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_training_takes_the_memory_of_bare_pointers(real_gpu, monkeypatch, mode):
    def peak():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        losses(example.RMSNorm, mode, 20)
        return torch.cuda.max_memory_reserved() - before

    def on_bare_pointers(kernel, grid, block, *arguments):
        bare = (tenure.unmanaged(a.data_ptr()) if torch.is_tensor(a) else a for a in arguments)
        tenure.current_stream(arguments[0]).launch(kernel, grid, block, *bare)

    ours = peak()
    monkeypatch.setattr(tenure.Kernel, "launch", on_bare_pointers)
    bare = peak()
    print(f"peak reserved, training, {mode}: {ours >> 20} MiB for {bare >> 20}")
    assert ours <= 1.1 * bare
