#pragma once

#include "tests/modules/core/holder.hpp"

namespace tenure::test {

/// It lists its member, but tells the core nothing else of it.
struct Wrapper : Owner {
  explicit Wrapper(Handle inner) : Owner(Kind("wrapper")), member(std::move(inner)) {}
  void for_each_owner(const Visitor& visit) const override { visit(*member.owner()); }
  Handle member;
};

using Route = std::function<Handle(const Handle&)>;

/// Each gives a handle that leads to its argument, by one sort of edge or by none.
inline const std::vector<Route>& routes() {
  static const std::vector<Route> all{
      [](const Handle& to) { return to; },
      [](const Handle& to) -> Handle { return Group{to}; },
      [](const Handle& to) -> Handle { return own(0, {.keeps_alive = to}); },
      [](const Handle& to) -> Handle { return make_owner<Wrapper>(to); },
      [](const Handle& to) {
        Handle from = own(0);
        from.keep_alive(to);
        return from;
      },
      [](const Handle& to) -> Handle {
        Ref<Holder> from = make_owner<Holder>();
        from->hold(to);
        return from;
      }};
  return all;
}

}  // namespace tenure::test
