/// A shared object that launches through <tenure/cu.hpp>, and is then closed.
#include <tenure/cu.hpp>

namespace cu = tenure::cu;

namespace {

__device__ int flag;

__global__ void put(int* to, short value) { *to = value; }

__global__ void put_late(int* to) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  for (const long long start = clock64(); clock64() - start < 20000000;) {
  }
  *(to != nullptr ? to : &flag) = 1;
}

__global__ void get_flag(int* to) { *to = flag; }

__global__ void get(int* to, const int* from) { *to = *from; }

}  // namespace

/// Returns `value`, by way of the GPU. It uses much of the wrapper, so that all of that is linked.
extern "C" int echo(int value) {
  const cu::Stream stream = cu::Device::cuda(0).create_stream();
  const cu::Tensor x = stream.empty<int>({1});
  cu::ThrustAllocator allocator(stream);
  allocator.deallocate(allocator.allocate(1), 1);
  cu::batch(stream, [&] { stream.launch(put, {}, x, value); });
  stream.call([] {}, cu::own(0, [](int) {}));
  const int echoed = stream.download<int>(x)[0];
  cu::synchronize();
  return echoed;
}

/// Returns what a kernel reads of a variable that one on another ordered stream sets to 1.
extern "C" int read_across_streams() {
  const cu::Device gpu = cu::Device::cuda(0);
  const cu::Stream first = gpu.create_stream({0, true});
  const cu::Stream second = gpu.create_stream({0, true});
  const cu::Tensor seen = second.empty<int>({1});
  second.launch(get_flag, {}, seen);  // Loading it later would wait for the writer.
  second.synchronize();
  first.launch(put_late, {}, nullptr);
  second.launch(get_flag, {}, seen);
  const int value = second.download<int>(seen)[0];
  cu::synchronize();
  return value;
}

/// Returns what a programmatic launch with no wait reads of memory that its predecessor sets to 1.
extern "C" int read_without_a_wait() {
  const cu::Stream stream = cu::Device::cuda(0).create_stream();
  const cu::Tensor late = stream.upload(std::vector{0});
  const cu::Tensor seen = stream.empty<int>({1});
  stream.launch(get, {}, seen, late);
  cu::LaunchOptions early;
  early.programmatic = true;
  stream.launch(put_late, {}, late);
  stream.launch(get, early, seen, late);
  return stream.download<int>(seen)[0];
}
