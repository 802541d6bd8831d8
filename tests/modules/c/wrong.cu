#include <tenure/cu.hpp>

struct Job {
  int n;
  tenure::cu::Tensor tensors[2];
};

#ifdef TEMPLATE
template <class T>
__global__ void generic(T* /*values*/) {}
#endif

void launch(const tenure::cu::Stream& stream, const tenure::cu::Kernel<void(float*, int)>& kernel,
            const tenure::cu::Buffer& x, float* raw) {
#if defined(COUNT)
  stream.launch(kernel, {}, x);
#elif defined(POINTER)
  stream.launch(kernel, {}, static_cast<const float*>(raw), 1);
#elif defined(NUMBER)
  stream.launch(kernel, {}, 1, 1);
#elif defined(MEMORY)
  stream.launch(kernel, {}, x, x);
#elif defined(STRUCT)
  stream.launch(kernel, {}, x, tenure::cu::Dim3());
#elif defined(BRACES)
  stream.launch(kernel, {}, x, {1, 2});
#elif defined(HANDLE)
  stream.launch(tenure::cu::Kernel<void(Job)>(), {}, Job{});
#elif defined(COPY)
  stream.copy(raw, static_cast<const void*>(raw), 4);
#elif defined(TEMPLATE)
  stream.launch(generic, {}, raw);
#elif defined(CAPTURE)
  stream.invoke([raw](void*) { *raw = 0; });
#elif defined(RESULT)
  stream.invoke([](void*) { return 0; });
#endif
}
