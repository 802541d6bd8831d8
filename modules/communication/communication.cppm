/// Collective operations among the GPUs of several processes. The NCCL plugin does the
/// communication.
module;
#include <array>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <stop_token>
#include <utility>
export module tenure.communication;

export import tenure.device;

export namespace tenure {

/// How a collective combines the ranks' values of each element.
///
/// - `float16`, `bfloat16`, `float32`, `float64` and integers of 8, 32 or 64 bits support every
///   reduction.
/// - `float8_e4m3fn` and `float8_e5m2` support every reduction where NCCL has them for the GPU.
/// - `complex64` and `complex128` support `sum` and `average`.
/// - `boolean` supports `min` and `max`.
enum class Reduction : std::uint8_t {
  sum,      ///< The sum of the values.
  product,  ///< The product of the values.
  min,      ///< The smallest value. For `boolean`, whether all are true.
  max,      ///< The largest value. For `boolean`, whether any is true.
  average   ///< The sum, divided by the number of ranks.
};

/// The time limits of a `Communicator`. Both must be positive, and may be infinite.
struct CommunicatorOptions {
  /// How long to wait for all the ranks to join.
  std::chrono::duration<double> start_timeout = std::chrono::minutes(5);
  /// How long queued communication may take to finish. After that, Tenure assumes that a rank has
  /// died, and the communicator fails.
  ///
  /// - The time includes the work that is ahead on the same stream.
  /// - For a captured call, it includes the whole replay and the work that was queued just behind
  ///   that. Replays that another library launches are not timed.
  /// - It includes a wait inside the driver, such as a kernel's load, during which Tenure cannot
  ///   see the work finish.
  /// - It leaves out any time for which the process is suspended.
  /// - A split, or a first call that is connecting to a dead rank, can still be inside NCCL at the
  ///   limit. That call throws once NCCL has noticed the abort, which can take a few seconds more,
  ///   and nothing is freed before then. NCCL before 2.22 cannot abort such a call safely: the
  ///   error handler is told, and the call lasts until NCCL gives up.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
};

class Communicator;

namespace detail {

/// The scope of `Communicator::group`. If it is destroyed without `end`, the calls that were made
/// in it are discarded.
class CommunicationGroup {
 public:
  CommunicationGroup();
  CommunicationGroup(const CommunicationGroup&) = delete;
  CommunicationGroup& operator=(const CommunicationGroup&) = delete;
  ~CommunicationGroup();

  void end();
  /// Whether this thread is inside a group.
  [[nodiscard]] static bool is_open();

