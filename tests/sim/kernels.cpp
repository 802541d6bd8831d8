/// Libraries and launches. A kernel is found by name in the image, and its host build is run.
#include <setjmp.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

#include "tests/sim/state.hpp"

namespace {

// NOLINTBEGIN(*-reserved-identifier, readability-identifier-naming): CUDA's own names.
struct Index {
  unsigned x, y, z;
} threadIdx, blockIdx, blockDim, gridDim;
sim::Share running_on;
unsigned cluster_blocks() { return sim::state().cluster_blocks; }
unsigned multiprocessor() { return running_on.first + blockIdx.x % running_on.count; }

#define __global__
#define __device__
#define __grid_constant__
#define __shared__ static
void __syncthreads() {}  // See `KernelCode::barriers`.
void __trap() { sim::state().dead = CUDA_ERROR_LAUNCH_FAILED; }
// Only the byte with the bit is touched: the rest of the word may be outside the allocation.
void atomicOr(unsigned* word, unsigned bit) {
  const int byte = std::countr_zero(bit) / 8;
  reinterpret_cast<unsigned char*>(word)[byte] |= static_cast<unsigned char>(bit >> 8 * byte);
}
void atomicAnd(unsigned* word, unsigned others) {
  const int byte = std::countr_one(others) / 8;
  reinterpret_cast<unsigned char*>(word)[byte] &= static_cast<unsigned char>(others >> 8 * byte);
}
void cudaGraphSetConditional(cuuint64_t handle, unsigned value) {
  sim::state().conditions[handle] = value;
}

/// The lanes of a warp take turns. One that comes to a shuffle whose values are not all known
/// leaves its own, and starts again later. That is sound if it writes nothing before its last.
struct Warp {
  std::vector<std::array<float, 32>> known;
  std::array<float, 32> offered{};
  std::size_t passed = 0;
  jmp_buf leave{};
} current_warp;

float __shfl_xor_sync(unsigned /*lanes*/, float value, int mask) {
  Warp& warp = current_warp;
  if (warp.passed < warp.known.size()) return warp.known[warp.passed++][threadIdx.x ^ mask];
  warp.offered[threadIdx.x] = value;
  _longjmp(warp.leave, 1);
}
// NOLINTEND(*-reserved-identifier, readability-identifier-naming)

}  // namespace

#pragma GCC diagnostic ignored "-Wunknown-pragmas"
#include "plugins/copy/kernels.cu"

