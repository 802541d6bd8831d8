#include <cstring>
#include <stdexcept>
// Last, because it imports.
#include "tests/random/runner.hpp"

namespace tenure::test::programs {
namespace {

/// The exception that a program throws on purpose.
struct Planned : std::exception {};

std::uint8_t* bytes_of(const Buffer& buffer) { return static_cast<std::uint8_t*>(buffer.data()); }

// A library, whose handle is its kernel.

void mix_by_call(CUstream queue, CUfunction kernel, void* to, const void* from, unsigned salt,
                 int bytes) {
  std::array<void*, 4> values{static_cast<void*>(&to), static_cast<void*>(&from), &salt, &bytes};
  const CUlaunchConfig config{
      1 + static_cast<unsigned>(bytes) / 16384, 1, 1, 32, 1, 1, 0, queue, nullptr, 0};
  RAW(cuLaunchKernelEx, &config, kernel, values.data(), nullptr);
}

void mix_by_allocating_call(CUstream queue, CUfunction kernel, void* to, const void* from,
                            unsigned salt, int bytes) {
  CUdeviceptr workspace = 0;
  RAW(cuMemAllocAsync, &workspace, bytes, queue);
  RAW(cuMemcpyAsync, workspace, reinterpret_cast<CUdeviceptr>(from), bytes, queue);
  mix_by_call(queue, kernel, to, std::bit_cast<const void*>(workspace), salt, bytes);
  RAW(cuMemFreeAsync, workspace, queue);
}

/// One program's streams, memory and model.
class Execution {
 public:
  Execution(const Workbench& bench, const Program& program, Stream main)
      : bench_(bench), program_(program), main_(std::move(main)) {
    std::map<Memory, std::size_t> taken;
    for (const auto& [memory, bytes] : program.slots) {
      const Buffer noise = bench.noise.subbuffer(slots_.size(), bytes);
      slots_.push_back(memory == Memory::pool
                           ? main_.allocate(bytes)
                           : bench.buffers.at(memory).at(taken[memory]++).subbuffer(0, bytes));
      main_.copy(slots_.back(), noise);
      model_.emplace_back(bytes_of(noise), bytes_of(noise) + bytes);
    }
  }
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;

  /// The next program takes the memory over, also after a failure.
  void finish() const {
    for (const Stream& each : {main_, side_, host_}) each.synchronize();
  }

  void run() {
    for (const Loop& loop : program_.loops) {
      executable_ = {};
      evicted_ = false;
      for (const Iteration& iteration : loop.iterations) {
        const auto body = [&] { run(loop.route, iteration); };
        iteration.on_another_thread ? std::async(std::launch::async, body).get() : body();
        if (iteration.checked) check();
      }
    }
    check();
    bench_.coverage.replayed += main_.batch_statistics().replayed;
    bench_.coverage.patched += main_.batch_statistics().patched;
    bench_.coverage.captured += main_.batch_statistics().captured;
  }

 private:
  using Commands = std::vector<Command>;

  void check() const {
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      const std::vector<std::uint8_t>& expected = model_[slot];
      main_.copy(bench_.staging.subbuffer(0, expected.size()), slots_[slot]);
      main_.synchronize();
      const std::uint8_t* found = bytes_of(bench_.staging);
      if (std::memcmp(found, expected.data(), expected.size()) == 0) continue;
      const auto [right, wrong] = std::mismatch(expected.begin(), expected.end(), found);
      throw std::runtime_error(text("byte {} of buffer {} is {:02x}, but should be {:02x}",
                                    wrong - found, slot, unsigned{*wrong}, unsigned{*right}));
    }
  }

  void model(const Command& command) {
    if (command.is_skipped) return;
    run_on_host(command, &model_[command.to][command.to_offset],
                &model_[command.from][command.from_offset]);
  }

  void run(Route route, const Iteration& iteration) {
    try {
      if (route == Route::direct) return give(iteration, false);
      if (route == Route::batch) return give_in_batch(iteration);
      if (iteration.evicts) executable_ = {};
      if (!executable_ || iteration.commands != last_) patch(route, iteration);
    } catch (const Planned&) {
      ++bench_.coverage.exceptions;
      return;
    }
    last_ = iteration.commands;
    main_.launch(executable_);
    for (const Command& command : last_) model(command);
  }

  // One command, on a stream, a graph or a node.

  [[nodiscard]] Buffer target_of(const Command& command) const {
    return slots_[command.to].subbuffer(command.to_offset, command.bytes);
  }
  [[nodiscard]] Buffer source_of(const Command& command) const {
    return slots_[command.from].subbuffer(command.from_offset, command.bytes);
  }

