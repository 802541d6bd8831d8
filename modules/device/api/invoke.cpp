/// Checks a call of `invoke` and fills its command, for streams and graphs alike.
module;
#include <atomic>
#include <boost/container/small_vector.hpp>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "modules/support/text.hpp"
module tenure.device;

namespace tenure::backend {
namespace {

using boost::container::small_vector;

/// Set once any batch has captured a call. Until then `forget_versions` has nothing to do.
constinit std::atomic<bool> any_capture{false};

void check_reach(Device& device, std::size_t index, Place place) {
  if (place == device.place() || device.can_reach(place)) return;
  throw UsageError(
      text("invoke: argument {} is in {} memory, which {} cannot reach; copy it there first", index,
           to_string(place), to_string(device.place())));
}

void check_type(const Parameter& parameter, std::size_t index, Argument& argument,
                detail::Number& room) {
  detail::convert_argument(parameter, argument, room);
  const std::string mistake = detail::mistake_in(parameter, index, argument);
  if (!mistake.empty()) throw UsageError("invoke: " + mistake);
  if (argument.form == Parameter::Form::value) argument.dtype = parameter.dtype;
  if (argument.size == parameter.size) return;
  throw UsageError(text("invoke: argument {} is {} bytes, but the parameter is {} bytes", index,
                        argument.size, parameter.size));
}

/// Checks a call's arguments, and holds what the call's command points into.
class CallBindings {
 public:
  CallBindings(Device& device, std::span<const Parameter> parameters,
               std::span<const Argument> given)
      : arguments(given.begin(), given.end()), numbers_(given.size()) {
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      Argument& argument = arguments[index];
      argument.is_handle()
          ? add_handle(*argument.owner)
          : add(device, parameters.empty() ? nullptr : &parameters[index], index, argument);
      values.push_back(const_cast<void*>(argument.bytes()));
    }
  }

  small_vector<Argument, 16> arguments;
  small_vector<void*, 16> values;
  small_vector<Access, 16> accesses;

 private:
  /// Adds two accesses for a library's handle, since a call writes both the handle's memory and its
  /// internal state. The owner's address stands for that state.
  void add_handle(Owner& owner) {
    accesses.push_back({&owner, detail::extent_at(&owner, 1, detail::Mode::writes)});
    accesses.push_back({&owner});
  }

  void add(Device& device, const Parameter* parameter, std::size_t index, Argument& argument) {
    if (parameter != nullptr) check_type(*parameter, index, argument, numbers_[index]);
    if (argument.owner != nullptr && argument.address != nullptr)
      check_reach(device, index, argument.memory.place);
    for (const Retained& inner : argument.retained) {
      if (!inner.place) add_handle(*inner.handle.owner());
      if (inner.place && inner.must_be_reachable) check_reach(device, index, *inner.place);
    }
    for_each_access(parameter, index, argument,
                    [&](const Access& each) { accesses.push_back(each); });
  }

  small_vector<detail::Number, 16> numbers_;
};

/// Submits a call, but runs its function only after the stream's lock has been released.
void submit_unlocked(Stream& stream, const Command& command) {
  const Foreign& call = *command.as<Foreign>();
  std::optional<void*> queue;
  const auto note_queue = [&](void* native) { queue = native; };
  Foreign first = Foreign::of(note_queue);
  first.invocation = call.invocation;
  stream.submit({first, command.accesses});
  if (!queue) return;  // The call's work has joined a run.
  const Batcher::Pause pause(stream.batcher());
  try {
    const detail::EnqueueScope scope;
    call.enqueue(call.context, *queue);
  } catch (...) {
    stream.submit({Foreign::mark(), command.accesses});  // Some work may have been queued.
    throw;
  }
  stream.submit({Foreign::mark(), command.accesses});
}

}  // namespace

void forget_versions(std::span<const Access> accesses) {
  if (!any_capture) return;
  const auto forget = [](Owner& owner) {
    detail::forget_version(owner);
    return owner.kind().options().release == Release::at_drop;  // Such as a group.
  };
  for (const Access& access : accesses) {
    if (forget(*access.owner)) (void)detail::walk_edges(std::span(&access, 1), forget);
  }
}

void invoke(Sink& sink, const Callable& function, std::span<const Argument> arguments) {
  const CallBindings bound(sink.device(), function.parameters, arguments);
  bool was_called = false;
  const auto call = [&](void* stream) {
    if (std::exchange(was_called, true) && function.clear_error != nullptr) function.clear_error();
    function.call(function.context, stream, bound.values.data());
  };
  Invocation invocation{
      function.identity, {bound.arguments.data(), bound.arguments.size()}, function.is_interpreted};
  Foreign work = Foreign::of(call);
  work.invocation = &invocation;
  const Command command{work, {bound.accesses.data(), bound.accesses.size()}};

  auto* stream = dynamic_cast<Stream*>(&sink);
  if (stream == nullptr || !stream->batcher().keeps_commands() || !stream->runs_its_work()) {
    forget_versions(command.accesses);
  } else {
    if (!any_capture) any_capture = true;
    const CallOutcome outcome = stream->batcher().capture(invocation, command);
    // A function that queues nothing may be there to change a handle's settings.
    if (outcome == CallOutcome::no_work || outcome == CallOutcome::no_work_expected)
      forget_versions(command.accesses);
    if (outcome == CallOutcome::no_work) return;
  }
  if (stream != nullptr && function.is_interpreted) return submit_unlocked(*stream, command);
  sink.submit(command);
}

}  // namespace tenure::backend
