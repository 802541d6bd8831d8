/// A cut edge lasts until all work that reached its holder has ended.
#include "tests/modules/core/routes.hpp"
#include "tests/modules/core/timelines.hpp"

namespace tenure::test {
namespace {

TEST_F(Timelines, ACutEdgeWaitsForWorkByAnyRouteAndForNoOther) {
  b->use({});  // Work that has nothing to do with it, and does not end.
  for (const Route& outer : routes()) {
    for (const Route& inner : routes()) {
      const Probe cut;
      const Ref<Holder> holder = make_owner<Holder>();
      holder->hold(cut.make());
      const Handle named = outer(inner(holder));
      a->use({named});
      holder->hold({});
      collect();
      EXPECT_EQ(cut.releases(), 0);
      a->synchronize();
      EXPECT_EQ(cut.releases(), 1);
    }
  }
}

TEST_F(Timelines, ACutEdgeWaitsForWorkOnDependentsThatAreOlderThanTheRoute) {
  const Ref<Holder> holder = make_owner<Holder>();
  holder->hold(probe.make());
  const Handle between = own(0);
  const Group named{between};
  between.keep_alive(holder);
  a->use({named});
  holder->hold({});
  EXPECT_TRUE(probe.held());
  a->queue->finish_all();
  EXPECT_TRUE(probe.released());
}

TEST_F(Timelines, ACutEdgeDoesNotWaitForWorkThatCameLater) {
  const Ref<Holder> holder = make_owner<Holder>();
  holder->hold(probe.make());
  const Group named{holder};
  a->use({named});
  holder->hold({});
  a->use({named});
  a->queue->finish_one();
  EXPECT_TRUE(probe.released());
}

}  // namespace
}  // namespace tenure::test
