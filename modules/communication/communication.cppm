/// Collectives among the GPUs of several processes. A plugin does the communication.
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

enum class Reduction : std::uint8_t { sum, product, min, max, average };

struct CommunicatorOptions {
  /// For all the ranks to join.
  std::chrono::duration<double> start_timeout = std::chrono::minutes(5);
  /// For queued communication to finish, with the work that is ahead of it. After that a rank is
  /// taken for dead, and the communicator fails.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
};

class Communicator;

namespace detail {

/// The scope of `Communicator::group`. Without `end`, what was given in it is dropped.
class CommunicationGroup {
 public:
  CommunicationGroup();
  CommunicationGroup(const CommunicationGroup&) = delete;
  CommunicationGroup& operator=(const CommunicationGroup&) = delete;
  ~CommunicationGroup();

  void end();
  /// Whether this thread is in one.
  [[nodiscard]] static bool is_open();

 private:
  std::uint64_t thread_;
  std::size_t first_ = 0;
  bool ended_ = false;
};

/// `Communicator::from_environment`, which stops looking for the other ranks once `stop` asks.
Communicator join_launched(const Device& device, const CommunicatorOptions& options,
                           const std::stop_token& stop);

}  // namespace detail

/// One rank's part in a set of GPUs that exchange tensors through NCCL. The native handle is an
/// `ncclComm_t`.
///
///     const Device device = Device::cuda(Communicator::local_rank());
///     const Communicator world = Communicator::from_environment(device);
///     world.all_reduce(stream, gradient, gradient, Reduction::average);
///
/// All ranks must make the same calls in the same order. Each is queued on `stream`, or captured,
/// and retains its tensors and the communicator. Tensors must have no gaps, be of one dtype, and be
/// in reach of the device; if not, `UsageError` is thrown before NCCL sees them. A tensor whose
/// axes are permuted, as in channels-last, goes through a row-major copy, so ranks may differ in
/// layout.
///
/// If a rank dies, the communicator fails: its work is ended, and the next wait on the host throws
/// `DeviceError`, as does every later call on it. A dropped communicator is destroyed inside the
/// next `synchronize` or start, or at exit.
class Communicator : public Handle {
 public:
  using Id = std::array<std::byte, 128>;

  Communicator() noexcept = default;

  // Starting a communicator throws `Unavailable` if there is no NCCL, or a rank does not come.

  /// Joins the ranks that torchrun, mpirun or srun has started. With none, it is a world of one.
  static Communicator from_environment(const Device& device, CommunicatorOptions options = {});
  /// This process's number among those on its machine, to choose a GPU by. Zero with no launcher.
  static int local_rank();

  /// For `join`. One process makes it, passes it to the others, and stays until all have joined.
  static Id create_id();
  static Communicator join(const Device& device, const Id& id, int rank, int size,
                           CommunicatorOptions options = {});

  /// Uses another library's `ncclComm_t`, and keeps `owner` alive. Tenure never ends it, so it has
  /// no time limit.
  static Communicator borrow(const Device& device, void* native, Handle owner = {});

  [[nodiscard]] int rank() const;
  /// The number of ranks.
  [[nodiscard]] int size() const;
  [[nodiscard]] Device device() const;

  // In the next two, `to` has the shape of `from`, and may be `from` itself.

  void all_reduce(const Stream& stream, const Tensor& to, const Tensor& from,
                  Reduction reduction = Reduction::sum) const;
  /// Only `root` gets the result. Elsewhere `to` is ignored, and may be empty.
  void reduce(const Stream& stream, const Tensor& to, const Tensor& from, int root,
              Reduction reduction = Reduction::sum) const;
  /// Every other rank's `tensor` gets the elements of `root`'s.
  void broadcast(const Stream& stream, const Tensor& tensor, int root) const;

  // In the next two, the whole has a part for each rank: on a new first axis, or one after another
  // on the parts' own. This rank's part may be its own place in the whole.

  void all_gather(const Stream& stream, const Tensor& whole, const Tensor& part) const;
  void reduce_scatter(const Stream& stream, const Tensor& part, const Tensor& whole,
                      Reduction reduction = Reduction::sum) const;

  /// Cuts the first axes into a part for each rank. Part `j` of `from` on rank `i` becomes part `i`
  /// of `to` on rank `j`. The two must not overlap.
  void all_to_all(const Stream& stream, const Tensor& to, const Tensor& from) const;

  // Each holds its stream up until the peer's matching call runs. So two ranks that both send and
  // receive must do so in a `group`.

  void send(const Stream& stream, const Tensor& from, int peer) const;
  void receive(const Stream& stream, const Tensor& to, int peer) const;

  /// Queues all that this thread gives any communicator during `function` as one operation, when it
  /// returns. If it throws, none of that is queued. Groups nest. The calls run at the same time, so
  /// the group throws `UsageError` if one writes what another uses.
  template <std::invocable Function>
  static void group(Function&& function) {
    detail::CommunicationGroup scope;
    std::forward<Function>(function)();
    scope.end();
  }

  /// A new communicator of the ranks that give the same `color`, in the order of `key`, and then of
  /// their ranks here. All ranks must call it. One that gives no color gets an empty handle.
  [[nodiscard]] Communicator split(std::optional<int> color, int key = 0) const;

  /// Makes the communicator fail now, without waiting.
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
  /// The elements in each rank's part, if there are parts. What is not reduced goes as bytes.
  std::size_t count = 0;
  DType dtype = dtype::uint8;
  Reduction reduction = Reduction::sum;
  /// The root, or the peer.
  int other = 0;
  /// The native stream.
  void* queue = nullptr;
};

/// What a `Communicator` holds.
class Rank : public Owner {
 public:
  /// Throws `DeviceError` if the communicator has failed.
  virtual void require_working() const = 0;
  /// Has queued them all, as one operation, when it returns. They may be of other ranks too.
  virtual void issue(std::span<const Transfer> transfers) = 0;
  virtual Ref<Rank> split(std::optional<int> color, int key) = 0;
  virtual void abort() = 0;

  backend::Device& device;
  const int index;
  const int size;

 protected:
  /// `origin` must lead to the device.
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
/// may be null. `transfer` has their lowest addresses.
void submit(const Stream& stream, const Transfer& transfer, const Tensor* to, const Tensor* from);

}  // namespace tenure::detail
