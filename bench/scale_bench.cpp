/// Whether cost depends on size or history. Each row compares the time for one operation at ten
/// times a base size with its time at the base size. A ratio of 1 means that the size does not
/// matter.
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "bench/raw.hpp"

namespace bench {
namespace {

using namespace tenure;

constexpr int batch = 128;

/// A queue whose work ends only when it is synchronised.
class Held final : public Timeline {
 public:
  Held() : Timeline(Kind("held"), {}) {}
  void use(const Handle& handle) {
    const std::array uses{handle.owner()};
    Work work(*this, uses);
    ++queued_;
    work.commit();
  }

 private:
  Fence record(Fence /*spare*/) override { return queued_; }
  bool passed(Fence fence) override { return finished_ >= fence; }
  void finish() override { finished_ = queued_.load(); }

  std::atomic<Fence> queued_{0};
  std::atomic<Fence> finished_{0};
};

Row scaled(const char* name, int size, bool needs_gpu, Sample (*at)(int)) {
  return {.name = text(fmt::runtime(name), 10 * size),
          .baseline = text("the same with {}", size),
          .target = 2,
          .needs_gpu = needs_gpu,
          .pairs = 11,
          .set_up = [=] { return Sides{at(10 * size), at(size)}; }};
}

/// Each link has a second handle.
Sample chain(int links) {
  return [links] {
    std::vector<Handle> handles{own(0)};
    return timed(links, [&] {
      const Handle link = handles.emplace_back(own(0));
      link.keep_alive(handles[handles.size() - 2]);
    })();
  };
}

/// Windows that slide over one tensor, and together exceed the pending budget.
Sample overlapping(int ranges) {
  return [ranges] {
    const Ref<Held> queue = make_owner<Held>();
    std::uintptr_t address = 1U << 20U;
    const auto enqueue = [&] {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never read.
      const auto* window = reinterpret_cast<const void*>(address += 256);
      queue->use(own(0, {.memory = {.address = window, .bytes = std::size_t{3} << 30U}}));
    };
    return timed(ranges, enqueue, [&] { queue->synchronize(); })();
  };
}

Sample change_retaining(int owners) {
  std::vector<Handle> members(owners);
  for (Handle& member : members) member = own(0);
  const Kernel kernel = empty_kernel("");
  const Graph graph(gpu());
  const Node node = graph.launch(kernel, {});
  const Handle keeper = own(0);
  const Group above{keeper};
  keeper.keep_alive(graph);
  return timed(batch, [=, options = LaunchOptions{.retain = Group(members)}, kept = above] {
    node.change().launch(kernel, options);
  });
}

Sample launch_after(int streams) {
  const Kernel kernel = empty_kernel("float*");
  const Stream stream = gpu().create_stream();
  const Buffer buffer = gpu().memory().allocate(64);
  std::vector<Stream> gone(streams);
  for (Stream& other : gone) {
    other = gpu().create_stream();
    other.launch(kernel, {}, buffer);
    if (&other == &gone[8]) stream.launch(kernel, {}, buffer);
  }
  gone.clear();
  synchronize();
  return timed(batch, [=] { stream.launch(kernel, {}, buffer); }, [=] { stream.synchronize(); });
}

Sample dependencies_of_each(int nodes) {
  return [nodes, kernel = empty_kernel("")] {
    const Graph graph(gpu());
    return timed(nodes, [&] { (void)graph.launch(kernel, {}).dependencies(); })();
  };
}

/// Times `synchronize` while the release of another timeline's owner blocks in the background,
/// against the same with no blocked release.
Row blocked_release_row() {
  const auto synchronising = [](bool blocked) {
    return [blocked] {
      const Ref<Held> stuck = make_owner<Held>();
      const Ref<Held> other = make_owner<Held>();
      std::promise<void> entered;
      std::promise<void> unblock;
      std::jthread releaser([&] {
        stuck->use(own(0, [&, blocked](int) {
          entered.set_value();
          if (blocked) unblock.get_future().wait();
        }));
        stuck->synchronize();
      });
      entered.get_future().wait();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      return timed(4, [&] { other->synchronize(); }, [&] { unblock.set_value(); })();
    };
  };
  return {.name = "synchronize beside a blocked release",
          .baseline = "the same with none",
          .target = 2,
          .needs_gpu = false,
          .pairs = 21,
          .set_up = [=] { return Sides{synchronising(true), synchronising(false)}; }};
}

}  // namespace

std::vector<Row> rows() {
  return {scaled("keep_alive, in a chain of {}", 1'600, false, chain),
          scaled("enqueue, up to {} overlapping ranges pending", 3'000, false, overlapping),
          scaled("graph node change, retaining {} owners", 100, true, change_retaining),
          scaled("launch, after {} streams have gone", 200, true, launch_after),
          scaled("dependencies() of each of {} new nodes", 800, true, dependencies_of_each),
          blocked_release_row()};
}

}  // namespace bench
