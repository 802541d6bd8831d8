"""RMSNorm as a PyTorch module with Tenure's kernels, and a small transformer trained with it.

The module works with autograd, autocast, checkpointing, torch.compile and CUDA graphs. It registers
no operator, calls no record_stream and keeps no list of tensors.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import tenure

BLOCK = 256
SOURCE = """
#include <cuda_bf16.h>
using T = ELEMENT;

// The sum over the block, for every thread.
__device__ float block_sum(float value) {
  __shared__ float of_warp[BLOCK / 32];
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0;
  for (float part : of_warp) sum += part;
  return sum;
}

// One block for each row. `scale` is kept for the backward pass.
extern "C" __global__ void forward(T* y, float* scale, const T* x, const float* weight, int width,
                                   float epsilon) {
  const long long row = blockIdx.x * (long long)width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += BLOCK) squares += float(x[row + i]) * float(x[row + i]);
  const float s = rsqrtf(block_sum(squares) / width + epsilon);
  if (threadIdx.x == 0) scale[blockIdx.x] = s;
  for (int i = threadIdx.x; i < width; i += BLOCK) y[row + i] = float(x[row + i]) * s * weight[i];
}

extern "C" __global__ void input_gradient(T* dx, const T* dy, const T* x, const float* weight,
                                          const float* scale, int width) {
  const long long row = blockIdx.x * (long long)width;
  float dot = 0;
  for (int i = threadIdx.x; i < width; i += BLOCK)
    dot += float(dy[row + i]) * weight[i] * float(x[row + i]);
  const float s = scale[blockIdx.x];
  const float pull = block_sum(dot) * s * s / width;
  for (int i = threadIdx.x; i < width; i += BLOCK)
    dx[row + i] = s * (float(dy[row + i]) * weight[i] - float(x[row + i]) * pull);
}

// One block for each column.
extern "C" __global__ void weight_gradient(float* dw, const T* dy, const T* x, const float* scale,
                                           long long rows, int width) {
  float sum = 0;
  for (long long row = threadIdx.x; row < rows; row += BLOCK) {
    const long long at = row * width + blockIdx.x;
    sum += float(dy[at]) * float(x[at]) * scale[row];
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) dw[blockIdx.x] = sum;
}
"""
TYPES = {torch.float32: "float", torch.bfloat16: "__nv_bfloat16"}


def compile_kernels(element: str, device: torch.device) -> dict[str, tenure.Kernel]:
    code = tenure.compile(SOURCE, device, defines={"ELEMENT": element, "BLOCK": BLOCK})
    return {name: code.kernel(name) for name in code.kernel_names()}


class Normalise(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, kernels: Any) -> Tensor:
        y, scale = torch.empty_like(x), x.new_empty(x.shape[:-1], dtype=torch.float32)
        kernels["forward"].launch(scale.numel(), BLOCK, y, scale, x, weight, x.shape[-1], epsilon)
        ctx.save_for_backward(x, weight, scale)
        ctx.kernels = kernels
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        dy, dx, dw = dy.contiguous(), torch.empty_like(x), torch.empty_like(weight)
        rows, width = scale.numel(), x.shape[-1]
        ctx.kernels["input_gradient"].launch(rows, BLOCK, dx, dy, x, weight, scale, width)
        ctx.kernels["weight_gradient"].launch(width, BLOCK, dw, dy, x, scale, rows, width)
        return dx, dw, None, None


class RMSNorm(nn.Module):  # type: ignore[misc]
    """Takes float32 or bfloat16. The weight is float32."""

    def __init__(self, width: int, epsilon: float = 1e-6, device: str = "cuda") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width, device=device))
        self.epsilon = epsilon
        self.kernels = {
            dtype: compile_kernels(element, self.weight.device) for dtype, element in TYPES.items()
        }

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype not in self.kernels or x.shape[-1:] != self.weight.shape:
            raise ValueError("RMSNorm takes float32 or bfloat16, with its width as the last axis")
        return Normalise.apply(x.contiguous(), self.weight, self.epsilon, self.kernels[x.dtype])


class PyTorchRMSNorm(nn.RMSNorm):  # type: ignore[misc]
    """The same by PyTorch's own operator."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6, device="cuda")

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).to(x.dtype)


# The rest is a model to try it on.

type Norm = Callable[[int], nn.Module]
TOKENS, WIDTH, HEADS = 64, 128, 4


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.first_norm, self.second_norm = norm(WIDTH), norm(WIDTH)
        self.split, self.join = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.split(self.first_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.join(seen.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second_norm(x))))


def transformer(norm: Norm) -> nn.Sequential:
    torch.manual_seed(0)
    layers = [Layer(norm) for _ in range(2)]
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), *layers, nn.Linear(WIDTH, TOKENS)).cuda()


def batches(steps: int) -> Tensor:
    """Sequences that count up, each in steps of its own, so that the model needs attention."""
    random = torch.Generator().manual_seed(0)
    start, step = torch.randint(TOKENS, (2, steps, 64, 1), generator=random)
    return ((start + (step % 4 + 1) * torch.arange(33)) % TOKENS).cuda()


def loss_of(model: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def train(norm: Norm, steps: int = 200) -> list[float]:
    model = transformer(norm)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4)
    losses = []
    for tokens in batches(steps):
        optimiser.zero_grad()
        loss = loss_of(model, tokens)
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return [float(loss) for loss in losses]


def main() -> int:
    if tenure.Device.cuda_count() == 0:
        print("this example needs a GPU")
        return 77
    ours, theirs = train(RMSNorm), train(PyTorchRMSNorm)
    print("step  Tenure  PyTorch")
    for step in (0, 49, 99, 149, 199):
        print(f"{step + 1:4}  {ours[step]:6.4f}  {theirs[step]:7.4f}")
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0.002)
    return 0


if __name__ == "__main__":
    sys.exit(main())
