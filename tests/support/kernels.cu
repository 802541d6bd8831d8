// The tests' kernels. NVRTC compiles them for a GPU, and the simulated driver runs them on the
// host, a thread at a time.

// NOLINTBEGIN(bugprone-macro-parentheses): `i` is a name to declare.
#define FOR_EACH(i, n)                                              \
  for (int i = int(blockIdx.x * blockDim.x + threadIdx.x); i < (n); \
       i += int(gridDim.x * blockDim.x))
// NOLINTEND(bugprone-macro-parentheses)

// Only a kernel that has a wait may start early. No test's grid reaches this one, so such a kernel
// can also end before its predecessor.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define MAY_START_EARLY \
  if (gridDim.z == 65535) asm volatile("griddepcontrol.wait;")
#else
#define MAY_START_EARLY
#endif

extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  FOR_EACH(i, n) y[i] += a * x[i];
}

extern "C" __global__ void assign(int* to, int value, int n) {
  MAY_START_EARLY;
  FOR_EACH(i, n) to[i] = value;
}

extern "C" __global__ void add(int* to, const int* from, int n) { FOR_EACH(i, n) to[i] += from[i]; }

// Its result shows the order of the kernels before it.
extern "C" __global__ void mix(unsigned* to, const unsigned* from, unsigned salt, int n) {
  FOR_EACH(i, n) to[i] = 31 * to[i] + from[i] + salt;
}

extern "C" __global__ void mix_bytes(unsigned char* to, const unsigned char* from, unsigned salt,
                                     int n) {
  FOR_EACH(i, n) to[i] = static_cast<unsigned char>(31U * to[i] + from[i] + salt);
}

extern "C" __global__ void flip_bytes(unsigned char* to, const unsigned char* from, int n) {
  FOR_EACH(i, n) to[i] ^= from[i];
}

extern "C" __global__ void nothing() { MAY_START_EARLY; }

struct Job {
  const int* from;
  int* to;
  int factor;
};

extern "C" __global__ void scale(Job job) { *job.to = *job.from * job.factor; }

extern "C" __global__ void gather(int* sum, const int* const* table, int n) {
  for (int i = 0; i < n; ++i) *sum += *table[i];
}

// Laid out as tenure::Strided<int, 2>.
struct Matrix {
  int* data;
  long long shape[2];
  long long strides[2];
};

extern "C" __global__ void add_matrix(int* to, Matrix from) {
  for (long long row = 0; row < from.shape[0]; ++row) {
    for (long long column = 0; column < from.shape[1]; ++column) {
      *to++ += from.data[row * from.strides[0] + column * from.strides[1]];
    }
  }
}

// As in the Python examples.
extern "C" __global__ void bias_gelu(float* out, const float* x, const float* bias, long long size,
                                     long long columns) {
  FOR_EACH(i, size) {
    const float v = x[i] + bias[i % columns];
    out[i] = 0.5F * v * (1.0F + erff(v * 0.70710678F));
  }
}

#ifdef __CUDA_ARCH__
__device__ unsigned multiprocessor() {
  unsigned id = 0;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}
#endif

// Notes where each block has run.
extern "C" __global__ void locate(int* to) { to[blockIdx.x] = int(multiprocessor()); }

extern "C" __global__ void crash() { __trap(); }

extern "C" __global__ void set_condition(unsigned long long condition, unsigned value) {
  cudaGraphSetConditional(condition, value);
}

extern "C" __global__ void count_down(unsigned long long condition, int* left) {
  cudaGraphSetConditional(condition, --*left > 0 ? 1 : 0);
}

// Lets a programmatic launch begin at once, and reads only some 20 ms later.
extern "C" __global__ void read_late(int* to, const int* from) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 40000000;) {
  }
#endif
  *to = *static_cast<const volatile int*>(from);
}

// Reads only after some 20 ms.
extern "C" __global__ void read_slowly(int* to, const int* from) {
#ifdef __CUDA_ARCH__
  for (const long long start = clock64(); clock64() - start < 40000000;) {
  }
#endif
  *to = *static_cast<const volatile int*>(from);
}

struct Padded {
  char factor;
  int* to;
};

extern "C" __global__ void multiply_padded(Padded job) { *job.to *= job.factor; }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define CLUSTER_OF(blocks) __cluster_dims__(blocks)
__device__ unsigned cluster_blocks() { return __clusterSizeInBlocks(); }
#else
#define CLUSTER_OF(blocks)
#ifdef __CUDA_ARCH__
__device__ unsigned cluster_blocks() { return 1; }
#endif
#endif

extern "C" __global__ void CLUSTER_OF(16) clustered(int* to) { to[blockIdx.x] = int(blockIdx.x); }

// Each notes how many blocks its cluster has.
extern "C" __global__ void measure_cluster(int* to) { *to = int(cluster_blocks()); }
extern "C" __global__ void CLUSTER_OF(2) measure_pair(int* to) { *to = int(cluster_blocks()); }
