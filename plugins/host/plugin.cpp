/// The host as a device: its memory, and streams that run on threads.
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <variant>
#include <vector>

#include "modules/support/backoff.hpp"
#include "modules/support/installed_memory.hpp"
#include "modules/support/overloaded.hpp"
// Last, because it imports.
#include "plugins/host/worker.hpp"

import tenure.device;

namespace tenure::host {
namespace {

using Time = std::chrono::steady_clock::time_point;

std::size_t available_bytes() {
  return static_cast<std::size_t>(sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

class Heap final : public Allocator {
 public:
  explicit Heap(Handle origin) : Allocator({.keeps_alive = std::move(origin)}) {}

  void* allocate(std::size_t bytes, void* /*stream*/) override {
    void* data = nullptr;
    if (posix_memalign(&data, 256, bytes) != 0) return nullptr;
    tally_.add(bytes);
    return data;
  }

  void deallocate(void* data, std::size_t bytes, void* /*stream*/) override {
    std::free(data);
    tally_.remove(bytes);
  }

  MemoryStatistics statistics() override { return tally_.statistics(); }

 private:
  std::size_t free_bytes() override { return available_bytes(); }

  backend::Tally tally_;
};

class Event final : public backend::Event {
 public:
  Event(Kind kind, backend::Device& device, bool timed)
      : backend::Event(kind, device), timed_(timed) {}

  void record_by(const std::function<Position(std::function<void()>)>& push) {
    auto time = std::make_shared<Time>();
    Position position = push([time] { *time = std::chrono::steady_clock::now(); });
    const std::scoped_lock lock(mutex_);
    latest_ = {.position = std::move(position), .time = std::move(time)};
  }

  Position position() { return latest().position; }

  bool done() override {
    const Position recorded = position();
    const bool reached = recorded.reached();
    recorded.require_success();
    return reached;
  }

  void synchronize() override {
    const Position recorded = position();
    recorded.wait();
    recorded.require_success();
  }

  double seconds_since(backend::Event& start) override {
    return std::chrono::duration<double>(time() - static_cast<Event&>(start).time()).count();
  }

  [[nodiscard]] void* handle() const noexcept override { return nullptr; }
  [[nodiscard]] bool is_exposed() const noexcept override { return false; }

 private:
  struct Record {
    Position position;
    std::shared_ptr<Time> time;
  };

  Record latest() {
    const std::scoped_lock lock(mutex_);
    return latest_;
  }

  Time time() {
    const Record record = latest();
    if (!timed_ || !record.time || !record.position.reached()) {
      throw UsageError(
          "time two events: both must be timed, recorded and done; create them with the "
          "option timed, record them, and synchronize first");
    }
    return *record.time;
  }

  bool timed_;
  detail::Mutex<detail::Lock::leaf> mutex_;
  Record latest_;
};

class Stream final : public backend::HostStream {
 public:
  Stream(Kind kind, backend::Device& device, const StreamOptions& options)
      : HostStream(kind, device, {.ordered = options.ordered}) {
    detail::finish_host_work_at_exit(device);
  }

  bool done() override { return idle(); }
  [[nodiscard]] bool is_borrowed() const noexcept override { return false; }
  backend::Stream& for_this_thread() override { return *this; }

  void signal(std::uint32_t& flag, std::shared_ptr<detail::Progress> waiter) override {
    push_always([&flag, waiter = std::move(waiter)](const DeviceError* failure) {
      if (failure != nullptr) detail::Track::of(*waiter).report_failure(*failure);
      std::atomic_ref(flag).store(1);
    });
  }

 private:
  bool queue_is_capturing() override { return false; }
  CaptureInfo capture_info() override { return {}; }
  void attach_to_foreign_graph(void* /*graph*/, std::vector<Handle> /*handles*/) override {
    throw UsageError("enqueue: a host stream cannot be captured");
  }

  /// Waits for an event that is recorded on the relay. Polling the producer would need the
  /// producer's lock, which a thread may hold while the driver blocks it behind this very wait.
  void wait_across(backend::Stream& relay, const detail::Point& point) override {
    detail::finish_host_work_at_exit(relay.device());
    const Ref<backend::Event> passed = relay.device().create_event({});
    const std::array accesses{backend::untouched(*passed)};
    relay.submit({backend::Record{passed.get()}, accesses});
    Work work(*this, std::span<const backend::Access>(accesses), detail::Flush::first);
    push([event = passed.get(), point] {
      try {
        // Polls, because a query never waits for the driver's lock. Loading a kernel holds that
        // lock until the GPU is idle.
        support::wait_until([&] { return event->done(); });
        point.timeline->require_success(point.tick);
      } catch (const DeviceError& error) {
        throw DeviceError(
            std::string("a host stream has skipped its work, since its wait for a GPU failed: ") +
                error.what(),
            error.code());
      }
    });
    work.commit();
  }

  Fence record(Fence /*spare*/) override { return worker_.end().count; }
  void finish() override { worker_.drain(); }

  bool passed(Fence fence) override {
    const Position position = worker_.at(fence);
    if (!position.reached()) return false;
    if (const Failure failure = position.failure()) report_failure(*failure);
    return true;
  }

  bool wait_for(Timeline& producer, Fence fence) override {
    auto* other = dynamic_cast<Stream*>(&producer);
    if (other != nullptr) worker_.hold_until(other->worker_.at(fence));
    return other != nullptr;
  }

  void issue(const backend::Command& command, backend::IssueOptions /*options*/) override {
    const support::Overloaded visitor{
        [&](backend::Nothing) { push([] {}); },
        [&](backend::Copy copy) { push([copy] { std::memcpy(copy.to, copy.from, copy.bytes); }); },
        [&](backend::Fill fill) { push([fill] { repeat(fill); }); },
        [&](backend::Call call) { push([call] { backend::HostCall::run(call.call); }); },
        [&](backend::Record mark) {
          static_cast<Event*>(mark.event)->record_by([this](auto task) {
            return push(std::move(task));
          });
        },
        [&](backend::Wait wait) {
          push([position = static_cast<Event*>(wait.event)->position()] {
            position.wait();
            position.require_success();
          });
        },
        [](const auto& /*kernel or foreign work*/) {
          throw UsageError(
              "enqueue: a host stream has no kernels and no native handle; use call to run a host "
              "function");
        }};
    std::visit(visitor, command.operation);
  }

  /// Queues a task, which is skipped if the stream has failed by the time that its turn comes.
  template <class Task>
  Position push(Task task) {
    return push_always([task = std::move(task)](const DeviceError* failure) {
      if (failure == nullptr) task();
    });
  }

  Position push_always(Worker::Function task) try {
    return worker_.push(std::move(task));
  } catch (const std::system_error& error) {
    throw OutOfMemory(std::string("enqueue: the host stream cannot start its thread: ") +
                      error.what() +
                      "; raise the limit on memory or threads, or use fewer streams");
  }

  static void repeat(backend::Fill fill) {
    auto* to = static_cast<std::byte*>(fill.to);
    if (fill.width == 1) {
      std::memset(to, static_cast<int>(fill.pattern), fill.count);
      return;
    }
    for (std::size_t i = 0; i < fill.count; ++i) {
      std::memcpy(to + i * fill.width, &fill.pattern, fill.width);
    }
  }

  Worker worker_;
};

class Device final : public backend::Device {
 public:
  Device(backend::Registrar& registrar, const Handle& plugin)
      : backend::Device(registrar.kind("host.device"), Handle(plugin), Place{}),
        stream_kind_(registrar.kind("host.stream")),
        event_kind_(registrar.kind("host.event")),
        memory_(make_owner<Heap>(plugin)) {}

  [[nodiscard]] const DeviceProperties& properties() const override { return properties_; }
  [[nodiscard]] bool can_reach(Place place) const override { return place.host_can_reach(); }
  [[nodiscard]] Allocator& memory() const override { return *memory_; }
  [[nodiscard]] Allocator& pinned_memory() const override { return *memory_; }
  [[nodiscard]] std::size_t free_bytes() const override { return available_bytes(); }

  Ref<backend::Stream> create_stream(const StreamOptions& options) override {
    return make_owner<Stream>(stream_kind_, *this, options);
  }

  Ref<backend::Event> create_event(const EventOptions& options) override {
    return make_owner<Event>(event_kind_, *this, options.timed);
  }

 private:
  void for_each_owner(const Visitor& visit) const override { visit(*memory_.owner()); }

  Kind stream_kind_;
  Kind event_kind_;
  Ref<Heap> memory_;
  DeviceProperties properties_{.name = "host",
                               .multiprocessors = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)),
                               .memory_bytes = support::installed_memory()};
};

class Platform final : public backend::Platform {
 public:
  explicit Platform(backend::Registrar& registrar)
      : backend::Platform(registrar), device_(make_owner<Device>(registrar, registrar.plugin())) {}

  Ref<backend::Device> device(int /*ordinal*/) override { return device_; }

 private:
  void for_each_owner(const Visitor& visit) const override { visit(*device_); }

  Ref<Device> device_;
};

}  // namespace
}  // namespace tenure::host

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "host", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<tenure::host::Platform>("device.host");
      }};
  return &manifest;
}
