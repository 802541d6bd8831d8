/// Waits between a stream of the host and one of a GPU, neither of which has the other's fences.
/// A relay, which is a stream of the producer's device, waits in its place and passes the news on.
module;
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include "modules/support/backoff.hpp"
module tenure.device;

import :ordering;

namespace tenure::detail {
namespace {

/// It lives as long as `stream`.
backend::Stream& relay_of(backend::Stream& stream, backend::Device& device) {
  const DeferralScope deferral;
  const std::scoped_lock lock(state_of(stream).order.relays_mutex);
  Handle& relay = state_of(stream).order.relays[&device];
  if (!relay) relay = device.create_stream({});
  return static_cast<backend::Stream&>(*relay.owner());
}

/// By an event, and not by polling the producer, whose lock a thread may hold while the driver
/// blocks it behind this very wait.
void hold_host_up(backend::Stream& host, backend::Stream& relay, const Point& point) {
  finish_host_work_at_exit(relay.device());
  const Ref<backend::Event> passed = relay.device().create_event({});
  const std::array<Owner*, 1> uses{passed.get()};
  try_submit(relay, {.operation = backend::Record{passed.get()}, .uses = uses}, nullptr);
  Work work(host, uses);
  state_of(host).order.run([event = passed.get(), point](const DeviceError* failure) {
    if (failure != nullptr) return;
    try {
      // A query never waits for the driver's lock, which a load holds until the GPU has drained.
      for (support::Backoff backoff; !event->done();) backoff.pause();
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

/// By a word of memory. A host function that waited would hold up every other one, and so perhaps
/// what it waits for.
void hold_gpu_up(backend::Stream& gpu, backend::Stream& relay) {
  const Buffer word = gpu.device().pinned_memory().allocate(sizeof(std::uint32_t));
  const std::atomic_ref flag(*static_cast<std::uint32_t*>(word.data()));
  flag = 0;
  const std::array uses{word.owner()};
  {
    Work signal(relay, uses);
    state_of(relay).order.run([flag, waiter = progress_of(gpu)](const DeviceError* failure) {
      // A GPU cannot skip what it has been given, so its stream is let go, and counts as failed.
      if (failure != nullptr) report_failure(*waiter, *failure);
      flag = 1;
    });
    signal.commit();
  }
  Work work(gpu, uses);
  if (work.diverted()) return;
  state_of(gpu).order.await_word(word.data());
  work.commit();
}

}  // namespace

void wait_across(backend::Stream& stream, const Point& point, backend::Device& producer) {
  backend::Stream& relay = relay_of(stream, producer);
  // This takes its fence now. A later one could cover work that waits for `stream` in turn.
  (void)order_after(relay, point);
  state_of(stream).order.run ? hold_host_up(stream, relay, point) : hold_gpu_up(stream, relay);
}

}  // namespace tenure::detail
