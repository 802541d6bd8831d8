#include <algorithm>
#include <utility>

#include "tests/random/program.hpp"

namespace tenure::test::programs {
namespace {

template <class T>
void erase_at(std::vector<T>& items, std::size_t index) {
  items.erase(items.begin() + static_cast<std::ptrdiff_t>(index));
}

class Shrinker {
 public:
  Shrinker(Program failing, const std::function<bool(const Program&)>& fails)
      : best_(std::move(failing)), fails_(fails) {}

  Program shrink() {
    for (std::string before; before != to_string(best_);) {
      before = to_string(best_);
      attempt([](Program& program) { program.streams = Streams::plain; });
      attempt([](Program& program) { program.parallel = false; });
      attempt([](Program& program) { program.early_start = false; });
      for (std::size_t loop = best_.loops.size(); loop-- != 0;) {
        if (!attempt([&](Program& program) { erase_at(program.loops, loop); })) shrink_loop(loop);
      }
    }
    return std::move(best_);
  }

 private:
  /// Keeps the edit if the program still fails with it.
  bool attempt(const std::function<void(Program&)>& edit) {
    Program candidate = best_;
    edit(candidate);
    if (to_string(candidate) == to_string(best_) || !fails_(candidate)) return false;
    best_ = std::move(candidate);
    return true;
  }

  void shrink_loop(std::size_t loop) {
    using Iterations = std::vector<Iteration>;
    const auto attempt_here = [&](const std::function<void(Iterations&)>& edit) {
      return attempt([&](Program& program) { edit(program.loops[loop].iterations); });
    };
    for (std::size_t i = best_.loops[loop].iterations.size(); i-- != 0;) {
      if (attempt_here([&](Iterations& all) { erase_at(all, i); })) continue;
      attempt_here([&](Iterations& all) { all[i] = {.commands = all[i].commands}; });
    }
    if (best_.loops[loop].iterations.empty()) return;
    for (std::size_t column = best_.loops[loop].iterations[0].commands.size(); column-- != 0;) {
      const auto remove = [&](Iterations& all) {
        for (Iteration& each : all) erase_at(each.commands, column);
      };
      // A batch replays only runs of some length, so a command may have to stay, but do less.
      const auto make_trivial = [&](Iterations& all) {
        for (Iteration& each : all) each.commands[column] = {.from = 1, .bytes = 1};
      };
      if (!attempt_here(remove)) attempt_here(make_trivial);
    }
  }

  Program best_;
  const std::function<bool(const Program&)>& fails_;
};

}  // namespace

Program shrink(Program program, const std::function<bool(const Program&)>& fails) {
  return Shrinker(std::move(program), fails).shrink();
}

}  // namespace tenure::test::programs