 private:
  std::uint64_t thread_;
  std::size_t first_ = 0;
  bool ended_ = false;
};

/// Does what `Communicator::from_environment` does, but stops looking for the other ranks when a
/// stop is requested through `stop`.
Communicator join_launched(const Device& device, const CommunicatorOptions& options,
                           const std::stop_token& stop);

}  // namespace detail

/// One rank's handle to a set of GPUs that exchange tensors through NCCL.
///
/// ```cpp
/// tenure::Device gpu = tenure::Device::cuda(tenure::Communicator::local_rank());
/// tenure::Communicator world = tenure::Communicator::from_environment(gpu);
/// world.all_reduce(stream, y, x, tenure::Reduction::average);  // x and y may be dropped now.
/// ```
///
/// All ranks must make the same calls in the same order. Each call is a command on a stream of the
/// communicator's GPU: it keeps its tensors and the communicator alive, can be captured, and tells
/// ordered streams and the race check what it reads and writes. The native handle is an
/// `ncclComm_t`.
///
/// A call's tensors must have one dtype and no gaps, and be in the memory of the communicator's
/// GPU, or in pinned or managed memory. The destination must be writable. A tensor whose axes are
/// permuted, as in channels-last, goes through a row-major copy, so ranks may differ in layout.
/// Tenure cannot check that the ranks agree on sizes.
///
/// A communicator fails when NCCL reports an error, when `abort` is called, or when its work
/// exceeds `CommunicatorOptions::timeout`. Then:
///
/// - Its work is ended, and the tensors are released after that. What the work wrote is undefined.
/// - If any work was unfinished, or a graph has captured the communicator, the process's next wait
///   through Tenure throws `DeviceError`. So does the next wait for each stream that had such work.
///   The error handler is told too, for programs that wait through other libraries.
/// - Later calls on it throw `DeviceError`, as do replays of graphs that captured it. Streams stay
///   usable, and a new communicator can be started.
///
/// Dropping a communicator neither waits nor destroys it, because NCCL frees memory on its own
/// threads, which would invalidate a global-mode capture such as `torch.cuda.graph`. It is
/// destroyed inside the next `tenure::synchronize()`, the next start or split, or at exit. That
/// call waits up to 5 seconds for NCCL, which can in turn wait for the machine's other ranks. So
/// drop a communicator on all its ranks before any of them synchronizes.
///
/// Other limits:
///
/// - NCCL connects to a peer in the first call that needs it, and that call waits for the peer.
/// - Load kernels before the first collective. Loading waits for the device, and so for the other
///   ranks.
/// - A captured call adds event nodes, so it cannot be in a conditional's body.
/// - With `CaptureOptions::reuse_memory`, a buffer may span several mappings, which NCCL cannot
///   register. Set `NCCL_GRAPH_REGISTER=0`.
/// - NCCL refuses two ranks on one GPU unless each has its own `NCCL_HOSTID`. With
///   `NCCL_SOCKET_IFNAME=lo` and `NCCL_IB_DISABLE=1` too, they talk over loopback.
/// - Tenure opens NCCL 2.18 or later at first use. If `TENURE_NCCL_LIBRARY` is set, it opens only
///   that file. Otherwise it tries a copy that is already loaded, such as PyTorch's, then a wheel
///   along `sys.path` or in a prefix, and then the dynamic loader's search path.
class Communicator : public Handle {
 public:
  /// The bytes by which the ranks of a new communicator find each other: an `ncclUniqueId`.
  using Id = std::array<std::byte, 128>;

  Communicator() noexcept = default;

  /// Joins the ranks that torchrun, mpirun or srun has started, and waits for them all. Without a
  /// launcher, the communicator has one rank.
  ///
  /// The rank and the number of ranks come from the first of these launchers that is found:
  ///
  /// - torchrun, or your own script: `RANK` and `WORLD_SIZE`. Without a launcher, also set
  ///   `LOCAL_WORLD_SIZE` to the number of ranks on this machine.
  /// - Open MPI: `OMPI_COMM_WORLD_RANK` and `OMPI_COMM_WORLD_SIZE`.
  /// - MPICH: `PMI_RANK` and `PMI_SIZE`.
  /// - srun: `SLURM_PROCID` and `SLURM_STEP_NUM_TASKS`.
  /// - Any other launcher that uses PMI: `PMI_RANK` and `PMI_SIZE`.
  ///
  /// Rank 0 sends NCCL's id to the others over TCP, and stops listening once they have all
  /// connected. **It trusts whoever can reach its port.** The exchange keeps jobs apart, and its
  /// messages have fixed sizes of at most 128 bytes. But like NCCL's own, it has no authentication
  /// or encryption, so a stranger who connects during the start can take a rank's place.
  ///
  /// - With several machines, `MASTER_ADDR` names rank 0's. It defaults to the first node of the
  ///   srun step, or else of the Slurm job.
  /// - The port is the first free one of the 8 after `MASTER_PORT`. That variable defaults to a
  ///   number from 20000 to 29999, derived from the job's name.
  /// - If the launcher says that all ranks are on one machine, rank 0 listens on the loopback
  ///   address. If it says that they are not, rank 0 listens on every address, so `MASTER_ADDR` may
  ///   be `localhost` on rank 0's machine.
  /// - If the launcher says neither, rank 0 listens on the loopback address when `MASTER_ADDR` is
  ///   `localhost`, `127.0.0.1` or `::1`, and otherwise on every address.
  ///
  /// @throws UsageError if `device` is not a GPU, a time limit is not positive, or a launcher's
  /// variable is missing or invalid.
  /// @throws Unavailable if NCCL is missing, no port is free, or a rank does not join within
  /// `start_timeout`. Rank 0's error names the ranks that have not connected.
  /// @throws DeviceError if NCCL cannot start the communicator.
  static Communicator from_environment(const Device& device, CommunicatorOptions options = {});
  /// Returns this process's index among the ranks on its machine, for choosing a GPU. It is zero
  /// without a launcher.
  ///
  /// If a wrapper script sets `RANK` but not `LOCAL_RANK`, the index comes from the launcher that
  /// started the script.
  ///
  /// @throws UsageError if a launcher's variable is invalid, or `WORLD_SIZE` is above 1 and no rank
  /// is set.
  static int local_rank();

