/// The docstrings of graph.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* launch = R"doc(
Makes a kernel node, with the arguments and keyword options of `Stream.launch`.

Raises:
    UsageError: If `Stream.launch` would refuse the launch, or a changed node cannot take
        it.
)doc";

constexpr const char* copy = R"doc(
Makes a node that copies `source` to `to`, which have one shape and dtype.

Keyword Args:
    retain: More to keep alive for the node, as for `Stream.launch`.

Raises:
    UsageError: If `Stream.copy` would refuse the copy, it needs a staging buffer, or a
        changed node cannot take it. Pinned memory needs no staging.
)doc";

constexpr const char* fill = R"doc(
Makes a node that sets every element of `to` to a number, a sized scalar or bytes.

Keyword Args:
    retain: More to keep alive for the node, as for `Stream.launch`.

Raises:
    UsageError: If `Stream.fill` would refuse the fill, or a changed node cannot take it.
)doc";

constexpr const char* call = R"doc(
Makes a node that runs `function()` on the host, under the rules of `Stream.call`.

A function that refers to its own graph is never released.

Keyword Args:
    retain: More to keep alive for the node, as for `Stream.launch`.

Raises:
    UsageError: If the graph is a conditional's body, or a changed node is of another type.
)doc";

constexpr const char* record = R"doc(
Makes a node that records an event, which work outside the graph can wait for.

Raises:
    UsageError: If the event is of another device, the graph is a conditional's body, or a
        changed node is of another type.
)doc";

constexpr const char* wait = R"doc(
Makes a node that waits for an event's latest record.

Raises:
    UsageError: If the event is the host's, the graph is a conditional's body, or a changed
        node is of another type.
)doc";

constexpr const char* retain = R"doc(
Makes an empty node that keeps a tensor, a handle or a list of them alive.

Raises:
    UsageError: If that would close a cycle of handles, or a changed node is of another
        type.
)doc";

constexpr const char* node_change = R"doc(
Changes what one node does. `Node.change` and `Executable.change` return this.

`set_argument` replaces one argument of a kernel. Each other method replaces the whole
operation with another of the same type. What the node used before is released after its
last use. A change takes effect in full, or raises.

A kernel node keeps its `cluster`, `cooperative`, `programmatic` and `priority` options. An
executable also refuses to move one side of a copy to another device or kind of memory, and
to change between kernels with and without `early_start`. Instantiate a new graph for those.
)doc";

constexpr const char* set_argument = R"doc(
Replaces one argument of a kernel node, with any value that `Stream.launch` takes.

A Python number is converted by the signature of `Node.kernel`.

Raises:
    UsageError: If the node is not a launch that went through Tenure, there is no such
        argument, or the value does not suit the parameter. Also after an
        `Executable.update` with a graph that was built by other calls.
)doc";

constexpr const char* node = R"doc(
A node of a graph, which keeps the graph alive.

Each call that adds to a graph returns the new node. Nodes can be compared and hashed. A node
that has been removed raises `UsageError` when it is read or changed.

Example:
    ::

        graph = tenure.Graph(device)
        first, second = graph.fill(x, 1.0), graph.fill(y, 2.0)
        second.remove_dependency(first)  # The two fills may now run together.
        second.change().fill(y, 3.0)
)doc";

constexpr const char* body = R"doc(
Returns the body number `index` of a conditional node, as a graph to add nodes to.

A body cannot have host calls, events or memory nodes. To fill a body by capture, `embed`
the captured graph.

Raises:
    UsageError: If the node has no such body.
)doc";

constexpr const char* dependencies = R"doc(
Returns the nodes that this node directly follows.

Raises:
    UsageError: If the node has been removed.
)doc";

constexpr const char* dependents = R"doc(
Returns the nodes that directly follow this node.

Raises:
    UsageError: If the node has been removed.
)doc";

constexpr const char* add_dependency = R"doc(
Makes this node run after the node `earlier`.

Raises:
    UsageError: If that would close a cycle, or `earlier` is of another graph or body.
)doc";

constexpr const char* remove_dependency = R"doc(
Removes the edge from the node `earlier` to this node.

Raises:
    UsageError: If `earlier` is of another graph or body, or the graph has memory nodes or
        was captured with `reuse_memory`.
)doc";

constexpr const char* change = R"doc(
Returns a `NodeChange` that changes this node in its graph.

