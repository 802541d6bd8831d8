/// Communicators on NCCL.
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <future>
#include <list>
#include <memory>
#include <set>
#include <span>
#include <thread>
#include <utility>

#include "modules/support/backoff.hpp"
#include "modules/support/paths.hpp"
#include "modules/support/text.hpp"
// This header comes last, because it imports a module.
#include "plugins/nccl/connection.hpp"

import tenure.communication;

namespace tenure::nccl {
namespace {

using detail::Transfer;

ncclDataType_t type_of(DType dtype) {
  const auto by_size = [bits = dtype.bits](auto small, auto word, auto large) {
    return bits < 32 ? small : bits == 32 ? word : large;
  };
  switch (dtype.code) {
    case DType::Code::signed_integer:
      return by_size(ncclInt8, ncclInt32, ncclInt64);
    case DType::Code::floating:
      return by_size(ncclFloat16, ncclFloat32, ncclFloat64);
    case DType::Code::bfloat:
      return ncclBfloat16;
    case DType::Code::float8_e4m3fn:
      return ncclFloat8e4m3;
    case DType::Code::float8_e5m2:
      return ncclFloat8e5m2;
    default:
      return by_size(ncclUint8, ncclUint32, ncclUint64);
  }
}

/// Does an all-to-all with sends and receives. NCCL has a call for it only since 2.28.
ncclResult_t exchange_parts(const Transfer& transfer, ncclComm* comm, CUstream stream) {
  const Library& api = library();
  ncclResult_t result = ncclSuccess;
  for (int peer = 0; peer < transfer.rank->size && result == ncclSuccess; ++peer) {
    const std::size_t offset = peer * transfer.count;
    result = api.ncclSend(static_cast<const std::byte*>(transfer.from) + offset, transfer.count,
                          ncclUint8, peer, comm, stream);
    if (result != ncclSuccess) break;
    result = api.ncclRecv(static_cast<std::byte*>(transfer.to) + offset, transfer.count, ncclUint8,
                          peer, comm, stream);
  }
  return result;
}

ncclResult_t call(const Transfer& transfer, ncclComm* comm) {
  using enum Transfer::Type;
  constexpr std::array operators{ncclSum, ncclProd, ncclMin, ncclMax, ncclAvg};
  const Library& api = library();
  const void* from = transfer.from;
  void* to = transfer.to;
  const std::size_t count = transfer.count;
  const ncclDataType_t type = type_of(transfer.dtype);
  const ncclRedOp_t how = operators[static_cast<std::size_t>(transfer.reduction)];
  auto* stream = static_cast<CUstream>(transfer.queue);
  switch (transfer.type) {
    case all_reduce:
      return api.ncclAllReduce(from, to, count, type, how, comm, stream);
    case reduce:
      return api.ncclReduce(from, to, count, type, how, transfer.other, comm, stream);
    case broadcast: {
      // The broadcast is in place, so the root's tensor is not written.
      void* data = to != nullptr ? to : const_cast<void*>(from);
      return api.ncclBroadcast(data, data, count, type, transfer.other, comm, stream);
    }
    case all_gather:
      return api.ncclAllGather(from, to, count, type, comm, stream);
    case reduce_scatter:
      return api.ncclReduceScatter(from, to, count, type, how, comm, stream);
    case all_to_all:
      return exchange_parts(transfer, comm, stream);
    case send:
      return api.ncclSend(from, count, type, transfer.other, comm, stream);
    case receive:
      return api.ncclRecv(to, count, type, transfer.other, comm, stream);
  }
  return ncclInvalidArgument;
}

int ask(ncclResult_t (*question)(ncclComm*, int*), ncclComm* comm) {
  int answer = 0;
  library().check(question(comm, &answer), "inspect a communicator");
  return answer;
}

/// Destroys the communicators that have been dropped. A start or a split calls this, since it waits
/// for other ranks anyway.
void destroy_dropped() {
  collect();
  Connection::destroy_closed();
}

/// The owner that handles and queued work keep alive. Its release only closes the connection, which
/// the connection's own thread still holds.
class Rank final : public detail::Rank {
 public:
  static Ref<detail::Rank> make(Kind kind, const Ref<Connection>& connection,
                                backend::Device& gpu) {
    cuda::Undo close([&] { connection->close(); });
    connection->await_start();
    const Connection::Call asking(*connection);
    Ref<Rank> made = make_owner<Rank>(kind, connection, gpu);
    close.dismiss();
    return made;
  }