  /// Creates the id for `join`. One process calls this, sends the id to the others by any means,
  /// and must keep running until all have joined.
  ///
  /// @throws Unavailable if NCCL is missing.
  /// @throws DeviceError if NCCL cannot create an id.
  static Id create_id();
  /// Joins a communicator of `size` ranks without a launcher, and waits for them all. Every rank
  /// passes the same `id`, from `create_id`.
  ///
  /// @throws UsageError if `device` is not a GPU, `rank` is not from 0 to `size - 1`, `id` is all
  /// zero, or a time limit is not positive.
  /// @throws Unavailable if NCCL is missing, or a rank does not join within `start_timeout`.
  /// @throws DeviceError if NCCL cannot start the communicator.
  static Communicator join(const Device& device, const Id& id, int rank, int size,
                           CommunicatorOptions options = {});

  /// Wraps another library's `ncclComm_t`, and keeps `owner` alive for as long as Tenure uses the
  /// communicator.
  ///
  /// Tenure never aborts or destroys a borrowed communicator, so its work has no time limit. If it
  /// was created with `splitShare` in its `ncclConfig_t`, which Tenure cannot see, also set
  /// `NCCL_COMM_SPLIT_SHARE_RESOURCES=1`.
  ///
  /// @throws UsageError if `native` is null, or `device` is not the communicator's GPU.
  /// @throws Unavailable if NCCL is missing.
  /// @throws DeviceError if NCCL reports an error for the communicator.
  static Communicator borrow(const Device& device, void* native, Handle owner = {});

  /// Returns this rank's index, from 0 to `size() - 1`.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] int rank() const;
  /// Returns the number of ranks.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] int size() const;
  /// Returns this rank's GPU.
  ///
  /// @throws UsageError if the handle is empty.
  [[nodiscard]] Device device() const;

  /// Reduces `from` across all ranks, element by element, into every rank's `to`. `to` has the
  /// shape of `from`, and may be `from` itself.
  ///
  /// @throws UsageError if the stream or a tensor is unsuitable, the shapes differ, the tensors
  /// partly overlap, or `reduction` does not support the dtype.
  /// @throws DeviceError if the communicator has failed, or NCCL rejects the call.
  void all_reduce(const Stream& stream, const Tensor& to, const Tensor& from,
                  Reduction reduction = Reduction::sum) const;
  /// Reduces `from` across all ranks, element by element, into `to` on the rank `root`.
  ///
  /// On the root, `to` has the shape of `from`, and may be `from` itself. On other ranks it is
  /// ignored, and may be an empty handle.
  ///
  /// @throws UsageError if `root` is not a rank, the stream or a tensor is unsuitable, the shapes
  /// differ, the tensors partly overlap, or `reduction` does not support the dtype.
  /// @throws DeviceError if the communicator has failed, or NCCL rejects the call.
  void reduce(const Stream& stream, const Tensor& to, const Tensor& from, int root,
              Reduction reduction = Reduction::sum) const;
  /// Copies `tensor` from the rank `root` into `tensor` on every other rank. Any dtype works.
  ///
  /// @throws UsageError if `root` is not a rank, or the stream or the tensor is unsuitable.
  /// @throws DeviceError if the communicator has failed, or NCCL rejects the call.
  void broadcast(const Stream& stream, const Tensor& tensor, int root) const;

