"""A kernel inside jax.jit. XLA allocates the result, and lends its stream and its buffers."""

import sys
from typing import Any

import tenure

SOURCE = """
extern "C" __global__ void cube(float* out, const float* x, long long n) {
  const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] * x[i] * x[i];
}
"""


def main() -> int:
    if tenure.Device.cuda_count() == 0:
        print("this example needs a GPU")
        return 77
    import jax
    import numpy
    from jax.experimental.buffer_callback import buffer_callback

    gpu = tenure.Device.cuda(0)
    kernel = tenure.compile(SOURCE, gpu).kernel("cube")

    def launch(context: Any, out: Any, x: Any) -> None:
        n = int(numpy.prod(x.shape))
        tenure.Stream.borrow(gpu, context.stream).launch(kernel, *tenure.cover(n, 256), out, x, n)

    def cube(x: jax.Array) -> jax.Array:
        return buffer_callback(launch, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    step = jax.jit(lambda x: cube(x + 1) - 1)

    for rows in (1, 1000):
        x = numpy.linspace(0, 2, rows * 300, dtype="float32").reshape(rows, 300)
        numpy.testing.assert_allclose(step(x), (x + 1) ** 3 - 1, atol=1e-5)
    print("equal to NumPy's result")
    return 0


if __name__ == "__main__":
    sys.exit(main())
