"""Heat that spreads through a plate until it settles: four small kernels a step, on CuPy's arrays.

Each kernel takes about a microsecond, which is less than its launch. So the steps go in a batch,
and Tenure replays them as a graph. Between batches CuPy computes a residual, and the host reads it.
"""

import sys
import time
from typing import Any

import tenure

SIZE = 64
GRID, BLOCK = tenure.cover((SIZE, SIZE), (32, 8))
SOURCE = """
#define CELL                                             \\
  const int x = blockIdx.x * blockDim.x + threadIdx.x;   \\
  const int y = blockIdx.y * blockDim.y + threadIdx.y;   \\
  const int i = y * n + x;                               \\
  if (x >= n || y >= n) return;

// The heat that flows from each cell to its neighbour in the next column, and in the next row.
extern "C" __global__ void flow_east(float* east, const float* t, const float* k, int n) {
  CELL east[i] = x + 1 < n ? 0.5f * (k[i] + k[i + 1]) * (t[i] - t[i + 1]) : 0;
}
extern "C" __global__ void flow_south(float* south, const float* t, const float* k, int n) {
  CELL south[i] = y + 1 < n ? 0.5f * (k[i] + k[i + n]) * (t[i] - t[i + n]) : 0;
}

// What each cell gains. The first and last columns are held at their temperatures.
extern "C" __global__ void balance(float* gain, const float* east, const float* south, int n) {
  CELL gain[i] = x == 0 || x == n - 1
                     ? 0
                     : east[i - 1] - east[i] + (y > 0 ? south[i - n] : 0) - south[i];
}
extern "C" __global__ void warm(float* t, const float* gain, int n) {
  CELL t[i] += 0.24f * gain[i];
}
"""


class Plate:
    """Hot on the left and cold on the right, with a patch that conducts badly in the middle."""

    def __init__(self) -> None:
        import cupy

        t, k, east, south, gain = (cupy.zeros((SIZE, SIZE), "float32") for _ in range(5))
        t[:, 0] = 1
        k[:] = 1
        k[SIZE // 4 : -SIZE // 4, SIZE // 4 : -SIZE // 4] = 0.2
        self.temperature, self.east, self.gain = t, east, gain
        code = tenure.compile(SOURCE, t.device)
        self.launches: list[tuple[tenure.Kernel, tuple[Any, ...]]] = [
            (code.kernel("flow_east"), (east, t, k, SIZE)),
            (code.kernel("flow_south"), (south, t, k, SIZE)),
            (code.kernel("balance"), (gain, east, south, SIZE)),
            (code.kernel("warm"), (t, gain, SIZE)),
        ]

    def step(self) -> None:
        for kernel, arguments in self.launches:
            kernel.launch(GRID, BLOCK, *arguments)

    def advance(self, steps: int) -> None:
        with tenure.current_stream(self.temperature).batch(exclusive=True):
            for _ in range(steps):
                self.step()

    def residual(self) -> float:
        return float(abs(self.gain).max())


def main() -> int:
    if tenure.Device.cuda_count() == 0:
        print("this example needs a GPU")
        return 77
    plate, start = Plate(), time.perf_counter()
    for steps in range(1000, 100_000, 1000):
        plate.advance(1000)
        if (residual := plate.residual()) < 1e-6:
            print(f"settled after {steps} steps, in {time.perf_counter() - start:.2f} s")
            break
    # Once the plate has settled, as much heat leaves on the right as enters on the left.
    entering, leaving = float(plate.east[:, 0].sum()), float(plate.east[:, -2].sum())
    print(f"residual {residual:.1e}; {entering:.4f} enters, and {leaving:.4f} leaves")
    return 0 if abs(entering - leaving) < 0.01 * entering else 1


if __name__ == "__main__":
    sys.exit(main())
