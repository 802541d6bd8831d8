/// What streams and captures use to order and check a command.
module;
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "modules/device/order/tracker.hpp"
module tenure.device:ordering;

import tenure.tensor;
import :arguments;
import :code;
import :command;
import :order;

namespace tenure::detail {

/// All the bytes that one command uses. A command's accesses name owners, and the footprint adds
/// what those lead to: a group's members, kept memory, a kernel's variables and a graph's nodes.
class Footprint {
 public:
  /// With `exact`, the footprint also collects the layouts and names that only the race check
  /// needs.
  Footprint(const backend::Command& given, bool exact);

  /// Each access from its lowest byte to its highest.
  [[nodiscard]] inline std::span<const order::ByteAccess> spans() const noexcept { return spans_; }
  /// The accesses that are known well enough to be checked, with their layouts and names.
  [[nodiscard]] inline std::span<const order::ByteAccess> exact() const noexcept { return exact_; }
  /// The owners that the command reaches through groups and the like.
  [[nodiscard]] inline std::span<const Handle> reached() const noexcept { return reached_; }
  /// The events that the command records.
  [[nodiscard]] inline std::span<Owner* const> recorded() const noexcept { return recorded_; }

  const backend::Command& command;
  const bool is_exact;

 private:
  void add_nodes(const backend::Launchable& graph);
  /// `kernel` is null unless the accesses are a launch's.
  void add_all(const backend::Kernel* kernel, std::span<const backend::Access> accesses);
  void add(const backend::Access& access);
  void add_range(Owner& owner, const Extent& extent, const Layout* layout);
  Owner& lasting_holder(Owner& owner, const void* address);
  void add_held(Owner& owner, Extent extent, bool only_kept);
  void add_held_kernel(const backend::Kernel& kernel, Mode mode);
  void add_variables(const backend::Kernel& kernel, bool may_write,
                     std::span<const MemoryRange> only_read);

  std::shared_ptr<const std::string> title_;
  std::vector<Handle> reached_;
  std::vector<Owner*> recorded_;
  std::set<std::pair<const Owner*, Mode>> seen_;
  /// A command with up to this many accesses allocates nothing. The storage is an arena, because
  /// GCC refuses Boost's small vector in a module partition.
  static constexpr std::size_t usual_uses = 16;
  alignas(order::ByteAccess) std::array<std::byte, usual_uses * sizeof(order::ByteAccess)> room_;
  std::pmr::monotonic_buffer_resource arena_{room_.data(), room_.size()};
  std::pmr::vector<order::ByteAccess> spans_{&arena_};
  std::vector<order::ByteAccess> exact_;

  // The members below describe the launch that is being added, if its kernel uses global variables.

  const backend::Kernel* launched_ = nullptr;
  /// Whether the user has passed the kernel itself to `reads`, to say that it writes no variable.
  bool writes_no_variable_ = false;
  /// The memory that the user has passed to `reads`.
  std::vector<MemoryRange> said_reads_;
};

struct Report {
  /// Equal for two reports about one pair of places in the program.
  std::string places;
  std::string message;
  /// Equal for two reports about one pair of streams.
  std::string streams{};
};
using Reports = std::vector<Report>;

/// Gives the error handler the reports that are new, within the limits in checker.cpp. The caller
/// must hold no lock, since the handler is the user's code.
void deliver(const Reports& reports);

/// The race check of the running streams, or of one capture. It has no lock of its own.
class Checker {
 public:
  /// Adds a command's races to `reports`, remembers the command, and returns its end.
  order::Moment command(OrderedTimeline& stream, order::Position position,
                        const Footprint& footprint, Reports& reports);
  void host_access(const order::ByteAccess& access, Reports& reports);

  /// Notes that the stream's work so far is a producer of `product`.
  void produce(OrderedTimeline& stream, Owner& product);
  /// Notes that the stream has been made to wait for the work that named `owner`.
  void follow_uses(OrderedTimeline& stream, Owner& owner);

