// Each kernel uses one thread for each result. A pointer to const tells Tenure that the kernel only
// reads that argument, and the ordered streams use this to decide which work must wait.

__device__ inline int position() { return int(blockIdx.x * blockDim.x + threadIdx.x); }

// c = a b, where either may be stored transposed.
extern "C" __global__ void multiply(float* c, const float* a, const float* b, int rows, int columns,
                                    int inner, bool turn_a, bool turn_b) {
  if (position() >= rows * columns) return;
  const int row = position() / columns;
  const int column = position() % columns;
  float sum = 0;
  for (int k = 0; k < inner; ++k) {
    sum += a[turn_a ? k * rows + row : row * inner + k] *
           b[turn_b ? column * inner + k : k * columns + column];
  }
  c[position()] = sum;
}

extern "C" __global__ void activate(float* x, int size) {
  if (const int i = position(); i < size) x[i] = tanhf(x[i]);
}

extern "C" __global__ void activate_backward(float* slope, const float* output, int size) {
  if (const int i = position(); i < size) slope[i] *= 1 - output[i] * output[i];
}

extern "C" __global__ void add_scaled(float* to, const float* from, float factor, int size) {
  if (const int i = position(); i < size) to[i] += factor * from[i];
}
