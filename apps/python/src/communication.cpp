/// Communicators.
#include <future>
#include <list>
#include <stop_token>

#include "api.hpp"
#include "docstrings/communication.hpp"
#include "sys_path.hpp"

import tenure.communication;

namespace tenure::python {
namespace {

using tenure::detail::CommunicationGroup;

/// Runs a wait for other ranks. On Ctrl-C it calls `give_up`, which tells the wait to end, and
/// leaves the wait to finish on its own thread.
Communicator start(
    std::function<Communicator()> wait, const std::function<void()>& give_up = [] {}) {
  // A start destroys what has been dropped, but the thread that waits releases nothing.
  without_gil(collect);
  const auto task = std::make_shared<std::packaged_task<Communicator()>>(std::move(wait));
  std::future<Communicator> started = task->get_future();
  try {
    if (!watch_thread([task] { (*task)(); })) without_gil([&] { (*task)(); });
  } catch (...) {
    give_up();
    throw;
  }
  return started.get();
}

Communicator split(const Communicator& parent, std::optional<int> color, int key) {
  // A split in an open group must be refused, and only this thread can see that group.
  if (CommunicationGroup::is_open()) return parent.split(color, key);
  return start([=] { return parent.split(color, key); },
               [&] {
                 try {
                   parent.abort();
                 } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): it is borrowed.
                 }
               });
}

CommunicatorOptions to_options(double start_timeout, double timeout) {
  return {.start_timeout = std::chrono::duration<double>(start_timeout),
          .timeout = std::chrono::duration<double>(timeout)};
}

Reduction to_reduction(std::string_view name) {
  constexpr std::array names{"sum", "product", "min", "max", "average"};
  static_assert(names.size() == static_cast<std::size_t>(Reduction::average) + 1);
  return static_cast<Reduction>(choose("the reduction", name, names));
}

/// The tensors of one call, with the stream that they are for.
struct Borrowed {
  Stream stream;
  Operands operands{stream};
};

/// The tensors of this thread's `with` groups, whose work is queued only as the outermost ends.
thread_local std::weak_ptr<std::list<Borrowed>> borrowed_in_group;

/// Calls `call` with the two tensors and without the GIL. None is an empty tensor.
template <class Call>
void with_tensors(const Stream& stream, nb::handle to, nb::handle from, const Call& call) {
  const auto group = borrowed_in_group.lock();
  // A group that C++ has opened does not say when it ends.
  Operands alone(stream, CommunicationGroup::is_open() ? Operands::Last::yes : Operands::Last::no);
  Operands& operands = group ? group->emplace_back(stream).operands : alone;
  const Tensor target = to.is_none() ? Tensor() : operands.tensor(to);
  const Tensor source = from.is(to) ? target : from.is_none() ? Tensor() : operands.tensor(from);
  without_gil([&] { call(target, source); });
  if (target) operands.will_write(to);
  operands.note_writes();
}

/// What `with Communicator.group()` gives.
class GroupBlock {
 public:
  void enter() {
    if (group_) throw UsageError("begin a group: this one has already begun");
    borrowed_ = borrowed_in_group.lock();
    if (!CommunicationGroup::is_open()) {
      borrowed_in_group = borrowed_ = std::make_shared<std::list<Borrowed>>();
    }
    group_ = std::make_unique<CommunicationGroup>();
  }

  void exit(bool failed) {
    if (!group_) throw UsageError("end a group: it has not begun");
    const auto until_queued = std::move(borrowed_);
    const std::unique_ptr<CommunicationGroup> ending = std::move(group_);
    if (!failed) without_gil([&] { ending->end(); });
  }

 private:
  std::shared_ptr<std::list<Borrowed>> borrowed_;
  std::unique_ptr<CommunicationGroup> group_;
};

void bind_starts(nb::class_<Communicator, Handle>& type) {
  const CommunicatorOptions usual;
  type.def_static(
          "from_environment",
          [](const Device& device, double start_timeout, double timeout) {
            share_sys_path();
            std::stop_source stop;
            return start(
                [=, options = to_options(start_timeout, timeout)] {
                  return tenure::detail::join_launched(device, options, stop.get_token());
                },
                [&] { stop.request_stop(); });
          },
          "device"_a, nb::kw_only(), "start_timeout"_a = usual.start_timeout.count(),
          "timeout"_a = usual.timeout.count(), doc::from_environment)
      .def_static("local_rank", &Communicator::local_rank, doc::local_rank)
      .def_static(
          "create_id",
          [] {
            share_sys_path();
            const Communicator::Id id = without_gil(Communicator::create_id);
            return nb::bytes(id.data(), id.size());
          },
          doc::create_id)
      .def_static(
          "join",
          [](const Device& device, nb::handle given, int rank, int size, double start_timeout,
             double timeout) {
            const std::string bytes = to_bytes(given);
            Communicator::Id id;
            if (bytes.size() != id.size()) {
              throw UsageError(
                  text("start a communicator: the id has {} bytes, and create_id's has {}",
                       bytes.size(), id.size()));
            }
            std::ranges::copy(std::as_bytes(std::span(bytes)), id.begin());
            share_sys_path();
            return start([=, options = to_options(start_timeout, timeout)] {
              return Communicator::join(device, id, rank, size, options);
            });
          },
          "device"_a, "id"_a, "rank"_a, "size"_a, nb::kw_only(),
          "start_timeout"_a = usual.start_timeout.count(), "timeout"_a = usual.timeout.count(),
          doc::join)
      .def_static(
          "borrow",
          [](const Device& device, std::uintptr_t native, nb::handle owner) {
            const Handle held = to_handle(owner);
            share_sys_path();
            return without_gil(
                [&] { return Communicator::borrow(device, to_pointer(native), held); });
          },
          "device"_a, "native"_a, nb::kw_only(), "owner"_a = nb::none(), doc::borrow)
      .def(
          "split",
          [](const Communicator& self, std::optional<int> color, int key) {
            Communicator part = split(self, color, key);
            return part ? std::optional(std::move(part)) : std::nullopt;
          },
          "color"_a.none(), "key"_a = 0, doc::split)
      .def("abort", &Communicator::abort, doc::abort);
}

