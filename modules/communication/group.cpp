/// Queues transfers on their streams, alone or in a group.
///
/// A transfer is enqueued as another library's work, which accesses the tensors and the
/// communicator. NCCL queues nothing until its own group ends. So a group keeps its calls until its
/// end, and then makes NCCL's whole group inside one enqueue.
module;
#include <algorithm>
#include <array>
#include <atomic>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
module tenure.communication;

namespace tenure::detail {
namespace {

/// One call has at most three accesses: the communicator, the source and the destination.
using Accesses = boost::container::small_vector<backend::Access, 3>;

/// Finds two calls of a group that touch the same bytes, where at least one writes them.
class GroupAccesses {
 public:
  struct Range {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::size_t call;
  };

  struct Conflict {
    std::size_t writer;
    std::size_t other;
    bool other_writes;
  };

  void read(Range range) { reads_.push_back(range); }
  /// One call's writes must not overlap each other.
  void write(Range range) {
    if (range.begin != range.end) writes_.push_back(range);
  }

  [[nodiscard]] std::optional<Conflict> find_conflict() {
    std::ranges::sort(writes_, {}, &Range::begin);
    const auto overlap = std::ranges::adjacent_find(
        writes_, [](const Range& first, const Range& next) { return next.begin < first.end; });
    if (overlap != writes_.end()) return Conflict{overlap[0].call, overlap[1].call, true};
    // The writes are disjoint, so their ends are sorted too.
    for (const Range& read : reads_) {
      for (auto write = std::ranges::upper_bound(writes_, read.begin, {}, &Range::end);
           write != writes_.end() && write->begin < read.end; ++write) {
        if (write->call != read.call) return Conflict{write->call, read.call, false};
      }
    }
    return {};
  }

 private:
  std::vector<Range> reads_;
  std::vector<Range> writes_;
};

/// One transfer that has not been queued yet. NCCL takes plain arrays, so a tensor that is not
/// row-major goes through a copy. Using its memory as it lies would be faster, but silently wrong
/// where two ranks differ in layout.
class Pending {
 public:
  Pending(const Stream& on, const Transfer& transfer, const Tensor* to, const Tensor* from)
      : stream(backend::Handles::wrap(
            Ref<backend::Stream>::share(backend::Handles::get(on, "communicate")))),
        given(transfer),
        rank_(Handle::share(*transfer.rank)),
        to_(to != nullptr ? *to : Tensor()),
        from_(from != nullptr ? *from : Tensor()),
        packed_from_(row_major_like(from_)),
        packed_to_(is_in_place() ? packed_from_ : row_major_like(to_)) {
    given.queue = queue().queue();
  }

  [[nodiscard]] backend::Stream& queue() const {
    return backend::Handles::get(stream, "communicate");
  }

  /// The transfer that NCCL gets.
  [[nodiscard]] Transfer packed() const {
    Transfer transfer = given;
    transfer.to = packed_to_.data();
    transfer.from = packed_from_.data();
    return transfer;
  }

  void add_accesses(Accesses& accesses) const {
    accesses.push_back(backend::untouched(*given.rank));
    if (to_) accesses.push_back({packed_to_.owner(), extent_of(packed_to_, Mode::writes)});
    if (from_) accesses.push_back({packed_from_.owner(), extent_of(packed_from_, Mode::reads)});
  }

  void pack() const {
    if (from_ && !from_.is_contiguous()) stream.copy(packed_from_, from_);
  }
  void unpack() const {
    if (to_ && !to_.is_contiguous()) stream.copy(to_, packed_to_);
  }

  Stream stream;
  /// The transfer, with the addresses of the user's tensors.
  Transfer given;
  /// Whether the stream was being captured when the call joined a group.
  bool captured = false;

 private:
  [[nodiscard]] Tensor row_major_like(const Tensor& tensor) const {
    return !tensor || tensor.is_contiguous() ? tensor
                                             : stream.empty(tensor.shape(), tensor.dtype());
  }

