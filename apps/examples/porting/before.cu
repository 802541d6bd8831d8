/// A plain CUDA program: nvcc before.cu -lcublas
#include "network.cuh"

cudaStream_t compute, monitor;
cudaEvent_t computed, measured;
cublasHandle_t blas;

float* upload(const std::vector<float>& values) {
  float* copy = NULL;
  require(cudaMalloc(&copy, values.size() * sizeof(float)));
  require(cudaMemcpy(copy, values.data(), values.size() * sizeof(float), cudaMemcpyDefault));
  return copy;
}

void step(const float* weights, const float* biases, float* state, float* hidden, float* energy) {
  for (int i = 0; i < layers; ++i) {
    project(compute, blas, weights + i * width * width, state, hidden);
    const Layer layer = {hidden, biases + i * width, state};
    activate<<<ceil(1.0 * width / threads), threads, 0, compute>>>(layer, width);
  }
  require(cudaEventRecord(computed, compute));
  require(cudaStreamWaitEvent(monitor, computed));
  measure<<<1, 1, 0, monitor>>>(energy, state, width);
  require(cudaEventRecord(measured, monitor));
  require(cudaStreamWaitEvent(compute, measured));
}

int main() {
  require(cudaStreamCreate(&compute));
  require(cudaStreamCreate(&monitor));
  require(cudaEventCreate(&computed));
  require(cudaEventCreate(&measured));
  require(cublasCreate(&blas));

  const float shape[2] = {0.9F, 1.7F};
  require(cudaMemcpyToSymbol(curve, shape, sizeof shape));
  float* weights = upload(noise(layers * width * width));
  float* biases = upload(noise(layers * width));
  float* state = upload(noise(width));
  float *hidden = NULL, *energies = NULL;
  require(cudaMalloc(&hidden, width * sizeof(float)));
  require(cudaMalloc(&energies, steps * sizeof(float)));

  for (int t = 0; t < steps; ++t) step(weights, biases, state, hidden, energies + t);
  for (float* memory : {weights, biases, state, hidden}) require(cudaFree(memory));

  float results[steps];
  require(cudaMemcpy(results, energies, sizeof results, cudaMemcpyDefault));
  require(cudaFree(energies));
  require(cublasDestroy(blas));
  for (float energy : results) printf("%a\n", energy);
}
