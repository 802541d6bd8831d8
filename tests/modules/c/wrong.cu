#include <tenure/cu.hpp>

void launch(const tenure::cu::Stream& stream, const tenure::cu::Kernel<void(float*, int)>& kernel,
            const tenure::cu::Buffer& x, float* raw) {
#if defined(COUNT)
  stream.launch(kernel, {}, x);
#elif defined(POINTER)
  stream.launch(kernel, {}, raw, 1);
#elif defined(NUMBER)
  stream.launch(kernel, {}, 1, 1);
#elif defined(MEMORY)
  stream.launch(kernel, {}, x, x);
#elif defined(FRACTION)
  stream.launch(kernel, {}, x, 1.5);
#elif defined(STRUCT)
  stream.launch(kernel, {}, x, tenure::cu::Dim3());
#elif defined(CONST)
  stream.launch(kernel, {}, tenure::cu::unmanaged<const float>(raw), 1);
#elif defined(CAPTURE)
  stream.invoke([raw](void*) { *raw = 0; });
#elif defined(RESULT)
  stream.invoke([](void*) { return 0; });
#endif
}