  /// Gathers each rank's `part`, in rank order, into every rank's `whole`. Any dtype works.
  ///
  /// `whole` has one part for each rank, stacked on a new first axis or concatenated along the
  /// first axis. `part` may be this rank's own slice of `whole`.
  ///
  /// @throws UsageError if the stream or a tensor is unsuitable, the shapes do not fit, or the
  /// tensors overlap in another way.
  /// @throws DeviceError if the communicator has failed, or NCCL rejects the call.
  void all_gather(const Stream& stream, const Tensor& whole, const Tensor& part) const;
  /// Reduces `whole` across all ranks, and gives each rank its own slice of the result in `part`.
  ///
  /// `whole` has one part for each rank, stacked on a new first axis or concatenated along the
  /// first axis. `part` may be this rank's own slice of `whole`.
  ///
  /// @throws UsageError if the stream or a tensor is unsuitable, the shapes do not fit, the tensors
  /// overlap in another way, or `reduction` does not support the dtype.
  /// @throws DeviceError if the communicator has failed, or NCCL rejects the call.
  void reduce_scatter(const Stream& stream, const Tensor& part, const Tensor& whole,
                      Reduction reduction = Reduction::sum) const;

  /// Sends a different part of `from` to each rank, and receives a part from each rank into `to`.
  /// Any dtype works.
  ///
  /// The tensors have the same shape, and their first axis is cut into one equal part for each
  /// rank. Part `j` of `from` on rank `i` becomes part `i` of `to` on rank `j`.
  ///
  /// @throws UsageError if the stream or a tensor is unsuitable, the shapes differ, the number of
  /// ranks does not divide the first axis, or the tensors overlap.
  /// @throws DeviceError if the communicator has failed, or NCCL rejects the call.
  void all_to_all(const Stream& stream, const Tensor& to, const Tensor& from) const;

  /// Sends `from` to the rank `peer`, which must call `receive`. Any dtype works.
  ///
  /// Later work on `stream` waits until the peer receives. So ranks that both send and receive must
  /// make those calls in a `group`.
  ///
  /// @throws UsageError if `peer` is not a rank, or is this rank outside a group, or if the stream
  /// or the tensor is unsuitable.
  /// @throws DeviceError if the communicator has failed, or NCCL rejects the call.
  void send(const Stream& stream, const Tensor& from, int peer) const;
  /// Receives into `to` the tensor that the rank `peer` passes to `send`. Any dtype works.
  ///
  /// Later work on `stream` waits until the peer sends. So ranks that both send and receive must
  /// make those calls in a `group`.
  ///
  /// @throws UsageError if `peer` is not a rank, or is this rank outside a group, or if the stream
  /// or the tensor is unsuitable.
  /// @throws DeviceError if the communicator has failed, or NCCL rejects the call.
  void receive(const Stream& stream, const Tensor& to, int peer) const;

  /// Calls `function`, and then queues all the communicator calls that it made as one operation.
  ///
  /// ```cpp
  /// tenure::Communicator world = tenure::Communicator::from_environment(device);
  /// const int next = (world.rank() + 1) % world.size();
  /// const int previous = (world.rank() + world.size() - 1) % world.size();
  /// tenure::Communicator::group([&] {
  ///   world.send(stream, x, next);
  ///   world.receive(stream, y, previous);
  /// });
  /// ```
  ///
  /// - The calls run at the same time, so none can use another's result.
  /// - Only this thread's calls are grouped. They may be on several streams and communicators. Do
  ///   not use those streams from another thread meanwhile.
  /// - Groups may be nested, and the outermost queues all the calls.
  /// - To capture a group, begin the capture before it and end the capture after it.
  ///
  /// Throws what `function` throws, and then queues none of its calls.
  ///
  /// @throws UsageError if one call writes memory that another reads or writes, or the capture of a
  /// call has ended inside the group. Nothing is queued.
  /// @throws DeviceError if a communicator has failed, or NCCL rejects a call.
  template <std::invocable Function>
  static void group(Function&& function) {
    detail::CommunicationGroup scope;
    std::forward<Function>(function)();
    scope.end();
  }