Executables and clones that were made before keep what they had.

Raises nothing.
)doc";

constexpr const char* remove = R"doc(
Removes the node and its edges, and releases what only this node used.

Raises:
    UsageError: If the graph has memory nodes, or was captured with `reuse_memory`.
)doc";

constexpr const char* node_native = R"doc(
Returns the `CUgraphNode`. That counts as giving out the graph's native handle.

Raises:
    UsageError: If the node has been removed.
)doc";

constexpr const char* condition = R"doc(
A value that kernels set, and that decides one conditional node of their graph.

Get one from `Graph.create_condition`, and pass it to a kernel of the same graph. The kernel
takes a `cudaGraphConditionalHandle`, which is `uint64` in a signature, and calls
`cudaGraphSetConditional`.

Example:
    ::

        graph = tenure.Graph(device)
        again = graph.create_condition(1)
        graph.run_while(again).body().launch(count_down, 1, 1, again, left)
)doc";

constexpr const char* condition_native = R"doc(
Returns the `CUgraphConditionalHandle`, to put in a struct argument.

Raises nothing.
)doc";

constexpr const char* graph_memory = R"doc(
Memory that exists between two nodes of a replay, and that only the graph's nodes can use.

Example:
    ::

        graph = tenure.Graph(device)
        scratch = graph.allocate(n, "float32")
        graph.fill(scratch.tensor, 1.0)
        graph.copy(y, scratch.tensor)
        graph.free(scratch)
)doc";

constexpr const char* position = R"doc(
Where new nodes go: the end of a `Graph`, or the place that `Graph.after` returns.

Each method adds a node there. The graph holds what the node uses, including the storage of
a PyTorch tensor.
)doc";

constexpr const char* join = R"doc(
Adds an empty node, which only orders other nodes.

Raises:
    UsageError: If a node that it would follow has been removed.
)doc";

constexpr const char* embed = R"doc(
Adds a copy of the graph `child`, as it is now, as one node.

Raises:
    UsageError: If `child` is of another device, or has conditional or memory nodes.
)doc";

constexpr const char* allocate = R"doc(
Adds a node that allocates a row-major tensor at each replay.

The graph must also `free` the memory. For ordinary memory, just pass any tensor to a node.

Raises:
    UsageError: If the tensor would be empty, or the graph is a conditional's body.
)doc";

constexpr const char* free = R"doc(
Adds a node that frees the memory which `allocate` returned.

Raises:
    UsageError: If the memory is already freed, or is another graph's.
)doc";

constexpr const char* run_if = R"doc(
Adds a node that runs its `Node.body` if the condition is not zero.

Raises:
    UsageError: If the condition is another graph's, or already decides a node.
)doc";

constexpr const char* run_if_else = R"doc(
Adds a node that runs `body(0)` if the condition is not zero, and otherwise `body(1)`.

Raises:
    UsageError: If the condition is another graph's, or already decides a node.
)doc";

constexpr const char* run_while = R"doc(
Adds a node that runs its `Node.body` for as long as the condition is not zero.

Raises:
    UsageError: If the condition is another graph's, or already decides a node.
)doc";

constexpr const char* run_switch = R"doc(
Adds a node with `bodies` bodies, which runs the body whose index is the condition.

If there is no such body, the node runs none.

Raises:
    UsageError: If `bodies` is zero or too large, or the condition is another graph's or
        already decides a node.
)doc";

constexpr const char* executable = R"doc(
A graph that is ready to replay, with `stream.launch(executable)`.

Get one from `Graph.instantiate`. It keeps what its nodes use, and does not need the graph
to stay. A change affects only later replays, and what it replaces is released once the
earlier replays have ended.

Example:
    ::

        graph = tenure.Graph(device)
        node = graph.launch(kernel, *tenure.cover(n, 256), 2.0, x, y, n)
        executable = graph.instantiate()
        stream.launch(executable)
        executable.change(node).set_argument(0, 3.0)
        stream.launch(executable)
)doc";

constexpr const char* upload = R"doc(
Queues the set-up of the first replay on `stream`, ahead of time.

Raises:
    UsageError: If the stream is of another device.
)doc";

constexpr const char* update = R"doc(
Takes every node's parameters from a graph of the same shape, and releases the old ones.

Unless both graphs were built by the same calls and neither native handle has been given
out, `NodeChange.set_argument` is refused afterwards.

