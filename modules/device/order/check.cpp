/// The switch of the race check, its reports, and what the core tells it.
module;
#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "modules/device/order/tracker.hpp"
#include "modules/support/paths.hpp"
#include "modules/support/per_process.hpp"
#include "modules/support/text.hpp"
module tenure.device;

import :checker;
import :ordering;

namespace tenure {
namespace detail {
namespace {

/// Its mutex is held across no call that can wait, so a drop may take it.
struct State {
  std::mutex mutex;
  Checker checker;
  std::unordered_set<std::string> reported;
};

State& state() { return support::per_process<State>(); }

class Hooks final : public Watcher {
  void released(Owner& owner) noexcept override {
    forget_order_of(owner);
    if (!checking) return;
    std::vector<Owner*> heirs;
    if (owner.kind().options().release == Release::at_drop) {
      for_each_edge(owner, [&](Owner& held) { heirs.push_back(&held); });
    }
    LockedChecker()->released(owner, heirs);
  }

  bool waiting(Wait what, Owner* subject, const std::function<bool()>& wait) override {
    const std::vector<order::Moment> awaited = LockedChecker()->awaited(what, subject);
    if (!wait()) return false;
    LockedChecker()->settle(awaited);
    return true;
  }

  void waited(Wait what, Owner* subject) noexcept override {
    forget_finished_uses(what == Wait::timeline ? static_cast<backend::Stream*>(subject) : nullptr);
  }

  void accessed(Owner& owner, MemoryRange memory, bool writes) override {
    if (memory.bytes == 0 || is_called_back()) return;
    const auto begin = reinterpret_cast<order::Address>(memory.address);
    Reports reports;
    LockedChecker()->host_access(
        {.begin = begin, .end = begin + memory.bytes, .tenant = &owner, .writes = writes}, reports);
    deliver(reports);
  }
};

const bool installed = [] {
  static Hooks hooks;
  watcher = &hooks;
  const std::string asked = support::environment("TENURE_CHECK");
  checking = !asked.empty() && asked != "0";
  return true;
}();

}  // namespace

LockedChecker::LockedChecker() : lock_(state().mutex) {}
Checker* LockedChecker::operator->() const noexcept { return &state().checker; }

void deliver(const Reports& reports) {
  for (const Report& report : reports) {
    if (const std::scoped_lock lock(state().mutex); !state().reported.insert(report.places).second)
      continue;
    try {
      throw Error("check: " + report.message);
    } catch (const Error&) {
      report_current_exception();
    }
  }
}

void report_once(const std::string& message) {
  if (checking) deliver({{message, message}});
}

void report_empty_handle(const char* operation) {
  if (!checking) return;
  report_once(text("{}: a handle is empty, so it retains nothing; was it moved from?", operation));
}

}  // namespace detail

bool check_races(bool on) {
  detail::State& state = detail::state();
  const std::scoped_lock lock(state.mutex);
  if (detail::checking == on) return on;
  // While it is off it hears of no release, so it must begin afresh.
  state.checker = {};
  state.reported.clear();
  return detail::checking.exchange(on);
}

}  // namespace tenure
