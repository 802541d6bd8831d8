/// The kernels, the struct and the cuBLAS call of a small recurrent network. The port changes none.
#pragma once

#include <cublas_v2.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

enum { width = 512, layers = 4, steps = 100, threads = 128 };

__constant__ float curve[2];

struct Layer {
  const float* input;
  const float* bias;
  float* output;
};

__global__ void activate(Layer layer, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) layer.output[i] = curve[0] * tanhf(curve[1] * layer.input[i] + layer.bias[i]);
}

__global__ void measure(float* energy, const float* state, int n) {
  *energy = 0;
  for (int i = 0; i < n; ++i) *energy += state[i] * state[i];
}

void require(int status) {
  if (status == 0) return;
  fprintf(stderr, "a call failed with status %d\n", status);
  exit(1);
}

void project(cudaStream_t stream, cublasHandle_t blas, const float* w, const float* x, float* y) {
  const float one = 1, zero = 0;
  require(cublasSetStream(blas, stream));
  require(cublasSgemv(blas, CUBLAS_OP_T, width, width, &one, w, width, x, 1, &zero, y, 1));
}

std::vector<float> noise(int count) {
  std::vector<float> values(count);
  for (float& value : values) value = float(rand() % 2001 - 1000) / 10000;
  return values;
}
