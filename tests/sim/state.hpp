/// The state of the simulated CUDA driver. Work runs on the host, only when a call queries it or
/// waits for it, and no further than the test's gates allow. A call that a real driver forbids, or
/// that would corrupt memory there, is counted as a violation.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace sim {

inline constexpr int device_count = 2;
inline constexpr int shared_bytes_limit = 227 * 1024;

/// Thrown to end a driver call with this result.
struct Failure {
  CUresult result;
};

void violation(const std::string& what);
/// A violation that also ends the call.
[[noreturn]] void forbid(const std::string& what, CUresult result = CUDA_ERROR_INVALID_VALUE);

/// Objects by handle. Handles are never reused, except for streams.
template <class Handle, class T>
struct Table {
  const char* noun;
  std::map<Handle, std::shared_ptr<T>> objects{};
  std::uintptr_t last = 0x1000;

  Handle add(std::shared_ptr<T> object) {
    auto handle = reinterpret_cast<Handle>(++last);  // NOLINT(performance-no-int-to-ptr)
    objects[handle] = std::move(object);
    return handle;
  }
  const std::shared_ptr<T>& operator[](Handle handle) const {
    const auto found = objects.find(handle);
    if (found == objects.end()) forbid(std::string("a dead ") + noun, CUDA_ERROR_INVALID_HANDLE);
    return found->second;
  }
  std::shared_ptr<T> remove(Handle handle) {
    std::shared_ptr<T> object = (*this)[handle];
    objects.erase(handle);
    return object;
  }
};

struct Stream;

/// A step of a stream. It may put more steps at the stream's front.
struct Op {
  std::function<void(Stream&)> run{};
  std::function<bool()> ready{};
  /// Runs on the callback thread, without the simulator's lock.
  std::function<void()> callback{};
};

/// Makes the steps of one enqueue, or of one replay of a graph node.
using Emit = std::function<void(std::deque<Op>&)>;
Emit emit(Op op);

/// What the driver knows of a graph node, beside its work.
struct Facts {
  CUcontext context = nullptr;

  // These fields describe a kernel node. Only the x of a cluster is kept, and zero means no
  // cluster.
  CUfunction function = nullptr;
  unsigned cluster = 0;
  unsigned required_cluster = 0;
  int cooperative = 0;
  int priority = 0;
  /// Whether its edges from other kernels are programmatic.
  bool programmatic = false;

  CUDA_MEMSET_NODE_PARAMS fill{};
  /// For a copy, the destination and the source. For an allocation, the address and the size.
  std::pair<CUdeviceptr, CUdeviceptr> operands{};
  /// Whether a copy's destination and source are `is_mapped`, which an executable cannot change.
  std::pair<bool, bool> mapped{};
};

struct Capture;

inline constexpr int multiprocessors = 4;

/// A run of multiprocessors.
struct Share {
  int first = 0;
  int count = multiprocessors;
};

struct Green {
  int device = 0;
  Share share{};
  bool alive = true;
};

struct Stream {
  unsigned long long id = 0;
  int device = 0;
  int priority = 0;
  bool blocking = false;
  bool in_callback = false;
  CUgreenCtx green = nullptr;
  /// The last free since a command that waits for all earlier kernels to end.
  std::shared_ptr<double> last_free;
  std::deque<Op> ops;
  std::shared_ptr<Capture> capture;
  std::vector<CUgraphNode> capture_tail;

  [[nodiscard]] bool idle() const { return ops.empty() && !in_callback; }
};

struct Event {
  std::shared_ptr<double> reached_at;  // Negative until the latest record has run.
  std::shared_ptr<Capture> capture;
  std::vector<CUgraphNode> capture_tail;
  bool alive = true;
  bool lets_sleep = false;
};

struct Capture {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  Stream* origin = nullptr;
  bool spoilt = false;
  bool ended = false;
};

struct Pool {
  int device = 0;
  cuuint64_t used = 0;
  cuuint64_t reserved = 0;
  cuuint64_t peak = 0;
  /// The bytes whose free is queued but has not run yet. `last_free` is the mark behind the latest
  /// such free.
  cuuint64_t freeing = 0;
  std::shared_ptr<double> last_free{};
};

struct Allocation {
  std::size_t size = 0;
  /// Negative for host memory.
  int device = -1;
  /// True between the allocation and the free, in stream order.
  bool usable = true;
  bool freed = false;
  std::shared_ptr<Pool> pool{};
  /// Whether this is the address range of a graph's memory node, which is never given back.
  bool of_graph = false;
  bool managed = false;
  /// Whether this is a reserved range of addresses, which memory is mapped into.
  bool reserved = false;
  unsigned long long id = 0;
};

struct Library {
  std::string image;
  bool loaded = true;
};

struct KernelCode;

struct Function {
  std::shared_ptr<Library> library;
  const KernelCode* code = nullptr;
  int shared_bytes = 48 * 1024;
  bool large_clusters = false;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  CUresult dead = CUDA_SUCCESS;
  unsigned context_flags = 0;
  /// A thread is loading a kernel, and waits for the device.
  bool loading = false;
  /// See `Control::slow_graph_copies`.
  int graph_copy_milliseconds = 0;
  /// The cluster size of the kernel that is running.
  unsigned cluster_blocks = 1;
  std::size_t memory_limit = std::size_t{16} << 30U;
  std::size_t memory_used = 0;