Raises:
    UsageError: If the driver refuses the graph. The message has the reason, and nothing
        changes.
)doc";

constexpr const char* executable_change = R"doc(
Returns a `NodeChange` that changes a node in this executable only.

`node` is of the graph that was instantiated, even after an `update`.

Raises nothing.
)doc";

constexpr const char* set_enabled = R"doc(
Turns a kernel, copy or fill node off or on for later replays.

A disabled node does nothing, but keeps its arguments.

Raises:
    UsageError: If the node is of another type, or not of the graph that was instantiated.
)doc";

constexpr const char* graph = R"doc(
Work that is described once and replayed. A graph keeps what its nodes use.

Build one with the methods of `GraphPosition`, or get one from `Stream.capture`. A new node
runs after all the nodes so far, unless it is added through `after`.

A graph with memory or conditional nodes cannot be cloned or embedded, and has one
executable at a time. Once `native` has given out the `CUgraph`, raw clones and raw
executables keep the nodes' memory too.

Example:
    ::

        graph = tenure.Graph(device)
        root = graph.join()
        graph.after(root).fill(x, 1.0)
        graph.after(root).fill(y, 0.0)
        graph.launch(kernel, *tenure.cover(n, 256), 2.0, x, y, n)  # After both fills.
        stream.launch(graph.instantiate())
)doc";

constexpr const char* graph_init = R"doc(
Makes an empty graph for a GPU.

Raises:
    UsageError: If `device` is the host.
    Unavailable: If the `graph` plugin is missing.
)doc";

constexpr const char* adopt = R"doc(
Takes over a `CUgraph`. You must keep alive what its existing nodes use.

A GPU's graph is taken over even if the call raises, unless the `graph` plugin is missing.

Raises:
    UsageError: If the handle is null, or `device` is the host.
)doc";

constexpr const char* after = R"doc(
Returns a position at which each new node follows exactly these nodes.

With no nodes, a new node follows nothing.

Raises:
    UsageError: If a node is of another graph or body.
)doc";

constexpr const char* create_condition = R"doc(
Creates a `Condition`, which must then decide exactly one conditional node.

Each replay starts with the value `initial`.

Raises:
    DeviceError: If the driver refuses.
)doc";

constexpr const char* nodes = R"doc(
Returns the graph's nodes, without those inside bodies and child graphs.

Raises:
    DeviceError: If the driver cannot list them.
)doc";

constexpr const char* clone = R"doc(
Returns a copy of the graph, which can be changed on its own.

Raises:
    UsageError: If the graph has conditional or memory nodes, or is a conditional's body.
)doc";

constexpr const char* find = R"doc(
Returns this clone's copy of a node of the original graph.

Raises:
    UsageError: If this graph is not a clone of the node's graph.
)doc";

constexpr const char* instantiate = R"doc(
Returns an `Executable` of the graph. Later changes to the graph do not affect it.

Raises:
    UsageError: If an allocation has no free node, a condition decides no node, or the graph
        is a conditional's body. Also if it has memory or conditional nodes, and still has
        an executable.
)doc";

constexpr const char* to_dot = R"doc(
Returns the graph in Graphviz's DOT language, with kernel names and labels.

Raises:
    DeviceError: If the driver cannot list the nodes.
)doc";

constexpr const char* capture = R"doc(
Returns a context manager in which the stream's work goes into a graph instead of running.

Another stream joins the capture by waiting for this stream, which must wait for it in turn
before the block ends. An exception discards the work, and leaves every stream usable.

Pass other libraries' tensors directly, or name this stream as the `consumer` of
`from_dlpack`. To capture CuPy's own work as well, capture a stream that is borrowed from
CuPy.

Keyword Args:
    reuse_memory: Whether pool memory that the block allocates and drops serves its later
        allocations. Such memory carries nothing from one replay to the next, and the graph
        refuses to lose a node or a dependency. By default the graph keeps each allocation.

Raises:
    UsageError: As the block begins, if the stream is a default stream, the host's or
        already being captured. As it ends, if a forked stream has not joined, or an illegal
        call has spoilt the capture.

Example:
    ::

        with stream.capture() as capture:
            stream.launch(kernel, *tenure.cover(n, 256), 2.0, x, y, n)
        executable = capture.graph.instantiate()
        del x  # The graph and the executable keep it.
        stream.launch(executable)
)doc";

}  // namespace tenure::python::doc
