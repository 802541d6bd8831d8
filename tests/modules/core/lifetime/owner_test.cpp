#include <sys/wait.h>
#include <unistd.h>

#include <stdexcept>

#include "tests/support/heap.hpp"
#include "tests/support/test.hpp"

import tenure.core;

namespace tenure::test {
namespace {

using Owners = Test;

TEST_F(Owners, OfAnySizeAndAlignmentAreWholeAndApartOnThreadsThatEnd) {
  struct alignas(256) Aligned {
    int value;
  };
  const auto churn = [] {
    for (int round = 0; round < 3; ++round) {
      std::vector<Owned<int>> small;
      std::vector<Owned<std::array<int, 1000>>> large;
      std::vector<Owned<Aligned>> aligned;
      for (int i = 0; i < 200; ++i) {
        small.push_back(own(i));
        large.emplace_back(own(std::array<int, 1000>{}))->back() = i;
        aligned.push_back(own(Aligned{i}));
      }
      for (int i = 0; i < 200; ++i) {
        ASSERT_TRUE(*small[i] == i && large[i]->back() == i && aligned[i]->value == i);
        ASSERT_EQ(reinterpret_cast<std::uintptr_t>(&*aligned[i]) % alignof(Aligned), 0U);
      }
    }
  };
  std::thread(churn).join();
  const std::size_t before = heap_bytes();
  for (int i = 0; i < 50; ++i) std::thread(churn).join();
  EXPECT_LT(heap_bytes(), before + 100'000) << "a thread's spare blocks go with it";
}

TEST_F(Owners, TheLastHandleReleasesOnTheSpot) {
  const Probe probe;
  Handle first = probe.make();
  Handle second = first;
  first = {};
  EXPECT_EQ(probe.releases(), 0);
  Handle moved = std::move(second);
  EXPECT_EQ(probe.releases(), 0);
  moved = {};
  EXPECT_EQ(probe.releases(), 1);
}

TEST_F(Owners, AnOwnedValueCanBeRead) {
  const Owned<std::vector<int>> values = own(std::vector{1, 2, 3});
  EXPECT_EQ(values->size(), 3U);
  EXPECT_TRUE(refuses([] { return *Owned<int>(); }, {"empty"}));
}

TEST_F(Owners, ADependentIsReleasedBeforeItsOwners) {
  std::string order;
  const auto named = [&](char name, Handle origin = {}) -> Handle {
    return own(name, [&](char c) { order += c; }, {.keeps_alive = std::move(origin)});
  };
  Handle pool = named('p', named('c'));
  Handle buffer = named('b', pool);
  pool = {};
  EXPECT_EQ(order, "");
  buffer = {};
  EXPECT_EQ(order, "bpc");
}

TEST_F(Owners, AnEdgeThatWouldCloseACycleIsRefused) {
  const Probe probe;
  {
    const Handle a = probe.make();
    const Handle b = probe.make({.keeps_alive = a});
    const Group c{b};
    EXPECT_TRUE(refuses([&] { a.keep_alive(c); }, {"cycle", "'user'", "'group'"}));
    EXPECT_TRUE(refuses([&] { c.keep_alive(c); }, {"cycle"}));
    c.keep_alive(a);
  }
  EXPECT_EQ(probe.releases(), 2);
}

TEST_F(Owners, RacingEdgesCannotCloseACycleBetweenThem) {
  for (int round = 0; round < 200; ++round) {
    const Handle a = own(1);
    const Handle b = own(2);
    std::atomic<int> refused = 0;
    const auto link = [&](const Handle& from, const Handle& to) {
      refused += refuses([&] { from.keep_alive(to); }, {"cycle"}) ? 1 : 0;
    };
    std::thread other([&] { link(a, b); });
    link(b, a);
    other.join();
    ASSERT_EQ(refused, 1);
  }
}

TEST_F(Owners, AChainOfAMillionDoesNotOverflowTheStack) {
  track_owners(false);
  constexpr int length = 1'000'000;
  int released = 0;
  Handle chain;
  for (int i = 0; i < length; ++i) {
    // By origin, by a later edge, and by a handle that the core cannot see.
    Handle next = own(i % 3 == 2 ? chain : Handle(), [&](Handle&) { ++released; },
                      {.keeps_alive = i % 3 == 0 ? chain : Handle()});
    if (i % 3 == 1) next.keep_alive(chain);
    chain = std::move(next);
  }
  EXPECT_EQ(released, 0);
  chain = {};
  EXPECT_EQ(released, length);
}

TEST_F(Owners, WhatAReleaseThrowsGoesToTheHandler) {
  const Probe probe;
  (void)own(0, [](int) { throw std::runtime_error("cannot close"); },
            {.keeps_alive = probe.make()});
  EXPECT_EQ(take_errors(), std::vector<std::string>{"cannot close"});
  EXPECT_EQ(probe.releases(), 1);
}

TEST_F(Owners, AValueIsReleasedEvenIfOwningItFails) {
  int releases = 0;
  const Kind strict("strict", {.needs_origin = true});
  EXPECT_TRUE(refuses([&] { return own(0, [&](int) { ++releases; }, {.kind = strict}); },
                      {"'strict'", "origin"}));
  EXPECT_EQ(releases, 1);
}

TEST_F(Owners, AConstructorThatThrowsLetsGoOfItsOrigin) {
  struct Failing : Owner {
    explicit Failing(Handle origin) : Owner(Kind("failing"), std::move(origin)) {
      throw Error("no");
    }
  };
  const Probe probe;
  EXPECT_THROW(make_owner<Failing>(probe.make()), Error);
  EXPECT_EQ(probe.releases(), 1);
}

TEST_F(Owners, ADropInACallbackIsReleasedElsewhere) {
  std::atomic<std::thread::id> releaser;
  {
    Handle handle = own(0, [&](int) { releaser = std::this_thread::get_id(); });
    const CallbackScope callback;
    handle = {};
    EXPECT_TRUE(refuses([] { synchronize(); }, {"host call"}));
  }
  ASSERT_TRUE(eventually([&] { return releaser != std::thread::id(); }));
  EXPECT_NE(releaser, std::this_thread::get_id());
}

TEST_F(Owners, ADeferralHoldsReleasesBackUntilItEnds) {
  const Probe probe;
  {
    const DeferralScope deferral;
    (void)probe.make();
    EXPECT_EQ(probe.releases(), 0);
  }
  EXPECT_EQ(probe.releases(), 1);
}

struct GetterError : std::exception {};

struct WithGetter : Owner {
  explicit WithGetter(void* value) : Owner(Kind("with getter")), handle(value) {}
  void* native() override { return handle != nullptr ? handle : throw GetterError(); }
  void* handle;
};

TEST_F(Owners, ANativeHandleOfAnUnknownKindNamesTheKind) {
  const Handle plain = own(0, {.kind = Kind("no getter")});
  EXPECT_TRUE(refuses([&] { return plain.native(); }, {"unknown kind", "'no getter'"}));
  EXPECT_TRUE(refuses([&] { return plain.native("never heard of"); },
                      {"unknown kind", "'never heard of'"}));
}

TEST_F(Owners, ANativeGettersOwnErrorComesThroughUnchanged) {
  const Handle failing = make_owner<WithGetter>(nullptr);
  EXPECT_THROW((void)failing.native(), GetterError);
  EXPECT_THROW((void)Group{failing}.native("with getter"), GetterError);
}

TEST_F(Owners, ANativeHandleIsFoundThroughEdges) {
  int target = 0;
  const Handle dependent = own(0, {.keeps_alive = make_owner<WithGetter>(&target)});
  EXPECT_EQ(dependent.native<int*>("with getter"), &target);
  EXPECT_TRUE(refuses([] { return own(0).native("with getter"); }, {"depends on no owner"}));
}

TEST(Kinds, CanBeRegisteredInAChildThatWasForkedBesideABusyThread) {
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) detail::Kinds::unregister(Kind("busy"));
  });
  for (int turn = 0; turn < 50; ++turn) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(5);
      _exit(Kind("busy").name() == "busy" ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace tenure::test