  [[nodiscard]] bool is_in_place() const {
    return to_ && from_ && !to_.is_contiguous() && to_.data() == from_.data() &&
           to_.shape() == from_.shape() && to_.strides() == from_.strides();
  }

  Handle rank_;
  Tensor to_;
  Tensor from_;
  Tensor packed_from_;
  Tensor packed_to_;
};

template <class Function>
void enqueue(backend::Stream& stream, const Accesses& accesses, Function work) {
  const auto on_stream = [&work](void* /*native*/) { work(); };
  stream.submit({backend::Foreign::of(on_stream), {accesses.data(), accesses.size()}});
  // A fence is recorded before the stream's next work, so that the time limit does not count that
  // work.
  detail::Track::of(stream).request(detail::Track::fence_first);
}

/// Whether `receive` matches a send from this rank to itself at the same address. NCCL does not
/// write the memory then.
bool receives_in_place(std::span<const Transfer> transfers, const Transfer& receive) {
  const auto is_to_self = [&](const Transfer& each, Transfer::Type type) {
    return each.type == type && each.rank == receive.rank && each.other == each.rank->index;
  };
  if (!is_to_self(receive, Transfer::Type::receive)) return false;
  // Sends and receives are matched in order.
  auto earlier = std::count_if(transfers.data(), &receive, [&](const Transfer& each) {
    return is_to_self(each, receive.type);
  });
  for (const Transfer& each : transfers) {
    if (is_to_self(each, Transfer::Type::send) && earlier-- == 0) return each.from == receive.to;
  }
  return false;
}

/// Throws if one transfer writes memory that another uses. NCCL runs the calls of a group at the
/// same time, whichever streams they are on.
void require_independent(std::span<const Transfer> transfers) {
  using enum Transfer::Type;
  constexpr std::array names{"all_reduce",     "reduce",     "broadcast", "all_gather",
                             "reduce_scatter", "all_to_all", "send",      "receive"};
  static_assert(names.size() == static_cast<std::size_t>(receive) + 1);
  GroupAccesses accesses;
  for (std::size_t call = 0; call < transfers.size(); ++call) {
    const Transfer& each = transfers[call];
    const std::size_t part = each.count * (each.dtype.bits / 8);
    const std::size_t whole = part * each.rank->size;
    const auto from = reinterpret_cast<std::uintptr_t>(each.from);
    const auto to = reinterpret_cast<std::uintptr_t>(each.to);
    const bool scatters = each.type == reduce_scatter || each.type == all_to_all;
    const bool gathers = each.type == all_gather || each.type == all_to_all;
    if (from != 0) accesses.read({from, from + (scatters ? whole : part), call});
    if (each.type == all_gather && from == to + part * each.rank->index) {
      accesses.write({to, from, call});
      accesses.write({from + part, to + whole, call});
    } else if (to != 0 && !receives_in_place(transfers, each)) {
      accesses.write({to, to + (gathers ? whole : part), call});
    }
  }
  const auto conflict = accesses.find_conflict();
  if (!conflict) return;
  const auto name = [&](std::size_t call) {
    return text("call {} ({})", call + 1, names[static_cast<std::size_t>(transfers[call].type)]);
  };
  throw UsageError(
      text("end a group: {} writes memory that {} {}, but a group's calls run at the same time; "
           "make one of the two after the group, or give it memory of its own",
           name(conflict->writer), name(conflict->other),
           conflict->other_writes ? "also writes" : "reads"));
}

void submit_together(std::span<const Pending> pending) {
  struct Share {
    backend::Stream* stream;
    Accesses accesses{};
  };
  std::vector<Share> shares;
  std::vector<Transfer> transfers;
  for (const Pending& each : pending) {
    if (each.captured && !each.queue().is_capturing()) {
      throw UsageError(
          "end a group: the capture of one of its calls has already ended, so the graph lacks that "
          "call; put the group inside the capture");
    }
    transfers.push_back(each.given);
    auto share = std::ranges::find(shares, &each.queue(), &Share::stream);
    if (share == shares.end()) share = shares.insert(share, {.stream = &each.queue()});
    each.add_accesses(share->accesses);
  }
  require_independent(transfers);
  std::ranges::for_each(pending, &Pending::pack);
  std::ranges::transform(pending, transfers.begin(), &Pending::packed);
  // Only one stream can be locked at a time. So each other stream gets two empty commands: one
  // before the group, which waits for its tensors, and one after, which stamps them.
  const auto touch_others = [&] {
    for (const Share& share : std::span(shares).subspan(1))
      enqueue(*share.stream, share.accesses, [] {});
  };
  touch_others();
  try {
    enqueue(*shares[0].stream, shares[0].accesses, [&] { transfers[0].rank->issue(transfers); });
  } catch (...) {
    touch_others();  // Some of the transfers may have been queued.
    throw;
  }
  touch_others();
  for (const Transfer& transfer : transfers) transfer.rank->require_working();
  std::ranges::for_each(pending, &Pending::unpack);
}

/// One thread's open groups.
struct OpenGroups {
  int depth = 0;
  std::vector<Pending> pending;
};

/// The open groups of all threads. This is not a `thread_local`, for two reasons. Python may end a
/// group on another thread when it closes a generator, and a destructor may communicate after the
/// thread's variables have been destroyed.
struct AllGroups {
  Mutex<Lock::leaf> mutex;
  std::map<std::uint64_t, OpenGroups> by_thread;
};

AllGroups& all_groups() { return support::per_process<AllGroups>(); }

/// Returns a number for this thread. Unlike a thread's id, the number is never reused.
std::uint64_t thread_number() {
  static std::atomic<std::uint64_t> last{0};
  thread_local const std::uint64_t mine = ++last;
  return mine;
}

/// Ends the innermost group of `thread`, and discards all but the first `kept` pending transfers.
/// Returns the remaining transfers if that was the outermost group.
std::vector<Pending> leave_group(std::uint64_t thread, std::size_t kept) {
  std::vector<Pending> dropped;  // Outlives the lock.
  const std::scoped_lock lock(all_groups().mutex);
  const auto found = all_groups().by_thread.find(thread);
  if (found == all_groups().by_thread.end()) return {};  // The group began before a fork.
  OpenGroups& open = found->second;
  for (; open.pending.size() > kept; open.pending.pop_back())
    dropped.push_back(std::move(open.pending.back()));
  if (--open.depth > 0) return {};
  return std::move(all_groups().by_thread.extract(found).mapped().pending);
}

}  // namespace

void submit(const Stream& stream, const Transfer& transfer, const Tensor* to, const Tensor* from) {
  Pending call(stream, transfer, to, from);
  if (CommunicationGroup::is_open()) {
    call.captured = call.queue().is_capturing();
    const std::scoped_lock lock(all_groups().mutex);
    if (const auto open = all_groups().by_thread.find(thread_number());
        open != all_groups().by_thread.end()) {
      return open->second.pending.push_back(std::move(call));
    }
  }
  Accesses accesses;
  call.add_accesses(accesses);
  call.pack();
  const Transfer packed = call.packed();
  enqueue(call.queue(), accesses, [&] { packed.rank->issue({&packed, 1}); });
  // If the communicator failed before this work was stamped, no wait will report the failure for
  // this work. So it is thrown here.
  packed.rank->require_working();
  call.unpack();
}

CommunicationGroup::CommunicationGroup() : thread_(thread_number()) {
  const std::scoped_lock lock(all_groups().mutex);
  OpenGroups& open = all_groups().by_thread[thread_];
  first_ = open.pending.size();
  ++open.depth;
}

CommunicationGroup::~CommunicationGroup() {
  if (!ended_) leave_group(thread_, first_);
}

void CommunicationGroup::end() {
  ended_ = true;
  const std::vector<Pending> pending = leave_group(thread_, SIZE_MAX);
  if (!pending.empty()) submit_together(pending);
}

bool CommunicationGroup::is_open() {
  const std::scoped_lock lock(all_groups().mutex);
  return all_groups().by_thread.contains(thread_number());
}

}  // namespace tenure::detail