  Rank(Kind kind, const Ref<Connection>& connection, backend::Device& gpu)
      : detail::Rank(kind, Handle(connection), gpu,
                     ask(library().ncclCommUserRank, connection->comm),
                     ask(library().ncclCommCount, connection->comm)),
        connection_(*connection) {}
  ~Rank() override { connection_.close(); }

  void* native() override {
    require_working();
    return connection_.comm;
  }

  void require_working() const override { connection_.require_working(); }

  void issue(std::span<const Transfer> transfers) override {
    for (const Transfer& transfer : transfers) {
      CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
      cuda::cu().cuStreamIsCapturing(static_cast<CUstream>(transfer.queue), &status);
      if (status != CU_STREAM_CAPTURE_STATUS_NONE) connection_of(transfer).note_capture();
    }
    if (transfers.size() > 1 || transfers[0].type == Transfer::Type::all_to_all) {
      return issue_as_group(transfers);
    }
    const Connection::Call calling(connection_);
    connection_.finish(call(transfers[0], connection_.comm), "communicate");
  }

  Ref<detail::Rank> split(std::optional<int> color, int key) override {
    destroy_dropped();
    const cuda::RelaxedScope scope(connection_.context);
    ncclComm* made = take_part(color, key);
    if (!color) return {};
    const Ref<Connection> child =
        Connection::own(connection_.kind(), connection_.held(), connection_.context, made,
                        connection_.timeout.value_or(CommunicatorOptions().timeout),
                        connection_.blocks, &connection_);
    return make(kind(), child, device);
  }

  void abort() override {
    if (!connection_.timeout) {
      throw UsageError("abort a communicator: it is borrowed; have its own library abort it");
    }
    connection_.fail("it was aborted", Connection::aborted);
  }

 private:
  static Connection& connection_of(const Transfer& transfer) {
    return static_cast<Rank*>(transfer.rank)->connection_;
  }

  /// Makes this rank's call of the split. Returns the new communicator, or null for a rank with no
  /// color.
  ncclComm* take_part(std::optional<int> color, int key) {
    constexpr const char* operation = "split a communicator";
    constexpr int no_color = -1;
    const std::atomic_ref made(connection_.child);
    ncclResult_t result = ncclInProgress;
    // The split can succeed after its parent has failed.
    cuda::Undo abort_late([&] {
      if (result == ncclSuccess && made != nullptr) library().ncclCommAbort(made);
    });
    const Connection::Call calling(connection_);
    made = nullptr;
    result = library().ncclCommSplit(connection_.comm, color.value_or(no_color), key,
                                     &connection_.child, nullptr);
    connection_.finish(result, operation);
    // A non-blocking split may say that it has succeeded, and finish later.
    const bool joined = support::wait_within(CommunicatorOptions().start_timeout, [&] {
      connection_.finish(ncclInProgress, operation);
      return !color || made != nullptr;
    });
    if (!joined)
      throw Unavailable(text("{}: not all the ranks of its color have joined", operation));
    abort_late.dismiss();
    return made;
  }

  static void issue_as_group(std::span<const Transfer> transfers) {
    // The connections are locked in the order of their addresses, so that two threads cannot
    // deadlock.
    std::set<Connection*> connections;
    for (const Transfer& transfer : transfers) connections.insert(&connection_of(transfer));
    std::list<Connection::Call> calling;
    for (Connection* connection : connections) calling.emplace_back(*connection);

    library().check(library().ncclGroupStart(), "communicate");
    ncclResult_t result = ncclSuccess;
    for (auto next = transfers.begin(); next != transfers.end() && result == ncclSuccess; ++next) {
      result = call(*next, connection_of(*next).comm);
    }
    const ncclResult_t ending = library().ncclGroupEnd();
    for (Connection* connection : connections) {
      connection->finish(result != ncclSuccess ? result : ending, "communicate");
    }
  }

