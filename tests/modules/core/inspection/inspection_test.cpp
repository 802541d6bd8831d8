#include <nlohmann/json.hpp>
#include <random>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

template <class T>
T named(const std::string& label, T handle) {
  handle.set_label(label);
  return handle;
}

LiveOwner entry(const std::string& label) {
  const std::vector<LiveOwner> owners = snapshot();
  const auto found = std::ranges::find(owners, label, &LiveOwner::label);
  return found != owners.end() ? *found : LiveOwner{};
}

using Inspection = Test;

TEST_F(Inspection, FollowsAnOwnerFromHandleToWorkToRelease) {
  const Stream stream = named("upload", Device::host().create_stream());
  Group model =
      named("model", Group{named("layer", Group{named("weights", stream.allocate(4096))}), own(0)});
  const LiveOwner weights = entry("weights");
  EXPECT_EQ(weights.kind, "buffer");
  EXPECT_EQ(weights.bytes, 4096U);
  EXPECT_EQ(weights.handles, 0U);
  EXPECT_EQ(weights.held_by, entry("layer").id);
  EXPECT_EQ(weights.root, entry("model").id);
  EXPECT_EQ(weights.hold, Hold::handle);
  EXPECT_TRUE(mentions(to_text(snapshot()),
                       {text("#{} buffer \"weights\", 4096 bytes\n    held by #{} group \"layer\" "
                             "<- #{} group \"model\" <- 1 handle\n",
                             weights.id, weights.held_by, weights.root)}));

  Gate gate(stream);
  stream.retain(model);
  model = {};
  EXPECT_EQ(entry("weights").hold, Hold::work);
  EXPECT_EQ(entry("weights").in_use_on, std::vector{entry("upload").id});
  EXPECT_TRUE(mentions(to_text(snapshot()),
                       {text("\"weights\", 4096 bytes\n    held by unfinished work on #{} "
                             "host.stream \"upload\"\n",
                             entry("upload").id)}));
  EXPECT_EQ(std::ranges::count(leaks(), "weights", &LiveOwner::label), 0);
  gate.open();
  stream.synchronize();
  EXPECT_EQ(entry("weights").id, 0U);
}

TEST_F(Inspection, SaysWhenAReleaseWaitsForAnIdleDevice) {
  const Stream stream = Device::host().create_stream();
  const Gate gate(stream);
  named("code", own(0, {.kind = Kind("slow", {.release = Release::when_idle})}));
  EXPECT_EQ(entry("code").hold, Hold::release);
  EXPECT_TRUE(mentions(to_text(snapshot()), {"slow \"code\"\n    held by nothing", "idle"}));
}

TEST_F(Inspection, WhatPluginsKeepIsNoLeak) {
  const Device host = Device::host();
  const std::vector<LiveOwner> owners = snapshot();
  const auto device = std::ranges::find(owners, "host.device", &LiveOwner::kind);
  ASSERT_NE(device, owners.end());
  EXPECT_EQ(device->hold, Hold::plugin);
  EXPECT_EQ(to_text(leaks()), "0 owners, 0 bytes\n");
}

TEST_F(Inspection, AUsersKindIsALeakWhateverItsName) {
  const Handle mine = own(0, OwnOptions{.kind = Kind("plugin")});
  EXPECT_EQ(leaks().size(), 1U);
}

TEST_F(Inspection, RecordsNothingWhileOff) {
  track_owners(false);
  const Handle unseen = named("unseen", own(0));
  track_owners(true);
  const Group seen = named("seen", Group{unseen});
  EXPECT_EQ(entry("unseen").id, 0U);
  EXPECT_TRUE(entry("seen").keeps_alive.empty());
  EXPECT_EQ(unseen.label(), "unseen");
}