namespace sim {

using namespace tenure::copying;

#include "tests/support/kernels.cu"

// As in the Python tests.
void take_half(unsigned short /*bits*/) {}

// As in apps/examples/pipeline.
void scramble(unsigned* to, const unsigned* from, int rounds, int size) {
  FOR_EACH(i, size) {
    to[i] = from[i];
    for (int round = 0; round < rounds; ++round) to[i] = (to[i] ^ to[i] >> 15U) * 2654435761U;
  }
}

namespace decode {
using half = _Float16;  // NOLINT(readability-identifier-naming): CUDA's own name.
#include "apps/examples/decode/kernels.cu"
}  // namespace decode

namespace training {
#include "apps/examples/data_parallel/kernels.cu"
}

/// One launch's arguments, copied.
struct Bound {
  std::function<void()> run_thread;
  std::vector<std::function<std::function<bool()>()>> memory;
};

struct KernelCode {
  std::string name;
  std::vector<std::size_t> sizes;
  std::function<Bound(void**)> bind;
  /// Threads run one at a time, so a block is run again for each barrier. That is sound for a
  /// kernel whose threads read only inputs before a barrier.
  int barriers = 0;
  /// Whether it shuffles. The block's x is then the lane.
  bool by_warps = false;
};

namespace {

template <class... T>
KernelCode code_of(const char* name, void (*kernel)(T...), int barriers = 0) {
  return {name,
          {sizeof(T)...},
          [kernel](void** values) {
            Bound bound;
            [[maybe_unused]] const auto take = [&]<class U>(std::type_identity<U>) {
              U value;
              std::memcpy(static_cast<void*>(&value), *values++, sizeof(U));
              if constexpr (std::is_pointer_v<U>) bound.memory.push_back(watch_pointer(value));
              if constexpr (std::is_same_v<U, Plan>) {
                bound.memory = {watch_pointer(value.to), watch_pointer(value.from)};
              }
              return value;
            };
            bound.run_thread = [kernel,
                                taken = std::tuple<T...>{take(std::type_identity<T>())...}] {
              std::apply(kernel, taken);
            };
            return bound;
          },
          barriers};
}

KernelCode by_warps(KernelCode code) {
  code.by_warps = true;
  return code;
}

/// False if it has stopped at a shuffle.
bool run_lane(const std::function<void()>& run_thread) {
  current_warp.passed = 0;
  if (_setjmp(current_warp.leave) != 0) return false;
  run_thread();
  return true;
}

void run_warp(const std::function<void()>& run_thread) {
  for (current_warp.known.clear();; current_warp.known.push_back(current_warp.offered)) {
    bool ended = true;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) ended &= run_lane(run_thread);
    if (ended) return;
  }
}

const std::vector<KernelCode>& known_kernels() {
#define SIM_DECODE(name) by_warps(code_of(#name, decode::name))
#define SIM_TRAINING(name) code_of(#name, training::name)
#define SIM_KERNEL(name) code_of(#name, name)
  static const auto* const kernels = new std::vector{
      SIM_KERNEL(saxpy),
      SIM_KERNEL(assign),
      SIM_KERNEL(add),
      SIM_KERNEL(nothing),
      SIM_KERNEL(scale),
      SIM_KERNEL(gather),
      SIM_KERNEL(set_condition),
      SIM_KERNEL(count_down),
      SIM_KERNEL(crash),
      SIM_KERNEL(read_late),
      SIM_KERNEL(clustered),
      SIM_KERNEL(measure_cluster),
      SIM_KERNEL(measure_pair),
      SIM_KERNEL(mix_bytes),
      SIM_KERNEL(flip_bytes),
      SIM_KERNEL(read_slowly),
      SIM_KERNEL(multiply_padded),
      SIM_KERNEL(take_half),
      SIM_KERNEL(add_matrix),
      SIM_KERNEL(bias_gelu),
      SIM_KERNEL(copy_units),
      code_of("copy_tiles", copy_tiles, 1),
      SIM_KERNEL(mix),
      SIM_KERNEL(scramble),
      SIM_DECODE(embed),
      SIM_DECODE(normalise),
      SIM_DECODE(project),
      SIM_DECODE(rotate),
      SIM_DECODE(accumulate),
      SIM_DECODE(swiglu),
      SIM_DECODE(randomise),
      SIM_DECODE(attend),
      SIM_DECODE(pick),
      SIM_KERNEL(locate),
      SIM_TRAINING(multiply),
      SIM_TRAINING(activate),
      SIM_TRAINING(activate_backward),
      SIM_TRAINING(add_scaled),
  };
  return *kernels;
}

std::vector<CUfunction> functions_of(CUlibrary library) {
  std::vector<CUfunction> found;
  for (const auto& [handle, function] : state().functions.objects) {
    if (function->library == state().libraries[library]) found.push_back(handle);
  }
  return found;
}

constexpr int architecture = 90;

int ptx_architecture(const Library& library) {
  constexpr std::string_view directive = "\n.target sm_";
  const std::size_t at = library.image.find(directive);
  return at != std::string::npos ? std::stoi(library.image.substr(at + directive.size(), 3))
                                 : architecture;
}

template <class Visit>
void for_each_index(Index& index, Index size, const Visit& visit) {
  for (index.z = 0; index.z < size.z; ++index.z) {
    for (index.y = 0; index.y < size.y; ++index.y) {
      for (index.x = 0; index.x < size.x; ++index.x) visit();
    }
  }
}

}  // namespace

static std::size_t offset_of(const std::vector<std::size_t>& sizes, std::size_t index) {
  std::size_t offset = 0;
  for (std::size_t i = 1; i <= index; ++i) {
    const std::size_t alignment = std::min<std::size_t>(sizes[i] & -sizes[i], 8);
    offset = (offset + sizes[i - 1] + alignment - 1) / alignment * alignment;
  }
  return offset;
}

std::vector<void*> unpack(CUfunction function, void** extra) {
  const auto& sizes = state().functions[function]->code->sizes;
  if (extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE ||
      *static_cast<std::size_t*>(extra[3]) != offset_of(sizes, sizes.size() - 1) + sizes.back()) {
    forbid("packed arguments of the wrong size");
  }
  std::vector<void*> values;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    values.push_back(static_cast<char*>(extra[1]) + offset_of(sizes, i));
  }
  return values;
}

