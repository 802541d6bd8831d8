/// Snapshots as text, JSON and DOT, and the leak report.
module;
#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "modules/support/dot.hpp"
#include "modules/support/paths.hpp"
#include "modules/support/text.hpp"
module tenure.inspection;

namespace tenure {
namespace {

using Json = nlohmann::ordered_json;
using Owners = std::span<const LiveOwner>;

/// A longer path is shown as its first steps and its root.
constexpr int longest_path = 8;

/// Bytes that are not UTF-8 become U+FFFD.
std::string dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// The inside of a JSON string: one line of valid UTF-8, with control characters spelt out.
std::string escaped(const std::string& bytes) {
  const std::string quoted = dump(bytes);
  return quoted.substr(1, quoted.size() - 2);
}

std::string counted(std::size_t count, std::string_view noun) {
  return text("{} {}{}", count, noun, count == 1 ? "" : "s");
}

const LiveOwner* find(Owners owners, std::uint64_t id) {
  const auto found = std::ranges::lower_bound(owners, id, {}, &LiveOwner::id);
  return found != owners.end() && found->id == id ? &*found : nullptr;
}

std::string name_of(const LiveOwner& owner) {
  const std::string name = text("#{} {}", owner.id, escaped(owner.kind));
  return owner.label.empty() ? name : text("{} \"{}\"", name, escaped(owner.label));
}

std::string name_of(Owners owners, std::uint64_t id) {
  if (id == 0) return "an untracked stream";
  const LiveOwner* owner = find(owners, id);
  return owner != nullptr ? name_of(*owner) : text("#{}", id);
}

std::string work_on(Owners owners, const LiveOwner& owner) {
  std::string streams;
  for (const std::uint64_t id : owner.in_use_on) {
    streams += (streams.empty() ? "" : " and ") + (id == owner.id ? "itself" : name_of(owners, id));
  }
  return "unfinished work on " + streams;
}

std::string reason(Owners owners, const LiveOwner& root) {
  switch (root.hold) {
    case Hold::plugin:
      return root.kind == "linked symbol" ? "the table of linked symbols" : "the plugin registry";
    case Hold::handle:
      return counted(root.handles, "handle");
    case Hold::work:
      return work_on(owners, root);
    case Hold::release:
      break;
  }
  return "nothing: its release is due, or waits for an idle device";
}

std::string path_of(Owners owners, const LiveOwner& owner) {
  std::string path;
  const LiveOwner* step = &owner;
  for (int steps = 1; step != nullptr && step->held_by != 0; ++steps) {
    const bool skip = steps == longest_path && step->held_by != owner.root;
    const std::uint64_t next = skip ? owner.root : step->held_by;
    path += text("{}{} <- ", skip ? "... <- " : "", name_of(owners, next));
    step = steps <= longest_path ? find(owners, next) : nullptr;
  }
  return path + (step != nullptr ? reason(owners, *step) : "...");
}

/// Prints the leak report in its destructor. The library's statics are constructed before the
/// program's, so `leak_report` is destroyed after them.
class LeakReport {
 public:
  LeakReport() {
    if (support::is_on("TENURE_LEAK_REPORT", false)) request();
  }
  LeakReport(const LeakReport&) = delete;
  LeakReport& operator=(const LeakReport&) = delete;

  ~LeakReport() {
    if (!requested_ || generation_ != detail::process_generation()) return;
    try {
      const std::vector<LiveOwner> owners = leaks();
      if (owners.empty()) return;
      std::fputs(("tenure: leaked at exit: " + to_text(owners)).c_str(), stderr);
    } catch (...) {
      report_current_exception();
    }
  }

  void request() noexcept {
    track_owners(true);
    generation_ = detail::process_generation();
    requested_ = true;
  }

 private:
  std::atomic<bool> requested_{false};
  std::atomic<std::uint8_t> generation_{0};  // A forked child does not report its parent's owners.
};

LeakReport leak_report;

}  // namespace

std::string to_text(Owners owners) {
  std::size_t bytes = 0;
  std::string lines;
  for (const LiveOwner& owner : owners) {
    bytes += owner.bytes;
    lines += name_of(owner);
    if (owner.bytes != 0) lines += ", " + counted(owner.bytes, "byte");
    lines += text("\n    held by {}\n", path_of(owners, owner));
    if (!owner.in_use_on.empty() && (owner.hold != Hold::work || owner.held_by != 0)) {
      lines += text("    and by {}\n", work_on(owners, owner));
    }
  }
  return text("{}, {}\n{}", counted(owners.size(), "owner"), counted(bytes, "byte"), lines);
}

std::string to_json(Owners owners) {
  constexpr std::array holds{"plugin", "handle", "work", "release"};
  std::string objects;
  for (const LiveOwner& owner : owners) {
    const Json object{{"id", owner.id},
                      {"kind", owner.kind},
                      {"label", owner.label},
                      {"bytes", owner.bytes},
                      {"handles", owner.handles},
                      {"keeps_alive", owner.keeps_alive},
                      {"in_use_on", owner.in_use_on},
                      {"held_by", owner.held_by},
                      {"root", owner.root},
                      {"hold", holds.at(static_cast<std::size_t>(owner.hold))}};
    objects += (objects.empty() ? "\n  " : ",\n  ") + dump(object);
  }
  return "[" + objects + "\n]\n";
}

std::string to_dot(Owners owners) {
  std::string dot = "digraph tenure {\n  node [shape=box];\n";
  for (const LiveOwner& owner : owners) {
    std::string label = name_of(owner);
    if (owner.bytes != 0) label += "\n" + counted(owner.bytes, "byte");
    if (owner.held_by == 0) label += "\nheld by " + reason(owners, owner);
    dot += text("  {} [label={}{}];\n", owner.id, support::dot_string(label),
                owner.hold == Hold::plugin ? ", color=gray, fontcolor=gray" : "");
    for (const std::uint64_t id : owner.keeps_alive) {
      const LiveOwner* held = find(owners, id);
      if (held == nullptr) continue;
      dot +=
          text("  {} -> {}{};\n", owner.id, id, held->held_by == owner.id ? " [style=bold]" : "");
    }
    for (const std::uint64_t id : owner.in_use_on) {
      if (id == owner.id || find(owners, id) == nullptr) continue;
      dot += text("  {} -> {} [style=dashed, label=\"work\"];\n", id, owner.id);
    }
  }
  return dot + "}\n";
}

void report_leaks_at_exit() noexcept { leak_report.request(); }

}  // namespace tenure
