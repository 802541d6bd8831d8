/// The docstrings of communication.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* from_environment = R"doc(
Joins the ranks that torchrun, mpirun or srun has started, or makes a world of one.

Rank 0 hands NCCL's id out over TCP, on the first free one of the 8 ports after
`MASTER_PORT`. The exchange has no authentication, so whoever can reach that port during the
start can take a rank's place. Ctrl-C ends the start.

Keyword Args:
    start_timeout: The seconds within which all ranks must come.
    timeout: The seconds that queued communication may take, including the work ahead of it
        on its stream. After that the communicator fails.

Raises:
    UsageError: If `device` is the host, a timeout is not positive, or the launcher's
        variables are incomplete or not valid.
    Unavailable: If NCCL is not installed, or some ranks have not come in time.
)doc";

constexpr const char* local_rank = R"doc(
Returns this process's number among the ranks on its machine, to choose a GPU by.

It is zero if no launcher started the process.

Raises:
    UsageError: If the launcher's variables are not valid.
)doc";

constexpr const char* create_id = R"doc(
Returns a new id for `join`.

One process creates the id, sends it to the others, and stays until all have joined.

Raises:
    Unavailable: If NCCL is not installed.
)doc";

constexpr const char* join = R"doc(
Joins the `size` ranks that have the same `id`, as the rank `rank`. Ctrl-C ends the wait.

Keyword Args:
    start_timeout: The seconds within which all ranks must come.
    timeout: The seconds that queued communication may take before the communicator fails.

Raises:
    UsageError: If `device` is the host, `id` is not from `create_id`, `rank` is not below
        `size`, or a timeout is not positive.
    Unavailable: If NCCL is not installed, or some ranks have not come in time.
)doc";

constexpr const char* borrow = R"doc(
Uses another library's `ncclComm_t`. Tenure neither times its work nor ends it.

Keyword Args:
    owner: Any object that keeps the communicator valid. It is kept until the last use.

Raises:
    UsageError: If the handle is null, or `device` is the host.
    Unavailable: If NCCL is not installed.
)doc";

constexpr const char* split = R"doc(
Returns a communicator of the ranks that give the same `color`, in the order of `key`.

All ranks must call it. A rank whose color is `None` gets `None`. The result has this
communicator's timeout. Ctrl-C ends the split by aborting this communicator.

Raises:
    UsageError: If `color` is negative, or a group is open.
    DeviceError: If the communicator has failed.
)doc";

constexpr const char* abort = R"doc(
Makes the communicator fail now, without waiting. Its queued work is ended.

Before a global-mode capture, such as `torch.cuda.graph`, drop an aborted communicator and
call `tenure.synchronize()`.

Raises:
    UsageError: If the communicator is borrowed.
)doc";

constexpr const char* all_reduce = R"doc(
Queues a reduction of all ranks' `source` into each rank's `to`.

The two have one shape and dtype. Without `source`, `to` is reduced in place.

Keyword Args:
    reduction: `"sum"`, `"product"`, `"min"`, `"max"` or `"average"`. Floats, and integers
        of 8, 32 or 64 bits, have all of them. Complex numbers have `"sum"` and `"average"`,
        and `bool` has `"min"` and `"max"`.

Raises:
    UsageError: If the tensors do not match, or their dtype has no such reduction.
    DeviceError: If the communicator has failed.
)doc";

constexpr const char* reduce = R"doc(
Queues a reduction of all ranks' `source` into `to` on the rank `root`.

On the other ranks `to` is ignored, and may be `None`.

Keyword Args:
    reduction: `"sum"`, `"product"`, `"min"`, `"max"` or `"average"`, as for `all_reduce`.

Raises:
    UsageError: If the tensors do not match, their dtype has no such reduction, or `root` is
        no rank.
    DeviceError: If the communicator has failed.
)doc";

constexpr const char* broadcast = R"doc(
Queues a copy of the tensor on the rank `root` into every other rank's tensor.

Raises:
    UsageError: If the tensor has gaps, or `root` is no rank.
    DeviceError: If the communicator has failed.
)doc";

constexpr const char* all_gather = R"doc(
Queues a gather of every rank's `part` into each rank's `whole`.

The parts are stacked on a new first axis, or joined along their own first axis. `part` may
be this rank's slice of `whole`.

Raises:
    UsageError: If `whole` does not consist of one part for each rank.
    DeviceError: If the communicator has failed.
)doc";

constexpr const char* reduce_scatter = R"doc(
Queues a reduction of all ranks' `whole`, of which each rank gets its own `part`.

The shapes are those of `all_gather`.

Keyword Args:
    reduction: `"sum"`, `"product"`, `"min"`, `"max"` or `"average"`, as for `all_reduce`.

Raises:
    UsageError: If `whole` does not consist of one part for each rank, or the dtype has no
        such reduction.
    DeviceError: If the communicator has failed.
)doc";

constexpr const char* all_to_all = R"doc(
Queues an exchange in which part j of rank i's `source` becomes part i of rank j's `to`.

The parts are equal slices of the first axis.

Raises:
    UsageError: If the tensors differ in shape or overlap, or the number of ranks does not
        divide the first axis.
    DeviceError: If the communicator has failed.
)doc";

constexpr const char* send = R"doc(
Queues a send of `source` to the rank `peer`.

The send holds its stream up until the peer receives. So ranks that both send and receive
must do so in a `group`.

Raises:
    UsageError: If the tensor has gaps, or `peer` is no rank.
    DeviceError: If the communicator has failed.
)doc";

constexpr const char* receive = R"doc(
Queues a receive, into `to`, of what the rank `peer` sends.

Raises:
    UsageError: If the tensor has gaps or is read-only, or `peer` is no rank.
    DeviceError: If the communicator has failed.
)doc";

constexpr const char* group = R"doc(
Returns a context manager whose calls to any communicator are queued together at its end.

The calls run at the same time, so one cannot use another's result. If the block raises,
none is queued. Do not use the calls' streams from another thread meanwhile. A capture goes
around a group, and not inside it.

Raises:
    UsageError: As the block ends, if one call writes memory that another uses. Nothing is
        then queued.

Example:
    ::

        world = tenure.Communicator.from_environment(device)
        with world.group():
            world.send(stream, x, (world.rank + 1) % world.size)
            world.receive(stream, y, (world.rank - 1) % world.size)
)doc";

constexpr const char* communicator = R"doc(
One rank's part in a set of GPUs that exchange tensors through NCCL.

All ranks must make the same calls in the same order, with the same sizes. A call takes any
library's tensors, keeps them until it has finished, and can be captured. The tensors must
have one dtype and no gaps, and be on the communicator's GPU, pinned or managed. Other
tensors raise `UsageError`.

- Load kernels before the first collective. Loading waits for the device, and so for the
  other ranks.
- A communicator fails if NCCL reports an error, its work exceeds the timeout, or `abort` is
  called. Its work is then ended, and what that wrote is undefined. The next wait for such
  work raises `DeviceError`, as do later calls. Streams stay usable.
- A dropped communicator is destroyed in the next `tenure.synchronize()`, start or split, or
  at exit. Drop it on all its ranks before any of them synchronizes.

Example:
    ::

        device = tenure.Device.cuda(tenure.Communicator.local_rank())
        world = tenure.Communicator.from_environment(device, timeout=60)
        world.all_reduce(tenure.current_stream(x), x, reduction="average")
)doc";

}  // namespace tenure::python::doc