  /// Returns a new communicator of the ranks that pass the same `color`. Every rank must call this,
  /// and it waits for the others.
  ///
  /// The new ranks are ordered by `key`, and then by their ranks in this communicator. A rank that
  /// passes `std::nullopt` joins no communicator, and gets an empty handle.
  ///
  /// - The result has this communicator's `timeout`, or the default if this communicator is
  ///   borrowed.
  /// - With `NCCL_COMM_SPLIT_SHARE_RESOURCES=1`, NCCL aborts a communicator and all its splits
  ///   together, so they all fail when one does.
  ///
  /// @throws UsageError if `color` is negative, or this is called inside a `group`.
  /// @throws Unavailable if the communicator is non-blocking, and the ranks have not all joined
  /// after 5 minutes.
  /// @throws DeviceError if the communicator has failed, or fails while it waits.
  [[nodiscard]] Communicator split(std::optional<int> color, int key = 0) const;

  /// Makes the communicator fail now, which ends its unfinished work. This does not wait.
  ///
  /// NCCL frees a failed communicator's memory at once, on another thread. So before you begin a
  /// global-mode capture such as `torch.cuda.graph`, drop the communicator and call
  /// `tenure::synchronize()`.
  ///
  /// @throws UsageError if the communicator is borrowed.
  void abort() const;

 private:
  friend Communicator detail::join_launched(const Device&, const CommunicatorOptions&,
                                            const std::stop_token&);

  inline explicit Communicator(Handle handle) noexcept : Handle(std::move(handle)) {}
};

}  // namespace tenure

export namespace tenure::detail {

class Rank;

/// One call on a communicator.
struct Transfer {
  enum class Type : std::uint8_t {
    all_reduce,
    reduce,
    broadcast,
    all_gather,
    reduce_scatter,
    all_to_all,
    send,
    receive,
  };

  Type type = Type::all_reduce;
  Rank* rank = nullptr;
  void* to = nullptr;
  const void* from = nullptr;
  /// The number of elements, or of elements in each rank's part if the call has parts. Data that is
  /// not reduced is counted in bytes.
  std::size_t count = 0;
  DType dtype = dtype::uint8;
  Reduction reduction = Reduction::sum;
  /// The rank of the root or of the peer.
  int other = 0;
  /// The native stream.
  void* queue = nullptr;
};

/// The owner that a `Communicator` is a handle to.
class Rank : public Owner {
 public:
  /// Throws `DeviceError` if the communicator has failed.
  virtual void require_working() const = 0;
  /// Queues the transfers as one operation before it returns. They may belong to other
  /// communicators too.
  virtual void issue(std::span<const Transfer> transfers) = 0;
  virtual Ref<Rank> split(std::optional<int> color, int key) = 0;
  virtual void abort() = 0;

  backend::Device& device;
  const int index;
  const int size;

 protected:
  /// `origin` must keep the device alive.
  Rank(Kind kind, Handle&& origin, backend::Device& its_device, int its_index, int ranks);
  ~Rank() override;
};

/// The service "communication".
class CommunicationService : public backend::Service {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  /// Throws `Unavailable` if the library is missing.
  virtual void require_library() = 0;
  virtual Communicator::Id create_id() = 0;
  virtual Ref<Rank> join(const Device& device, const Communicator::Id& id, int rank, int size,
                         Deadline deadline, const CommunicatorOptions& options) = 0;
  virtual Ref<Rank> borrow(const Device& device, void* native, Handle owner) = 0;

 protected:
  using Service::Service;
};

}  // namespace tenure::detail

namespace tenure::detail {

/// Queues a transfer that writes `to` and reads `from`, or adds it to this thread's group. Either
/// pointer may be null. `transfer` holds the tensors' lowest addresses.
void submit(const Stream& stream, const Transfer& transfer, const Tensor* to, const Tensor* from);

}  // namespace tenure::detail