void bind_collectives(nb::class_<Communicator, Handle>& type) {
  using Self = const Communicator&;
  using Given = const Tensor&;
  type.def(
          "all_reduce",
          [](Self self, const Stream& stream, nb::handle to, nb::handle from,
             std::string_view how) {
            const Reduction reduction = to_reduction(how);
            with_tensors(stream, to, from.is_none() ? to : from, [&](Given target, Given source) {
              self.all_reduce(stream, target, source, reduction);
            });
          },
          "stream"_a, "to"_a, "source"_a = nb::none(), nb::kw_only(), "reduction"_a = "sum",
          doc::all_reduce)
      .def(
          "reduce",
          [](Self self, const Stream& stream, nb::handle to, nb::handle from, int root,
             std::string_view how) {
            const Reduction reduction = to_reduction(how);
            with_tensors(stream, root == self.rank() ? to : nb::none(), from,
                         [&](Given target, Given source) {
                           self.reduce(stream, target, source, root, reduction);
                         });
          },
          "stream"_a, "to"_a.none(), "source"_a, "root"_a, nb::kw_only(), "reduction"_a = "sum",
          doc::reduce)
      .def(
          "broadcast",
          [](Self self, const Stream& stream, nb::handle tensor, int root) {
            const bool sends = root == self.rank();
            with_tensors(stream, sends ? nb::none() : tensor, tensor,
                         [&](Given, Given source) { self.broadcast(stream, source, root); });
          },
          "stream"_a, "tensor"_a, "root"_a, doc::broadcast)
      .def(
          "all_gather",
          [](Self self, const Stream& stream, nb::handle whole, nb::handle part) {
            with_tensors(stream, whole, part, [&](Given target, Given source) {
              self.all_gather(stream, target, source);
            });
          },
          "stream"_a, "whole"_a, "part"_a, doc::all_gather)
      .def(
          "reduce_scatter",
          [](Self self, const Stream& stream, nb::handle part, nb::handle whole,
             std::string_view how) {
            const Reduction reduction = to_reduction(how);
            with_tensors(stream, part, whole, [&](Given target, Given source) {
              self.reduce_scatter(stream, target, source, reduction);
            });
          },
          "stream"_a, "part"_a, "whole"_a, nb::kw_only(), "reduction"_a = "sum",
          doc::reduce_scatter)
      .def(
          "all_to_all",
          [](Self self, const Stream& stream, nb::handle to, nb::handle from) {
            with_tensors(stream, to, from, [&](Given target, Given source) {
              self.all_to_all(stream, target, source);
            });
          },
          "stream"_a, "to"_a, "source"_a, doc::all_to_all)
      .def(
          "send",
          [](Self self, const Stream& stream, nb::handle from, int peer) {
            with_tensors(stream, nb::none(), from,
                         [&](Given, Given source) { self.send(stream, source, peer); });
          },
          "stream"_a, "source"_a, "peer"_a, doc::send)
      .def(
          "receive",
          [](Self self, const Stream& stream, nb::handle to, int peer) {
            with_tensors(stream, to, nb::none(),
                         [&](Given target, Given) { self.receive(stream, target, peer); });
          },
          "stream"_a, "to"_a, "peer"_a, doc::receive)
      .def_static(
          "group", [] { return new GroupBlock; }, nb::rv_policy::take_ownership, doc::group);
}

}  // namespace

void bind_communication(nb::module_& module) {
  nb::class_<GroupBlock>(module, "CommunicationGroup",
                         "The context manager of `Communicator.group`.")
      .def("__enter__", &GroupBlock::enter)
      .def(
          "__exit__",
          [](GroupBlock& self, nb::handle type, nb::handle /*value*/, nb::handle /*trace*/) {
            self.exit(!type.is_none());
          },
          nb::arg().none(), nb::arg().none(), nb::arg().none());

  nb::class_<Communicator, Handle> type(module, "Communicator", doc::communicator);
  type.def_prop_ro("rank", &Communicator::rank, "This process's rank, from 0.")
      .def_prop_ro("size", &Communicator::size, "The number of ranks.")
      .def_prop_ro("device", &Communicator::device, "This rank's GPU.")
      .def("__repr__", [](nb::pointer_and_handle<Communicator> self) {
        return describe(self.h, text("rank {} of {} on {}", self.p->rank(), self.p->size(),
                                     to_string(self.p->device().place())));
      });
  bind_starts(type);
  bind_collectives(type);
}

}  // namespace tenure::python
