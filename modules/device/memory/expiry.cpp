module;
#include <chrono>
#include <mutex>
#include <new>
#include <set>
#include <utility>
#include <vector>

#include "modules/support/per_process.hpp"
module tenure.device;

namespace tenure::detail {
namespace {

/// Long beside the time that it takes to get memory from the driver again.
constexpr std::chrono::seconds interval{5};

/// No handle is dropped under the mutex. It keeps a listed resource's destructor from finishing.
struct Schedule {
  std::mutex mutex;
  std::set<Expiring*> resources;
  bool alarm_is_set = false;
};

Schedule& schedule() { return support::per_process<Schedule>(); }

void on_alarm() {
  {
    const std::scoped_lock lock(schedule().mutex);
    schedule().alarm_is_set = false;
  }
  expire_unused_memory();
}

}  // namespace

Expiring::Expiring(Owner& self) noexcept : self_(self) {}

Expiring::~Expiring() {
  const std::scoped_lock lock(schedule().mutex);
  schedule().resources.erase(this);
}

void Expiring::schedule_expiry() noexcept try {
  const std::scoped_lock lock(schedule().mutex);
  schedule().resources.insert(this);
  if (!schedule().alarm_is_set) schedule().alarm_is_set = call_later(interval, on_alarm);
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next allocation tries again.
}

void expire_unused_memory() noexcept try {
  std::vector<std::pair<Expiring*, Handle>> due;
  {
    const std::scoped_lock lock(schedule().mutex);
    due.reserve(schedule().resources.size());
    for (Expiring* resource : std::exchange(schedule().resources, {})) {
      if (Handle alive = Handle::try_share(resource->self_)) {
        due.emplace_back(resource, std::move(alive));
      }
    }
  }
  // A program that has stopped making calls leaves its last work looking unfinished.
  if (!due.empty()) poll_timelines();
  for (const auto& [resource, alive] : due) {
    try {
      if (resource->expire()) resource->schedule_expiry();
    } catch (...) {
      report_current_exception();
    }
  }
} catch (...) {
  report_current_exception();
}

}  // namespace tenure::detail