  template <class Target>
  auto put_host_call(Target&& target, const Command& command) const {
    const Buffer to = target_of(command);
    const Buffer from = source_of(command);
    return std::forward<Target>(target).call(
        [=, first = bytes_of(to), source = bytes_of(from)] { run_on_host(command, first, source); },
        {.retain = Group{writes(to), reads(from)}});
  }

  template <class Target>
  auto put(Target&& target, const Command& command, const Buffer& from) const {
    const Buffer to = target_of(command);
    if (command.action == Action::copy) return std::forward<Target>(target).copy(to, from);
    if (command.action == Action::fill) {
      return std::forward<Target>(target).fill_bytes(
          to, std::as_bytes(std::span(command.value).first(command.width)));
    }
    const LaunchOptions shape{.grid = 1 + command.bytes / 16384, .block = 32};
    const Kernel& mix = program_.early_start ? bench_.early_mix : bench_.mix;
    const unsigned salt = command.value[0];
    const auto bytes = static_cast<int>(command.bytes);
    if (command.action == Action::flip)
      return std::forward<Target>(target).launch(bench_.flip, shape, to, reads(from), bytes);
    if (command.action == Action::mix_unmanaged) {
      return std::forward<Target>(target).launch(mix, shape, unmanaged(to.data()),
                                                 unmanaged(from.data()), salt, bytes);
    }
    if constexpr (!std::same_as<Target, NodeChange>) {
      if (command.action >= Action::mix_by_call) {
        return target.invoke(
            command.action == Action::mix_by_call ? mix_by_call : mix_by_allocating_call,
            handles_[command.to % handles_.size()], to, from, salt, bytes);
      }
    }
    return std::forward<Target>(target).launch(mix, shape, to, reads(from), salt, bytes);
  }

  template <class Target>
  auto put_node(Target&& target, const Command& command) const {
    return command.where == Where::host
               ? put_host_call(std::forward<Target>(target), command)
               : put(std::forward<Target>(target), command, source_of(command));
  }

  // Commands on streams.

  void give(const Command& command, bool captured) const {
    if (command.is_skipped) return;
    if (command.where == Where::host) {
      if (!ordered_ || captured) return put_host_call(main_, command);
      if (command.action < Action::copy) return put_host_call(host_, command);
      return put(host_, command, source_of(command));
    }
    const Stream& stream = command.where == Where::side_stream ? side_ : main_;
    const bool needs_waits = command.where == Where::side_stream && !ordered_;
    if (needs_waits) side_.wait(main_);
    Buffer from = source_of(command);
    if (command.action == Action::mix_through_temporary) {
      from = stream.allocate(command.bytes);
      stream.copy(from, source_of(command));
    }
    put(stream, command, from);
    if (needs_waits) main_.wait(side_);
  }

  void give(const Iteration& iteration, bool captured) {
    for (std::size_t i = 0; i < iteration.commands.size(); ++i) {
      if (iteration.throws_at == i) throw Planned();
      give(iteration.commands[i], captured);
      if (!captured) model(iteration.commands[i]);
    }
  }

  void give_in_batch(const Iteration& iteration) {
    if (iteration.evicts) crowd_out_executables();
    const std::size_t built = main_.batch_statistics().built;
    batch(main_, [&] { give(iteration, false); },
          {.exclusive = true, .parallel = program_.parallel});
    if (evicted_) bench_.coverage.built_after_eviction += main_.batch_statistics().built - built;
  }

  /// Replays more different runs than a stream caches.
  void crowd_out_executables() {
    evicted_ = main_.batch_statistics().built != 0;
    const Buffer byte = main_.allocate(1);
    for (unsigned turn = 0; turn < 3 * 136; ++turn) {
      const Batch scope(main_, {.exclusive = true});
      for (unsigned bit = 0; bit < 8; ++bit) {
        (turn / 3 >> bit & 1U) != 0 ? main_.zero(byte) : main_.launch(bench_.nothing, {});
      }
    }
  }

  // Commands in an executable.

  /// Whether the manual promises that a node can change from one command to the other.
  [[nodiscard]] bool can_become(const Command& before, const Command& after) const {
    if (before.where == Where::host) return true;
    const auto is_fill_node = [](const Command& fill) {
      return fill.width <= 4 && fill.width != 3 && fill.to_offset % fill.width == 0;
    };
    if (before.action == Action::fill) return is_fill_node(before) == is_fill_node(after);
    const auto alike = [this](std::size_t a, std::size_t b) {
      return (program_.slots[a].memory <= Memory::shareable) ==
             (program_.slots[b].memory <= Memory::shareable);
    };
    return before.action != Action::copy ||
           (alike(before.to, after.to) && alike(before.from, after.from));
  }