  /// The moments that will have passed when a wait of this kind, begun now, returns.
  [[nodiscard]] std::vector<order::Moment> awaited(Observer::Wait what, Owner* subject);
  /// The end of the work so far on each of a device's streams.
  [[nodiscard]] std::vector<order::Moment> work_on(const Owner& device) const;
  void settle(const std::vector<order::Moment>& moments) noexcept;

  /// Forgets a released owner. `heirs` are the owners that it held and that take over its
  /// unfinished work.
  void released(Owner& owner, std::span<Owner* const> heirs);
  void closed(OrderedTimeline& stream) noexcept;

 private:
  struct StreamInfo {
    /// Null once the stream has been released.
    OrderedTimeline* stream;
    /// The label that the stream had when it was released.
    std::string label{};
    /// Only compared, and never dereferenced.
    const Owner* device;
    /// See `OrderedTimeline::borrowed_id`.
    std::uint64_t borrowed_id;
    bool ordered = false;
  };

  /// An owner's latest use and producer on each queue. An event's latest record is its producer.
  struct History {
    std::vector<order::Moment> uses;
    std::vector<order::Moment> producers;
  };

  order::QueueId queue_of(OrderedTimeline& stream);
  History& history_of(Owner& owner);
  void keep_latest(std::vector<order::Moment>& moments, const order::Moment& moment);
  void follow_producers(order::QueueId queue, const Owner& owner);
  [[nodiscard]] std::string label_of_queue(order::QueueId queue) const;
  void report_conflicts(order::QueueId queue, const order::ByteAccess& access, Reports& reports);
  [[nodiscard]] std::string identity_of(order::QueueId queue) const;
  [[nodiscard]] std::string describe(order::QueueId queue, const order::ByteAccess& later,
                                     const order::Entry& earlier) const;

  order::Tracker tracker_;
  std::map<order::QueueId, StreamInfo> queues_;
  std::unordered_map<const Owner*, History> histories_;
  /// For each borrowed queue, by the driver's id: the stream that last borrowed it and, if that
  /// stream has been released, the end of its work.
  std::map<std::uint64_t, order::Moment> borrowed_;
  std::size_t closings_ = 0;
};

/// Locks the `Checker` of the streams that are not being captured, and gives access to it.
class LockedChecker {
 public:
  LockedChecker();
  [[nodiscard]] Checker* operator->() const noexcept;

 private:
  std::unique_lock<Mutex<Lock::order>> lock_;
};

/// Earlier work of an ordered stream that a command must wait for.
struct Conflict {
  order::Moment moment;
  Point point;
  /// The stream's device. Empty once the stream has been released.
  Handle device;
};

/// The unfinished work of ordered streams that conflicts with an access by the host.
[[nodiscard]] std::vector<Conflict> conflicts_with_host(
    std::span<const order::ByteAccess> accesses);

/// One command's state for ordering and the race check. A stream that is running its work calls
/// `admit` until that succeeds, and waits for the `conflicts` in between. A capture uses only the
/// footprint and the reports, and has a log of its own.
class OrderedCommand {
 public:
  OrderedCommand(OrderedTimeline& stream, const backend::Command& command);

  /// Call this with the timeline locked. If it returns true the command has been logged under the
  /// timeline's next tick, which the caller must commit even if the command then fails.
  [[nodiscard]] bool admit();
  /// Notes that the stream has been made to wait for one of the `conflicts`.
  void note_wait(const Conflict& conflict);
  /// Reports the command's races. Call this last, with no lock held.
  void finish();

  const Footprint footprint;
  /// The work that the last `admit` found, and that the stream must wait for.
  std::vector<Conflict> conflicts;
  Reports reports;

 private:
  OrderedTimeline& stream_;
  /// Where the race check has logged the command, if it has.
  order::Moment checked_at_;
  bool has_waited_ = false;
};

/// Installs the observer through which the core tells ordering and the race check of releases and
/// waits.
void start_observing() noexcept;

}  // namespace tenure::detail