TEST_F(Inspection, EveryPathIsAShortestOneInRandomGraphs) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    std::vector<Handle> nodes;
    for (std::size_t i = 0; i < 40; ++i) {
      nodes.push_back(own(i));
      for (int edge = 0; i > 0 && edge < 2; ++edge) nodes[i].keep_alive(nodes[random() % i]);
    }
    std::erase_if(nodes, [&](const Handle&) { return random() % 8 != 0; });
    const std::vector<LiveOwner> owners = leaks();
    const auto at = [&](std::uint64_t id) { return std::ranges::find(owners, id, &LiveOwner::id); };
    const auto depth = [&](std::uint64_t id) {
      const std::uint64_t root = at(id)->root;
      int steps = 0;
      for (; at(id)->held_by != 0; id = at(id)->held_by, ++steps) {
        EXPECT_NE(std::ranges::count(at(at(id)->held_by)->keeps_alive, id), 0);
      }
      EXPECT_TRUE(id == root && at(id)->handles == 1);
      return steps;
    };
    EXPECT_EQ(std::ranges::count(owners, 0U, &LiveOwner::held_by), std::ssize(nodes));
    for (const LiveOwner& dependent : owners) {
      for (const std::uint64_t id : dependent.keeps_alive)
        EXPECT_LE(depth(id), depth(dependent.id) + 1);
    }
  }
}

TEST_F(Inspection, ShortensThePathsOfALongChain) {
  Handle chain = named("first", own(0));
  for (int i = 0; i < 5000; ++i) chain = own(i, {.keeps_alive = chain});
  chain.set_label("last");
  const std::string report = to_text(leaks());
  const std::size_t begin = report.find("held by");
  const std::string path = report.substr(begin, report.find('\n', begin) - begin);
  EXPECT_TRUE(path.ends_with(text("<- ... <- #{} user \"last\" <- 1 handle", entry("last").id)))
      << path;
  EXPECT_LT(report.size(), 5000U * 300);
}

TEST_F(Inspection, JsonHasEveryFieldAndKeepsAnyLabel) {
  const std::string label = std::string("\"}], \\ é 𝄞\n\t") + '\0' + "\x7f";
  const Group group{named(label, own(0, {.memory = {.bytes = 12}}))};
  const auto parsed = nlohmann::json::parse(to_json(leaks()));
  const LiveOwner held = entry(label);
  ASSERT_EQ(parsed.size(), 2U);
  const auto none = nlohmann::json::array();
  EXPECT_EQ(parsed[0], (nlohmann::json{{"id", held.id},
                                       {"kind", "user"},
                                       {"label", label},
                                       {"bytes", 12},
                                       {"handles", 0},
                                       {"keeps_alive", none},
                                       {"in_use_on", none},
                                       {"held_by", held.held_by},
                                       {"root", held.root},
                                       {"hold", "handle"}}));
  EXPECT_EQ(parsed[1]["keeps_alive"], nlohmann::json::array({held.id}));
  EXPECT_TRUE(nlohmann::json::parse(to_json({})).empty());

  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    std::string bytes(12, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random() | (seed % 2 == 0 ? 0x80U : 0U));
    const std::array owners{LiveOwner{.id = 1, .kind = bytes, .label = bytes}};
    EXPECT_TRUE(nlohmann::json::accept(to_json(owners))) << seed;
    EXPECT_EQ(std::ranges::count(to_text(owners), '\n'), 3) << seed;
  }
}

TEST_F(Inspection, DotDrawsEdgesAndWorkAndKeepsALabelInsideItsString) {
  const Stream stream = named("upload", Device::host().create_stream());
  const Group group = named("model", Group{named("x\"]; a -> b &lt; \\N", own(0))});
  const Gate gate(stream);
  stream.retain(group);
  const LiveOwner model = entry("model");
  const std::string dot = to_dot(snapshot());
  EXPECT_TRUE(dot.starts_with("digraph tenure {") && dot.ends_with("}\n"));
  EXPECT_TRUE(mentions(dot, {text("{} -> {} [style=bold]", model.id, model.keeps_alive.at(0)),
                             text("{} -> {} [style=dashed", entry("upload").id, model.id),
                             R"(\"x\\\"]; a -> b &amp;lt; \\\\N\""];)", "held by 1 handle"}));
}

TEST_F(Inspection, SnapshotsRunBesideThreadsThatCreateAndRelease) {
  std::atomic<int> running{3};
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([&] {
      const Stream stream = Device::host().create_stream();
      for (int round = 0; round < 300; ++round) {
        stream.retain(named("work", Group{stream.allocate(8), own(round)}));
      }
      --running;
    });
  }
  while (running > 0) {
    for (const LiveOwner& owner : snapshot()) ASSERT_NE(owner.root, 0U);
    std::this_thread::yield();
  }
}

}  // namespace
}  // namespace tenure::test