  [[nodiscard]] bool can_become(const Commands& next) const {
    return std::ranges::equal(last_, next, [this](auto& a, auto& b) { return can_become(a, b); });
  }

  Graph build(Route route, const Iteration& iteration) {
    if (route == Route::update_captured) {
      const auto body = [&] {
        side_.wait(main_);
        give(iteration, true);
        main_.wait(side_);
      };
      return capture(main_, body, {.reuse_memory = iteration.commands.size() % 2 == 0});
    }
    Graph graph(bench_.device);
    nodes_.clear();
    for (const Command& command : iteration.commands) nodes_.push_back(put_node(graph, command));
    if (route != Route::update_embedded) return graph;
    Graph outer(bench_.device);
    outer.embed(graph);
    return outer;
  }

  void patch(Route route, const Iteration& iteration) {
    const Commands& next = iteration.commands;
    if (!executable_ || !can_become(next)) {
      executable_ = build(route, iteration).instantiate();
    } else if (route == Route::change) {
      for (std::size_t i = 0; i < next.size(); ++i) {
        if (next[i] != last_[i]) put_node(executable_.change(nodes_[i]), next[i]);
      }
      ++bench_.coverage.changed;
    } else {
      update(route, build(route, iteration));
    }
  }

  void update(Route route, const Graph& graph) {
    try {
      executable_.update(graph);
      ++bench_.coverage.updated;
    } catch (const UsageError& error) {
      // A capture's edges follow from its addresses, so they may have changed too. Or the driver
      // may now pair a fill with the one byte that Tenure fills before a library's call.
      const bool is_expected = mentions(error.what(), {"driver refused"}) ||
                               mentions(error.what(), {"larger 16-bit fill"});
      if (route != Route::update_captured || !is_expected) throw;
      executable_ = graph.instantiate();
    }
  }

  const Workbench& bench_;
  const Program& program_;
  const bool ordered_ = program_.streams == Streams::ordered;
  const Stream main_;
  const Stream side_ = bench_.device.create_stream({.ordered = ordered_});
  const Stream host_ = Device::host().create_stream({.ordered = ordered_});
  const std::array<Owned<CUfunction>, 2> handles_{own(bench_.mix.native<CUfunction>()),
                                                  own(bench_.mix.native<CUfunction>())};
  std::vector<Buffer> slots_;
  std::vector<std::vector<std::uint8_t>> model_;

  // Of the current loop.
  Executable executable_;
  std::vector<Node> nodes_;
  Commands last_;
  bool evicted_ = false;
};

}  // namespace

Workbench::Workbench(const Device& gpu, const Library& kernels, const Library& early_kernels,
                     std::size_t most_bytes, Coverage& counts)
    : device(gpu),
      mix(kernels.kernel("mix_bytes")),
      early_mix(early_kernels.kernel("mix_bytes")),
      flip(kernels.kernel("flip_bytes")),
      nothing(kernels.kernel("nothing")),
      noise(gpu.pinned_memory().allocate(most_bytes + 64)),
      staging(gpu.pinned_memory().allocate(most_bytes)),
      coverage(counts) {
  std::minstd_rand engine(1);  // NOLINT(*-msc51-cpp, *-random-generator-seed): it must repeat.
  std::generate_n(bytes_of(noise), noise.size(),
                  [&] { return static_cast<std::uint8_t>(engine() >> 8U); });
  const std::map<Memory, MemoryResource> resources{
      {Memory::growable, gpu.create_virtual_memory(most_bytes)},
      {Memory::shareable, gpu.shareable_memory()},
      {Memory::plain, gpu.plain_memory()},
      {Memory::managed, gpu.managed_memory()},
      {Memory::pinned, gpu.pinned_memory()},
      {Memory::pageable, Device::host().memory()}};
  for (const auto& [memory, resource] : resources) {
    while (buffers[memory].size() < most_of_a_kind) {
      buffers[memory].push_back(resource.allocate(most_bytes));
    }
  }
}

std::string run(const Workbench& bench, const Program& program,
                const std::function<Stream()>& adopt_stream) {
  Execution execution(
      bench, program,
      program.streams == Streams::adopted
          ? adopt_stream()
          : bench.device.create_stream({.ordered = program.streams == Streams::ordered}));
  std::string failure;
  try {
    execution.run();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  execution.finish();
  return failure;
}

}  // namespace tenure::test::programs
