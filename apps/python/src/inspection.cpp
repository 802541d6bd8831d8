/// What is alive and why, and what is plugged in.
#include "docstrings/inspection.hpp"
#include "api.hpp"
#include "sys_path.hpp"

namespace tenure::python {
namespace {

nb::handle plugin_type;

struct Snapshot {
  std::vector<LiveOwner> owners;
};

const char* hold_of(const LiveOwner& owner) {
  constexpr std::array names{"plugin", "handle", "work", "release"};
  static_assert(names.size() == static_cast<std::size_t>(Hold::release) + 1);
  return names.at(static_cast<std::size_t>(owner.hold));
}

void bind_snapshots(nb::module_& module) {
  nb::class_<LiveOwner>(module, "LiveOwner", doc::live_owner)
      .def_ro("id", &LiveOwner::id, "A number that is unique in the process, in order of creation.")
      .def_ro("kind", &LiveOwner::kind,
              "What it is, such as 'buffer', 'cuda.stream' or, for `own`, 'python.object'.")
      .def_prop_ro(
          "label", [](const LiveOwner& self) { return from_text(self.label); },
          "The handle's label, which is empty unless it was set.")
      .def_ro("bytes", &LiveOwner::bytes, "The bytes of memory that the owner itself holds.")
      .def_ro("handles", &LiveOwner::handles, "How many handles the program holds.")
      .def_ro("keeps_alive", &LiveOwner::keeps_alive,
              "The ids of the owners that this owner keeps alive.")
      .def_ro("in_use_on", &LiveOwner::in_use_on, "The ids of the streams whose work uses it.")
      .def_ro("held_by", &LiveOwner::held_by,
              "The id of the next owner on the path that holds this one, or zero at the root.")
      .def_ro("root", &LiveOwner::root, "The id of the last owner on the path that holds this one.")
      .def_prop_ro("hold", hold_of, doc::hold)
      .def("__repr__", [](const LiveOwner& self) {
        const std::string label = nb::repr(from_text(self.label)).c_str();
        return text("<tenure.LiveOwner #{} {}{}, hold '{}'>", self.id, self.kind,
                    self.label.empty() ? "" : " " + label, hold_of(self));
      });

  nb::class_<Snapshot>(module, "Snapshot", doc::snapshot_type)
      .def(
          "__init__",
          [](Snapshot* self, const nb::iterable& owners) {
            Snapshot part;
            for (const nb::handle owner : owners) {
              if (!nb::isinstance<LiveOwner>(owner)) {
                detail::refuse_type("a Snapshot is made of LiveOwners, not %R", owner.ptr());
              }
              part.owners.push_back(nb::cast<const LiveOwner&>(owner));
            }
            std::ranges::sort(part.owners, {}, &LiveOwner::id);
            ::new (self) Snapshot(std::move(part));
          },
          "owners"_a, doc::snapshot_init)
      .def("__len__", [](const Snapshot& self) { return self.owners.size(); })
      .def(
          "__iter__",
          [](const Snapshot& self) { return nb::iter(nb::cast(self.owners, nb::rv_policy::copy)); })
      .def("__str__", [](const Snapshot& self) { return to_text(self.owners); })
      .def("__repr__",
           [](const Snapshot& self) {
             return text("<tenure.Snapshot of {} owners>", self.owners.size());
           })
      .def(
          "to_json", [](const Snapshot& self) { return to_json(self.owners); }, doc::to_json)
      .def("to_dot", [](const Snapshot& self) { return to_dot(self.owners); }, doc::to_dot);

  module.def("track_owners", track_owners, "on"_a = true, doc::track_owners);
  module.def("snapshot", [] { return Snapshot{snapshot()}; }, NoGil(), doc::snapshot);
  module.def("leaks", [] { return Snapshot{leaks()}; }, NoGil(), doc::leaks);
}

void bind_plugins(nb::module_& module) {
  plugin_type = add_record(module, "PluginInfo", "One plugin, from `plugins`.");
  module.def(
      "plugins",
      [] {
        share_sys_path();
        nb::list all;
        for (const PluginInfo& each : without_gil(plugins)) {
          all.append(plugin_type("name"_a = from_text(each.name), "path"_a = from_path(each.path),
                                 "services"_a = each.services,
                                 "problem"_a = from_text(each.problem)));
        }
        return all;
      },
      doc::plugins);
  module.def(
      "load_plugin",
      [](nb::handle plugin) {
        // A Path drops a leading "./", and would then be taken for a name.
        const std::string path =
            to_path(is_path_like(plugin) ? nb::module_::import_("os.path").attr("abspath")(plugin)
                                         : nb::borrow(plugin));
        return without_gil([&] { return load_plugin(path); });
      },
      "name_or_path"_a, doc::load_plugin);
  module.def("unload_plugin", unload_plugin, "name"_a, NoGil(), doc::unload_plugin);
}

}  // namespace

void bind_inspection(nb::module_& module) {
  bind_snapshots(module);
  bind_plugins(module);
}

}  // namespace tenure::python
