/// NCCL in miniature, in the simulated driver's library. Ranks may be threads or processes: each
/// message is a file in a folder that the id names. As within one machine, nothing notices a dead
/// rank, unless a test makes ncclCommGetAsyncError fail.
///
/// It reads NCCL_COMM_SPLIT_SHARE_RESOURCES, and these variables of its own:
///
///     SIMULATED_NCCL_VERSION        the version's code, such as 22105
///     SIMULATED_NCCL_NONBLOCKING    work is queued only at the third question after its call
///     SIMULATED_NCCL_CONNECTS_LATE  a communicator's first call waits for every rank's
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <thread>
#include <tuple>
#include <utility>

#include "modules/support/text.hpp"
#include "plugins/nccl/abi.hpp"
#include "tests/sim/state.hpp"

namespace fs = std::filesystem;
using namespace sim;

namespace {

/// What queued work shares with its communicator. The driver's lock guards it.
struct Member {
  fs::path folder;
  int rank = 0;
  int size = 1;
  int device = 0;
  int splits = 0;
  int unfinished = 0;
  std::atomic<bool> freed{false};
  /// A split that shares its parent's resources shares this flag too.
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>(false);
  /// Calls that are waiting for other ranks.
  std::atomic<int> callers{0};
  bool connected = std::getenv("SIMULATED_NCCL_CONNECTS_LATE") == nullptr;
  /// By peer.
  std::map<int, int> sent{};
  std::map<int, int> received{};

  [[nodiscard]] bool ended() const { return freed || *aborted; }
};

struct Piece {
  int peer;
  const void* data;
  std::size_t bytes;
};

using Messages = std::vector<std::string>;

/// One call.
struct Exchange {
  ncclComm* comm;
  CUstream stream;
  std::vector<Piece> out{};
  /// Where each would go if it were only copied.
  std::vector<Piece> in{};
  /// Leaves the result in the first. If it is empty, each is copied.
  std::function<void(Messages&)> combine{};
};

}  // namespace

struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<Member> member;
  /// Each graph that has captured it has a copy.
  std::shared_ptr<int> captured = std::make_shared<int>();
  bool blocking = std::getenv("SIMULATED_NCCL_NONBLOCKING") == nullptr;
  std::vector<Exchange> late{};
  std::function<void()> late_split{};
  int questions_left = 0;
};

