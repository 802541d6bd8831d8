module;
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
module tenure.core;

namespace tenure::detail {

std::atomic<Watcher*> watcher{nullptr};
std::atomic<Tracer*> tracer{nullptr};
std::atomic<bool> checking{false};
std::atomic<bool> any_ordered{false};

std::string label_of(Owner& owner) { return edges_of(owner).label(); }
bool keeps_others(Owner& owner) noexcept { return edges_of(owner).may_keep(); }

void for_each_kept(Owner& owner, const std::function<void(Owner&)>& visit) {
  edges_of(owner).for_each_kept(visit);
}

void note_adopted(Owner& owner, MemoryRange memory) {
  const auto begin = reinterpret_cast<std::uintptr_t>(memory.address);
  if (memory.bytes != 0) edges_of(owner).adopt(begin, begin + memory.bytes);
  if (any_lent) link_to_lenders(owner, memory.address, memory.bytes);
}

void for_each_adopted(Owner& owner, const std::function<void(MemoryRange)>& visit) {
  for (const auto [begin, end] : edges_of(owner).adopted()) {
    visit(
        {reinterpret_cast<const void*>(begin), end - begin});  // NOLINT(performance-no-int-to-ptr)
  }
}

}  // namespace tenure::detail