  Table<CUstream, Stream> streams{"stream"};
  Table<CUevent, Event> events{"event"};
  Table<CUgreenCtx, Green> greens{"green context"};
  Table<CUmemoryPool, Pool> pools{"pool"};
  Table<CUlibrary, Library> libraries{"library"};
  Table<CUfunction, Function> functions{"function"};
  std::map<const std::byte*, std::shared_ptr<Allocation>> allocations;
  /// The streams that have work left, including destroyed ones.
  std::set<std::shared_ptr<Stream>> busy;
  std::set<std::shared_ptr<Capture>> captures;
  std::map<cuuint64_t, unsigned> conditions;
};

State& state();

/// Flags that say how the simulator treats a driver function.
enum Rules : std::uint8_t {
  none = 0,
  /// The call needs a current context, and fails once a kernel has failed.
  context = 1,
  /// Breaks global-mode captures, unless the thread has relaxed its mode.
  unsafe = 2,
  /// Never made to fail: it only restores a thread or a stream, or describes an error.
  reliable = 4,
  /// Like `context`, but a stream other than a default one brings its own.
  on_stream = 8,
  /// The call takes effect even when it is made to fail, so that any leak is the caller's fault.
  destroys = 16,
};

/// Runs one driver call under the simulator's lock.
CUresult call(const char* name, unsigned rules, const std::function<void()>& body);
#define SIM_CALL(rules, ...)             \
  const auto sim_body = [&] __VA_ARGS__; \
  return sim::call(__func__, rules, std::cref(sim_body))

// state.cpp
std::vector<CUcontext>& context_stack();
CUstreamCaptureMode& capture_mode();
int current_device();
/// Null unless the current context is a green one.
CUgreenCtx current_green();
CUcontext context_of(const Stream& stream);
/// Counts something for `Control::calls`, as if it were a function.
void count(const char* name);
/// Runs whatever can run.
void pump();
/// Calls `pump` until `done` returns true. The simulator's lock is released meanwhile.
void wait_until(const std::function<bool()>& done);
void on_callback_thread(std::function<void()> function);

// stream.cpp
CUstream create_stream(int device, unsigned flags, int priority);
std::shared_ptr<Stream> stream_of(CUstream handle);
/// Queues work, or adds it as a node of the capture in progress.
void enqueue(CUstream handle, CUgraphNodeType type, const Emit& work, const Facts& facts = {});
/// Queues a mark, which is negative until it is reached.
std::shared_ptr<double> mark_end(std::deque<Op>& ops);
Op await(std::shared_ptr<double> mark);
Emit record_event(CUevent event);
Emit await_event(CUevent event);
Emit host_call(CUhostFn function, void* data);

// memory.cpp
/// Returns a check for work to make when it runs: that `address` still belongs to the allocation
/// that it belongs to now.
std::function<bool()> watch(const void* address, std::size_t bytes, bool pageable_too);
/// Like `watch`, for a kernel's pointer argument, which is only an address. If the memory has been
/// freed by the time that the kernel is queued, the check applies to the allocation that is there
/// then.
std::function<std::function<bool()>()> watch_pointer(const void* address);
/// Whether `address` is in pool, virtual or shareable memory, which belongs to no context.
bool is_mapped(CUdeviceptr address);
Emit copy(CUdeviceptr to, CUdeviceptr from, std::size_t bytes);
Emit fill(CUdeviceptr to, unsigned pattern, std::size_t width, std::size_t count);
CUdeviceptr allocate(Allocation allocation);
void release(CUdeviceptr address);

// kernels.cpp
void set_attribute(Facts& kernel, CUlaunchAttributeID which, const CUlaunchAttributeValue& value);
/// The x of the kernel's `__cluster_dims__`, or zero.
unsigned required_cluster(CUfunction function);
/// Whether the kernel waits for the previous one before it touches any memory.
bool waits_first(CUfunction function);
Emit in_cluster(unsigned blocks, const Emit& kernel);
Emit launch(CUfunction function, const CUlaunchConfig& config, void** values);
/// The address of each value in the packed form that a launch's `extra` gives.
std::vector<void*> unpack(CUfunction function, void** extra);

// graph.cpp
CUgraphNode add_captured_node(Stream& stream, CUgraphNodeType type, const Emit& work,
                              Facts facts = {});
/// Captures the allocation of `bytes`, or with zero the free of `address`.
void capture_memory_node(CUstream stream, CUdeviceptr& address, std::size_t bytes);
std::size_t live_graph_objects();

inline int driver_version() {
  const char* older = std::getenv("SIMULATED_CUDA_VERSION");
  return older != nullptr ? std::stoi(older) : CUDA_VERSION;
}

/// Whether the environment variable SIMULATED_CUDA_LACKS holds the number of this attribute.
inline bool lacks(CUdevice_attribute feature) {
  const char* lacked = std::getenv("SIMULATED_CUDA_LACKS");
  return lacked != nullptr && std::to_string(feature) == lacked;
}

}  // namespace sim
