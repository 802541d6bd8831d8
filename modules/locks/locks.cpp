module;
#include <algorithm>
#include <array>
#include <cassert>
#include <cstddef>
module tenure.locks;

namespace tenure::detail {
namespace {

constexpr std::size_t index(Lock lock) { return static_cast<std::size_t>(lock); }

constinit thread_local std::array<int, index(Lock::leaf) + 1> held{};

}  // namespace

bool holds(Lock lock) noexcept { return held[index(lock)] > 0; }

bool holds_any_from(Lock outermost) noexcept {
  return std::any_of(held.begin() + index(outermost), held.end(), [](int n) { return n > 0; });
}

void assert_may_wait_for([[maybe_unused]] Lock lock, [[maybe_unused]] bool recursive) noexcept {
  assert(!holds_any_from(static_cast<Lock>(index(lock) + (recursive ? 1 : 0))) &&
         "locks must be taken in the order of detail::Lock");
}

void count_held(Lock lock, int change) noexcept { held[index(lock)] += change; }

}  // namespace tenure::detail