void set_attribute(Facts& kernel, CUlaunchAttributeID which, const CUlaunchAttributeValue& value) {
  if (which == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) kernel.cooperative = value.cooperative;
  if (which == CU_LAUNCH_ATTRIBUTE_PRIORITY) kernel.priority = value.priority;
  if (which == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) kernel.programmatic = true;
  if (which != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) return;
  if (value.clusterDim.x > 16) throw Failure{CUDA_ERROR_INVALID_CLUSTER_SIZE};
  kernel.cluster = value.clusterDim.x;
}

unsigned required_cluster(CUfunction function) {
  const std::string& name = state().functions[function]->code->name;
  if (name == "clustered") return 16;
  return name == "measure_pair" ? 2 : 0;
}

bool waits_first(CUfunction function) {
  const Function& known = *state().functions[function];
  return known.library->image.find("tenure_early_start$" + known.code->name) != std::string::npos;
}

Emit in_cluster(unsigned blocks, const Emit& kernel) {
  if (blocks <= 1) return kernel;
  return [=](std::deque<Op>& ops) {
    kernel(ops);
    ops.back().run = [blocks, run = ops.back().run](Stream& stream) {
      state().cluster_blocks = blocks;
      run(stream);
      state().cluster_blocks = 1;
    };
  };
}

Emit launch(CUfunction handle, const CUlaunchConfig& config, void** values) {
  const auto function = state().functions[handle];
  if (static_cast<int>(config.sharedMemBytes) > function->shared_bytes) {
    forbid("more shared memory than the kernel opted in to");
  }
  if (function->code->name == "clustered" && !function->large_clusters) {
    throw Failure{CUDA_ERROR_INVALID_CLUSTER_SIZE};
  }
  const Index grid{config.gridDimX, config.gridDimY, config.gridDimZ};
  const Index block{config.blockDimX, config.blockDimY, config.blockDimZ};
  const Bound bound = function->code->bind(values);
  CUgreenCtx within =
      config.hStream != nullptr ? stream_of(config.hStream)->green : current_green();
  const auto green = within != nullptr ? state().greens[within] : std::make_shared<Green>();
  const auto run = [=](const std::vector<std::function<bool()>>& checks) {
    if (!green->alive) return violation("a kernel of a destroyed green context");
    running_on = green->share;
    if (!function->library->loaded) return violation("a kernel of an unloaded library");
    if (!std::ranges::all_of(checks, [](const auto& usable) { return usable(); })) return;
    gridDim = grid;
    blockDim = block;
    for_each_index(blockIdx, grid, [&] {
      if (function->code->by_warps) {
        return for_each_index(threadIdx, {1, block.y, block.z},
                              [&] { run_warp(bound.run_thread); });
      }
      for (int pass = 0; pass <= function->code->barriers; ++pass) {
        for_each_index(threadIdx, block, bound.run_thread);
      }
    });
  };
  return [=](std::deque<Op>& ops) {
    std::vector<std::function<bool()>> checks;
    checks.reserve(bound.memory.size());
    for (const auto& check : bound.memory) checks.push_back(check());
    ops.push_back({.run = [run, checks = std::move(checks)](Stream&) { run(checks); }});
  };
}

}  // namespace sim

using namespace sim;

CUresult cuLibraryLoadData(CUlibrary* handle, const void* image, CUjit_option* /*jit*/,
                           void** /*jit_values*/, unsigned /*jit_count*/,
                           CUlibraryOption* /*options*/, void** /*values*/, unsigned /*count*/) {
  SIM_CALL(context | unsafe, {
    const auto* bytes = static_cast<const char*>(image);
    std::size_t size = std::strlen(bytes);
    if (std::strncmp(bytes, "\177ELF", 4) == 0) {
      std::memcpy(&size, bytes + 0x28, sizeof size);  // The names come before the section table.
    } else if (std::strstr(bytes, ".version") == nullptr) {
      throw Failure{CUDA_ERROR_INVALID_IMAGE};
    } else if (std::getenv("CUDA_DISABLE_PTX_JIT") != nullptr) {
      throw Failure{CUDA_ERROR_JIT_COMPILATION_DISABLED};
    }
    const auto library = std::make_shared<Library>(Library{.image = {bytes, size}});
    for (const KernelCode& code : known_kernels()) {
      if (library->image.find(".text." + code.name + '\0') != std::string::npos ||
          library->image.find(".entry " + code.name + '(') != std::string::npos) {
        state().functions.add(std::make_shared<Function>(Function{library, &code}));
      }
    }
    *handle = state().libraries.add(library);
  });
}