namespace {

thread_local int group_depth = 0;
thread_local std::vector<Exchange> grouped;
thread_local std::vector<ncclComm*> grouped_aborts;

int version() {
  const char* chosen = std::getenv("SIMULATED_NCCL_VERSION");
  return chosen != nullptr ? std::stoi(chosen) : 22809;
}

Table<ncclComm*, ncclComm>& communicators() {
  static auto* const all = new Table<ncclComm*, ncclComm>{"communicator"};
  return *all;
}

ncclResult_t locked(const char* name, unsigned rules, const std::function<void()>& body) {
  return call(name, rules, body) == CUDA_SUCCESS ? ncclSuccess : ncclSystemError;
}

void post(const fs::path& file, std::string_view bytes) {
  const fs::path unfinished = file.string() + ".part";
  std::ofstream(unfinished) << bytes;
  std::error_code ignored;  // An aborted rank takes the folder with it.
  fs::rename(unfinished, file, ignored);
}

std::string contents(const fs::path& file) {
  std::ifstream stream(file);
  return {std::istreambuf_iterator<char>(stream), {}};
}

/// Gives every rank's `word`, or nothing if the communicator is ended first.
Messages meet(Member& member, const std::string& occasion, const std::string& word) {
  const auto file_of = [&](int rank) { return member.folder / text("{}-{}", occasion, rank); };
  post(file_of(member.rank), word);
  Messages words;
  ++member.callers;
  for (int rank = 0; rank < member.size; ++rank) {
    while (!fs::exists(file_of(rank)) && !member.ended()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    words.push_back(contents(file_of(rank)));
  }
  if (member.ended()) {
    // NCCL sleeps between its tries to connect, and sees an abort only when it wakes.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    words.clear();
  }
  --member.callers;
  return words;
}

ncclResult_t start(ncclComm** made, const fs::path& folder, int rank, int size) {
  const auto member = std::make_shared<Member>(folder, rank, size);
  fs::create_directories(folder);
  meet(*member, "joined", "");
  return locked("ncclCommInitRank", context | unsafe, [&] {
    member->device = current_device();
    *made = communicators().add(std::make_shared<ncclComm>(member));
    if (!communicators()[*made]->blocking) communicators()[*made]->questions_left = 3;
  });
}

ncclResult_t end(const char* name, ncclComm* handle, bool aborts) {
  std::shared_ptr<ncclComm> comm;
  const auto free = [&] {
    comm = communicators().remove(handle);
    Member& member = *comm->member;
    if (member.callers != 0) violation("a communicator is freed while a call is inside NCCL");
    if (aborts) *member.aborted = true;
    wait_until([&] { return member.unfinished == 0 && comm->captured.use_count() == 1; });
    member.freed = true;
  };
  // NCCL frees on a thread of its own, so the caller's capture mode protects no capture.
  ncclResult_t result = ncclSuccess;
  std::thread([&] { result = locked(name, destroys | unsafe, free); }).join();
  if (!comm) return result;
  const Member& member = *comm->member;
  post(member.folder / text("left-{}", member.rank), "");
  bool all_have_left = true;
  for (int rank = 0; rank < member.size; ++rank) {
    all_have_left &= fs::exists(member.folder / text("left-{}", rank));
  }
  std::error_code ignored;
  if (all_have_left) fs::remove_all(member.folder, ignored);
  return result;
}

/// One run of the calls of one group on one stream: first all send, then all receive.
void add_steps(std::deque<Op>& ops, const std::vector<Exchange>& calls,
               const std::vector<std::shared_ptr<Member>>& members,
               const std::vector<std::function<bool()>>& checks) {
  const auto awaited = std::make_shared<std::vector<fs::path>>();
  const auto usable = [=] {
    return std::ranges::all_of(checks, [](const auto& check) { return check(); }) &&
           std::ranges::none_of(members, [](const auto& member) { return member->ended(); });
  };
  for (const auto& member : members) ++member->unfinished;
  ops.push_back({.run = [=](Stream&) {
    for (std::size_t i = 0; i < calls.size() && usable(); ++i) {
      Member& self = *members[i];
      for (const Piece& piece : calls[i].out) {
        post(self.folder / text("{}-{}-{}", self.rank, piece.peer, self.sent[piece.peer]++),
             {static_cast<const char*>(piece.data), piece.bytes});
      }
      for (const Piece& piece : calls[i].in) {
        awaited->push_back(self.folder /
                           text("{}-{}-{}", piece.peer, self.rank, self.received[piece.peer]++));
      }
    }
  }});
  const auto receive = [=](Stream&) {
    for (const auto& member : members) --member->unfinished;
    if (!usable()) return;
    auto file = awaited->begin();
    for (const Exchange& each : calls) {
      Messages messages;
      for (const Piece& piece : each.in) {
        if (messages.emplace_back(contents(*file)).size() != piece.bytes) {
          return violation("two ranks disagree about a message's size");
        }
        fs::remove(*file++);
      }
      if (each.combine && !messages.empty()) each.combine(messages);
      for (std::size_t i = 0; i < messages.size(); ++i) {
        std::memcpy(const_cast<void*>(each.in[i].data), messages[i].data(), messages[i].size());
      }
    }
  };
  ops.push_back({.run = receive, .ready = [=] {
                   return !usable() || std::ranges::all_of(*awaited, [](const fs::path& file) {
                     return fs::exists(file);
                   });
                 }});
}

void queue(const std::vector<Exchange>& all) {
  std::map<CUstream, std::vector<Exchange>> by_stream;
  for (const Exchange& each : all) by_stream[each.stream].push_back(each);
  for (const auto& [stream, calls] : by_stream) {
    std::vector<std::shared_ptr<Member>> members;
    std::vector<std::shared_ptr<int>> captured;
    std::vector<std::function<bool()>> checks;
    for (const Exchange& each : calls) {
      const ncclComm& comm = *communicators()[each.comm];
      if (stream_of(stream)->device != comm.member->device) forbid("a stream of another device");
      members.push_back(comm.member);
      if (stream_of(stream)->capture) captured.push_back(comm.captured);
      // As NCCL does, it works on the communicator's device, whichever is current.
      const std::intptr_t home = comm.member->device + 1;
      context_stack().push_back(reinterpret_cast<CUcontext>(home));  // NOLINT(*-no-int-to-ptr)
      for (const auto* pieces : {&each.out, &each.in}) {
        for (const Piece& piece : *pieces) checks.push_back(watch(piece.data, piece.bytes, false));
      }
      context_stack().pop_back();
    }
    enqueue(stream, CU_GRAPH_NODE_TYPE_KERNEL,
            [calls, members, checks, held = captured](std::deque<Op>& ops) {
              add_steps(ops, calls, members, checks);
            });
    // NCCL orders its graphs among themselves by an event, whose node no stream follows.
    if (stream_of(stream)->capture && members[0]->size > 1) {
      add_captured_node(*stream_of(stream), CU_GRAPH_NODE_TYPE_EVENT_RECORD, emit({}));
    }
  }
}

ncclResult_t end_group() {
  if (--group_depth > 0) return ncclSuccess;
  for (ncclComm* comm : std::exchange(grouped_aborts, {})) end("ncclGroupEnd", comm, true);
  if (grouped.empty()) return ncclSuccess;
  bool is_late = false;
  const ncclResult_t result = locked("ncclGroupEnd", context, [&] {
    std::vector<Exchange> all = std::exchange(grouped, {});
    ncclComm& comm = *communicators()[all[0].comm];
    if (comm.blocking) return queue(all);
    comm.late = std::move(all);
    comm.questions_left = 3;
    is_late = true;
  });
  grouped.clear();
  return is_late ? ncclInProgress : result;
}

/// `describe` fills in the exchange of a rank.
ncclResult_t give(const char* name, ncclComm* comm, CUstream stream,
                  const std::function<void(Exchange&, const Member&)>& describe) {
  ++group_depth;
  std::shared_ptr<Member> member;
  ncclResult_t result = locked(name, none, [&] {
    member = communicators()[comm]->member;
    describe(grouped.emplace_back(Exchange{comm, stream}), *member);
  });
  if (result == ncclSuccess && !std::exchange(member->connected, true) &&
      meet(*member, "connected", "").empty()) {
    grouped.clear();
    result = ncclSystemError;
  }
  const ncclResult_t ending = end_group();
  return result != ncclSuccess ? result : ending;
}

std::size_t size_of(ncclDataType_t type) {
  constexpr std::array sizes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return sizes.at(type);
}

template <class T>
void combine_as(Messages& messages, ncclRedOp_t how) {
  for (std::size_t at = 0; at < messages[0].size(); at += sizeof(T)) {
    T total{};
    for (const std::string& message : messages) {
      T next{};
      std::memcpy(&next, message.data() + at, sizeof(T));
      total = &message == messages.data() ? next
              : how == ncclProd           ? static_cast<T>(total * next)
              : how == ncclMax            ? std::max(total, next)
              : how == ncclMin            ? std::min(total, next)
                                          : static_cast<T>(total + next);
    }
    if (how == ncclAvg) total = static_cast<T>(total / static_cast<T>(messages.size()));
    std::memcpy(messages[0].data() + at, &total, sizeof(T));
  }
  messages.resize(1);
}

/// Every rank's message is combined into `to`.
void reduce_into(Exchange& exchange, const Member& member, void* to, std::size_t count,
                 ncclDataType_t type, ncclRedOp_t how) {
  const std::map<ncclDataType_t, void (*)(Messages&, ncclRedOp_t)> known{
      {ncclInt8, combine_as<std::int8_t>},   {ncclUint8, combine_as<std::uint8_t>},
      {ncclInt32, combine_as<std::int32_t>}, {ncclUint32, combine_as<std::uint32_t>},
      {ncclInt64, combine_as<std::int64_t>}, {ncclUint64, combine_as<std::uint64_t>},
      {ncclFloat32, combine_as<float>},      {ncclFloat64, combine_as<double>}};
  if (!known.contains(type)) forbid("a type that only the real NCCL reduces");
  for (int peer = 0; peer < member.size; ++peer)
    exchange.in.push_back({peer, to, count * size_of(type)});
  exchange.combine = [combine = known.at(type), how](Messages& all) { combine(all, how); };
}

/// To each rank, from `step` bytes further on.
void send_to_all(Exchange& exchange, const Member& member, const void* from, std::size_t bytes,
                 std::size_t step = 0) {
  for (int peer = 0; peer < member.size; ++peer) {
    exchange.out.push_back({peer, static_cast<const char*>(from) + peer * step, bytes});
  }
}

ncclResult_t answer(const char* name, ncclComm* comm, int* value, int Member::* field) {
  bool busy = false;
  const ncclResult_t result = locked(name, none, [&] {
    *value = *communicators()[comm]->member.*field;
    busy = communicators()[comm]->questions_left > 0;
  });
  return busy ? ncclInvalidArgument : result;
}

}  // namespace

ncclResult_t ncclGetVersion(int* code) {
  *code = version();
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::string name = text("simulated-nccl-{}-{}", getpid(),
                                std::chrono::steady_clock::now().time_since_epoch().count());
  *id = {};
  std::memcpy(id->internal.data(), name.data(), name.size());
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "an error of the simulated NCCL"; }
const char* ncclGetLastError(ncclComm* /*unused*/) { return ""; }

ncclResult_t ncclCommInitRank(ncclComm** made, int size, ncclUniqueId id, int rank) {
  return start(made, fs::temp_directory_path() / reinterpret_cast<const char*>(id.internal.data()),
               rank, size);
}

ncclResult_t ncclCommSplit(ncclComm* comm, int color, int key, ncclComm** made, void* /*config*/) {
  std::shared_ptr<Member> parent;
  std::string occasion;
  locked(__func__, none, [&] {
    parent = communicators()[comm]->member;
    occasion = text("split{}", parent->splits++);
  });
  const Messages words = parent ? meet(*parent, occasion, text("{} {}", color, key)) : Messages();
  if (words.empty()) return ncclSystemError;
  if (color < 0) return ncclSuccess;
  int rank = 0;
  int size = 0;
  for (int other = 0; other < parent->size; ++other) {
    if (std::stoi(words[other]) != color) continue;
    ++size;
    const int others_key = std::stoi(words[other].substr(words[other].find(' ')));
    rank += std::tie(others_key, other) < std::tie(key, parent->rank) ? 1 : 0;
  }
  ncclComm* child = nullptr;
  start(&child, text("{}-{}-{}", parent->folder.string(), occasion, color), rank, size);
  return locked(__func__, none, [&] {
    ncclComm& from = *communicators()[comm];
    const char* shares = std::getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
    if (shares != nullptr && std::string_view(shares) == "1") {
      communicators()[child]->member->aborted = parent->aborted;
    }
    from.late_split = [=] { *made = child; };
    from.questions_left = from.blocking ? 0 : 3;
    if (from.blocking) std::exchange(from.late_split, {})();
  });
}

ncclResult_t ncclCommDestroy(ncclComm* comm) { return end(__func__, comm, false); }

ncclResult_t ncclCommAbort(ncclComm* comm) {
  if (group_depth == 0 || version() < 22200) return end(__func__, comm, true);
  grouped_aborts.push_back(comm);
  return locked(__func__, reliable, [&] { *communicators()[comm]->member->aborted = true; });
}

ncclResult_t ncclCommGetAsyncError(ncclComm* handle, ncclResult_t* state) {
  *state = ncclRemoteError;
  locked(__func__, reliable, [&] {
    ncclComm& comm = *communicators()[handle];
    if (std::exchange(comm.questions_left, std::max(comm.questions_left - 1, 0)) == 1) {
      queue(std::exchange(comm.late, {}));
      if (comm.late_split) std::exchange(comm.late_split, {})();
    }
    *state = comm.questions_left > 0 ? ncclInProgress : ncclSuccess;
  });
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm* comm, int* size) {
  return answer(__func__, comm, size, &Member::size);
}
ncclResult_t ncclCommUserRank(ncclComm* comm, int* rank) {
  return answer(__func__, comm, rank, &Member::rank);
}
ncclResult_t ncclCommCuDevice(ncclComm* comm, int* ordinal) {
  return answer(__func__, comm, ordinal, &Member::device);
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return end_group(); }

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t how, ncclComm* comm, CUstream stream) {
  return give(__func__, comm, stream, [&](Exchange& exchange, const Member& member) {
    reduce_into(exchange, member, to, count, type, how);
    send_to_all(exchange, member, from, count * size_of(type));
  });
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t how, int root, ncclComm* comm, CUstream stream) {
  return give(__func__, comm, stream, [&](Exchange& exchange, const Member& member) {
    if (member.rank == root) reduce_into(exchange, member, to, count, type, how);
    exchange.out.push_back({root, from, count * size_of(type)});
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm* comm, CUstream stream) {
  return give(__func__, comm, stream, [&](Exchange& exchange, const Member& member) {
    if (member.rank == root) send_to_all(exchange, member, from, count * size_of(type));
    exchange.in.push_back({root, to, count * size_of(type)});
  });
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm* comm, CUstream stream) {
  return give(__func__, comm, stream, [&](Exchange& exchange, const Member& member) {
    const std::size_t bytes = count * size_of(type);
    send_to_all(exchange, member, from, bytes);
    for (int peer = 0; peer < member.size; ++peer) {
      exchange.in.push_back({peer, static_cast<char*>(to) + peer * bytes, bytes});
    }
  });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t how, ncclComm* comm, CUstream stream) {
  return give(__func__, comm, stream, [&](Exchange& exchange, const Member& member) {
    reduce_into(exchange, member, to, count, type, how);
    send_to_all(exchange, member, from, count * size_of(type), count * size_of(type));
  });
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm* comm, CUstream stream) {
  return give(__func__, comm, stream, [&](Exchange& exchange, const Member&) {
    exchange.out.push_back({peer, from, count * size_of(type)});
  });
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm* comm,
                      CUstream stream) {
  return give(__func__, comm, stream, [&](Exchange& exchange, const Member&) {
    exchange.in.push_back({peer, to, count * size_of(type)});
  });
}
