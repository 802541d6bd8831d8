/// The port: nvcc after.cu $(pkg-config --cflags --libs tenure) -lcublas
#include <tenure/cu.hpp>

#include "network.cuh"

namespace cu = tenure::cu;

cu::Stream compute, monitor;
cu::Owned<cublasHandle_t> blas;

float* upload(const std::vector<float>& values) {
  float* copy = compute.malloc<float>(values.size());
  compute.copy(copy, values.data(), values.size());
  return copy;
}

void step(const float* weights, const float* biases, float* state, float* hidden, float* energy) {
  for (int i = 0; i < layers; ++i) {
    compute.invoke(project, blas, weights + i * width * width, state, hidden);
    const Layer layer = {hidden, biases + i * width, state};
    compute.launch(activate, {ceil(1.0 * width / threads), threads}, layer, width);
  }
  monitor.wait(compute);
  monitor.launch(measure, {1, 1}, energy, state, width);
  compute.wait(monitor);
}

int main() {
  const cu::Device device = cu::Device::cuda(0);
  compute = device.create_stream();
  monitor = device.create_stream();
  compute.set_label("compute");
  monitor.set_label("monitor");
  cublasHandle_t handle;
  require(cublasCreate(&handle));
  blas = cu::own(handle, cublasDestroy, device);

  const float shape[2] = {0.9F, 1.7F};
  compute.copy(compute.global(curve), shape);
  float* weights = upload(noise(layers * width * width));
  float* biases = upload(noise(layers * width));
  float* state = upload(noise(width));
  float* hidden = compute.malloc<float>(width);
  float* energies = monitor.malloc<float>(steps);

  cu::batch(compute, [&] {
    for (int t = 0; t < steps; ++t) step(weights, biases, state, hidden, energies + t);
  });
  for (float* memory : {weights, biases, state, hidden}) cu::free(memory);  // The steps still run.

  float results[steps];
  monitor.copy(results, energies, steps);
  cu::free(energies);
  blas = {};
  for (float energy : results) printf("%a\n", energy);
}