  [[nodiscard]] const void* domain() const noexcept override { return &device; }

  Connection& connection_;
};

/// A blocking start cannot be interrupted, so it runs on a thread of its own. If the deadline
/// passes, the thread is abandoned, and aborts any communicator that it gets later.
ncclComm* start(CUcontext context, const ncclUniqueId& id, int rank, int size,
                detail::CommunicationService::Deadline deadline) {
  struct Abort {
    void operator()(ncclComm* comm) const { library().ncclCommAbort(comm); }
  };
  std::packaged_task<std::unique_ptr<ncclComm, Abort>()> task([=] {
    const cuda::RelaxedScope scope(context);
    ncclComm* made = nullptr;
    library().check(library().ncclCommInitRank(&made, size, id, rank), "start a communicator");
    return std::unique_ptr<ncclComm, Abort>(made);
  });
  auto started = task.get_future();
  std::thread(std::move(task)).detach();
  if (started.wait_until(deadline) == std::future_status::ready) return started.get().release();
  throw Unavailable(
      text("start a communicator: not all of its {} ranks joined within start_timeout. Check that "
           "each has started, with the same id and size; NCCL_DEBUG=INFO shows how far they came",
           size));
}

class Service final : public detail::CommunicationService {
 public:
  explicit Service(backend::Registrar& registrar)
      : detail::CommunicationService(registrar),
        // Destroying a communicator frees device memory, which holds up launches until the device
        // is idle.
        rank_kind_(registrar.kind("nccl.communicator", {.release = Release::when_idle})),
        connection_kind_(registrar.kind("nccl.connection")) {}

  void require_library() override { library(); }

  Communicator::Id create_id() override {
    ncclUniqueId id{};
    library().check(library().ncclGetUniqueId(&id), "create a communicator's id");
    return id.internal;
  }

  Ref<detail::Rank> join(const Device& device, const Communicator::Id& id, int rank, int size,
                         Deadline deadline, const CommunicatorOptions& options) override {
    require_library();
    const auto began = std::chrono::steady_clock::now();
    destroy_dropped();
    deadline += std::chrono::steady_clock::now() - began;
    auto* context = device.native<CUcontext>();
    const Group holds{Handle::share(*this), device};
    ncclComm* made = start(context, {id}, rank, size, deadline);
    const bool blocks = support::environment("NCCL_COMM_BLOCKING") != "0";
    return Rank::make(
        rank_kind_,
        Connection::own(connection_kind_, holds, context, made, options.timeout, blocks),
        backend::Handles::get(device, "start a communicator"));
  }

  Ref<detail::Rank> borrow(const Device& device, void* native, Handle owner) override {
    auto* comm = static_cast<ncclComm*>(native);
    const Group holds{Handle::share(*this), device, std::move(owner)};
    const Ref<Connection> connection =
        Connection::borrow(connection_kind_, holds, device.native<CUcontext>(), comm);
    cuda::Undo close([&] { connection->close(); });
    connection->await_start();
    if (const int ordinal = ask(library().ncclCommCuDevice, comm);
        ordinal != device.place().ordinal) {
      throw UsageError(text("borrow a communicator: it is on cuda:{}, not {}", ordinal,
                            to_string(device.place())));
    }
    close.dismiss();
    return Rank::make(rank_kind_, connection,
                      backend::Handles::get(device, "borrow a communicator"));
  }

 private:
  Kind rank_kind_;
  Kind connection_kind_;
};

}  // namespace
}  // namespace tenure::nccl

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "nccl", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<tenure::nccl::Service>("communication");
      }};
  return &manifest;
}
