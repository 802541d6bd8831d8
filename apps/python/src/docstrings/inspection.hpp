/// The docstrings of inspection.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* live_owner = R"doc(
One owner in a `Snapshot`: an object that releases one resource, such as memory or a stream.
)doc";

constexpr const char* hold = R"doc(
What holds the root, and so when the owner goes.

- `"plugin"`: a loaded plugin keeps it for its own use.
- `"handle"`: the program has a handle, and must drop it.
- `"work"`: only work that is not known to have finished.
- `"release"`: nothing. Its release is due, or waits for its device to be idle.
)doc";

constexpr const char* snapshot_type = R"doc(
The owners that were alive at one moment, oldest first, from `snapshot` or `leaks`.

Printing a snapshot shows the shortest path that holds each owner. Iterating over it gives a
`LiveOwner` for each. A library's copy of its bytes has the kind `python.image`.

Example:
    ::

        tenure.track_owners()  # Before the objects are made.
        weights = device.empty(4096, "uint8")
        weights.label = "weights"
        print(tenure.snapshot())
        print(tenure.Snapshot(owner for owner in tenure.leaks() if owner.bytes).to_dot())
)doc";

constexpr const char* snapshot_init = R"doc(
Makes a snapshot of some of another snapshot's owners.

Raises:
    TypeError: If an item is not a `LiveOwner`.
)doc";

constexpr const char* to_json = R"doc(
Returns a JSON array of objects, whose keys are the fields of `LiveOwner`.

Raises nothing.
)doc";

constexpr const char* to_dot = R"doc(
Returns the owners in Graphviz's DOT language.

An arrow goes from what holds to what is held. Bold arrows are holding paths, and dashed
arrows are work.

Raises nothing.
)doc";

constexpr const char* track_owners = R"doc(
Starts or stops recording the owners that are created, for `snapshot` and `leaks`.

Owners that were created earlier are not recorded, so call it before anything else. While it
is on, creating and releasing an owner each take a lock.

Raises nothing.
)doc";

constexpr const char* snapshot = R"doc(
Returns the tracked owners that have not been released, and what holds each.

It is empty unless `track_owners` was called. It does not ask the GPU which work has
finished, so call `collect` first to be current.

Raises nothing.
)doc";

constexpr const char* leaks = R"doc(
Returns the part of a `snapshot` that stays until the program drops a handle.

With `TENURE_LEAK_REPORT=1`, Tenure tracks owners from the start and prints this at exit.

Raises nothing.
)doc";

constexpr const char* plugins = R"doc(
Returns every plugin that is loaded, or was found and failed to load.

Plugins are the `.so` files in the folders of `TENURE_PLUGIN_PATH`, and then Tenure's own.
Each is asked whether it can work, which opens the libraries that it needs.

Raises nothing.
)doc";

constexpr const char* load_plugin = R"doc(
Loads a plugin, and returns its name. Loading the same file again does nothing.

A `pathlib.Path`, or a `str` with a slash, is the plugin's file. Any other `str` is a file's
name without `.so`, which is looked for in the folders that `plugins` searches.

Raises:
    PluginError: If the plugin is not found, or cannot be loaded.
    UsageError: If the name has a NUL character.
)doc";

constexpr const char* unload_plugin = R"doc(
Withdraws a plugin's services. The objects that it made still work.

Raises:
    UsageError: If no plugin of that name is loaded.
)doc";

}  // namespace tenure::python::doc