CUresult cuLibraryUnload(CUlibrary library) {
  SIM_CALL(destroys | unsafe, {
    for (CUfunction function : functions_of(library)) state().functions.remove(function);
    state().libraries.remove(library)->loaded = false;
  });
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  SIM_CALL(none, {
    for (CUfunction function : functions_of(library)) {
      *kernel = reinterpret_cast<CUkernel>(function);
      if (state().functions[function]->code->name == name) return;
    }
    throw Failure{CUDA_ERROR_NOT_FOUND};
  });
}

CUresult cuLibraryGetKernelCount(unsigned* count, CUlibrary library) {
  SIM_CALL(none, { *count = static_cast<unsigned>(functions_of(library).size()); });
}

CUresult cuLibraryEnumerateKernels(CUkernel* kernels, unsigned /*count*/, CUlibrary library) {
  SIM_CALL(none, {
    for (CUfunction function : functions_of(library)) {
      *kernels++ = reinterpret_cast<CUkernel>(function);
    }
  });
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  SIM_CALL(context | unsafe, {
    *function = reinterpret_cast<CUfunction>(kernel);
    if (std::getenv("SIMULATED_CUDA_LOADS_WAIT") == nullptr) return;
    const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(10);
    state().loading = true;
    wait_until([&] { return state().busy.empty() || std::chrono::steady_clock::now() > limit; });
    state().loading = false;
    if (!state().busy.empty()) violation("a load waits for work that never ends");
  });
}

CUresult cuFuncGetName(const char** name, CUfunction function) {
  SIM_CALL(none, { *name = state().functions[function]->code->name.c_str(); });
}

CUresult cuKernelGetName(const char** name, CUkernel kernel) {
  return cuFuncGetName(name, reinterpret_cast<CUfunction>(kernel));
}

CUresult cuFuncGetParamInfo(CUfunction function, std::size_t index, std::size_t* offset,
                            std::size_t* size) {
  SIM_CALL(none, {
    const auto& sizes = state().functions[function]->code->sizes;
    if (index >= sizes.size()) throw Failure{CUDA_ERROR_INVALID_VALUE};
    *offset = offset_of(sizes, index);
    *size = sizes[index];
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  SIM_CALL(context, {
    const int shared_bytes = state().functions[function]->shared_bytes;
    if (required_cluster(function) != 0 && which >= CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH &&
        which <= CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH) {
      *value = which == CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH
                   ? static_cast<int>(required_cluster(function))
                   : 1;
      return;
    }
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
             : which == CU_FUNC_ATTRIBUTE_BINARY_VERSION      ? architecture
             : which == CU_FUNC_ATTRIBUTE_PTX_VERSION
                 ? ptx_architecture(*state().functions[function]->library)
             : which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? shared_bytes
                                                                        : 0;
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  SIM_CALL(context, {
    if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
      state().functions[function]->large_clusters = value != 0;
    }
    if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
    state().functions[function]->shared_bytes = value;
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** values,
                          void** /*extra*/) {
  SIM_CALL(on_stream, {
    // It runs in its stream's context, whichever is current.
    const std::intptr_t home = stream_of(config->hStream)->device + 1;
    context_stack().push_back(reinterpret_cast<CUcontext>(home));  // NOLINT(*-no-int-to-ptr)
    const std::unique_ptr<std::vector<CUcontext>, void (*)(std::vector<CUcontext>*)> pop(
        &context_stack(), [](std::vector<CUcontext>* stack) { stack->pop_back(); });
    const unsigned required = required_cluster(function);
    Facts facts{.function = function, .cluster = required, .required_cluster = required};
    for (const CUlaunchAttribute& each : std::span(config->attrs, config->numAttrs)) {
      set_attribute(facts, each.id, each.value);
    }
    const bool starts_early =
        std::ranges::count(std::span(config->attrs, config->numAttrs),
                           CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                           &CUlaunchAttribute::id) != 0;
    if (starts_early) count("early start");
    if (const auto stream = stream_of(config->hStream); !stream->capture) {
      const auto free = std::exchange(stream->last_free, nullptr);
      if (starts_early && free && *free < 0 && !waits_first(function))
        violation("a kernel that may start before a free");
    }
    const Emit work = launch(function, *config, values);
    // An executable adds the cluster itself, since a patch may leave the wrong one in place.
    const bool captured = stream_of(config->hStream)->capture != nullptr;
    enqueue(config->hStream, CU_GRAPH_NODE_TYPE_KERNEL,
            captured ? work : in_cluster(facts.cluster, work), facts);
  });
}
