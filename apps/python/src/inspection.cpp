/// What is alive and why, and what is plugged in.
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
  nb::class_<LiveOwner>(module, "LiveOwner", "One owner in a snapshot.")
      .def_ro("id", &LiveOwner::id, "Unique in the process, in order of creation.")
      .def_ro("kind", &LiveOwner::kind, "Such as 'buffer' or 'cuda.stream'.")
      .def_prop_ro(
          "label", [](const LiveOwner& self) { return from_text(self.label); }, "Empty unless set.")
      .def_ro("bytes", &LiveOwner::bytes, "The memory that it holds itself.")
      .def_ro("handles", &LiveOwner::handles, "How many handles the program holds.")
      .def_ro("keeps_alive", &LiveOwner::keeps_alive, "The ids of what it depends on.")
      .def_ro("in_use_on", &LiveOwner::in_use_on, "The ids of the streams whose work uses it.")
      .def_ro("held_by", &LiveOwner::held_by, "The id of the dependent that holds it, or zero.")
      .def_ro("root", &LiveOwner::root, "The id at which the path that holds it ends.")
      .def_prop_ro("hold", hold_of, "What holds the root: 'plugin', 'handle', 'work' or 'release'.")
      .def("__repr__", [](const LiveOwner& self) {
        const std::string label = nb::repr(from_text(self.label)).c_str();
        return text("<tenure.LiveOwner #{} {}{}, hold '{}'>", self.id, self.kind,
                    self.label.empty() ? "" : " " + label, hold_of(self));
      });

  nb::class_<Snapshot>(module, "Snapshot",
                       "Owners, oldest first. Printed, it shows the path that holds each.")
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
          "owners"_a, "From some of another's owners.")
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
          "to_json", [](const Snapshot& self) { return to_json(self.owners); },
          "An array of objects, whose keys are the fields of LiveOwner.")
      .def(
          "to_dot", [](const Snapshot& self) { return to_dot(self.owners); },
          "For Graphviz. An arrow goes from what holds to what is held.");

  module.def("track_owners", track_owners, "on"_a = true,
             "Records the owners that are created from now on, for `snapshot`, or stops doing so.");
  module.def(
      "snapshot", [] { return Snapshot{snapshot()}; }, NoGil(),
      "The tracked owners that have not been released, and why. See `track_owners`.");
  module.def(
      "leaks", [] { return Snapshot{leaks()}; }, NoGil(),
      "The part of a snapshot that stays until the program drops a handle.");
}

void bind_plugins(nb::module_& module) {
  plugin_type =
      add_record(module, "PluginInfo",
                 "A plugin. `problem` says why it is unusable, and is empty if it is usable.");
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
      "Every plugin that is loaded, or was found and failed to load.");
  module.def(
      "load_plugin",
      [](nb::handle plugin) {
        // A Path drops a leading "./", and would then be taken for a name.
        const std::string path =
            to_path(is_path_like(plugin) ? nb::module_::import_("os.path").attr("abspath")(plugin)
                                         : nb::borrow(plugin));
        return without_gil([&] { return load_plugin(path); });
      },
      "name_or_path"_a,
      "Loads a plugin by its path, or its file's name without '.so'. Returns its name.");
  module.def("unload_plugin", unload_plugin, "name"_a, NoGil(),
             "Withdraws a plugin's services. The objects that it made still work.");
}

}  // namespace

void bind_inspection(nb::module_& module) {
  bind_snapshots(module);
  bind_plugins(module);
}

}  // namespace tenure::python
