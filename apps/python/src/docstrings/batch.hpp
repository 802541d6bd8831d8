/// The docstrings of batch.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* statistics_type = R"doc(
What became of the commands of a stream's batches, from `Stream.batch_statistics`.
)doc";

constexpr const char* batch = R"doc(
Returns a context manager in which the stream replays recurring commands as graphs.

Use it where small kernels are bound by their launches. In the `with` block, this thread's
launches, copies, fills and `invoke` calls go to the driver in runs of up to 64. A run that
has been seen before is replayed, with only its differences patched in. Arguments, grids and
the sequence itself may change at every turn. A batch affects the timing of work, and never
its results.

- Batches nest, and an exception still submits what the block has queued.
- Any wait through Tenure submits the run so far. A wait through another library does not,
  so end the batch first.
- In a capture, on the per-thread default stream and on the host, a batch does nothing.
  `TENURE_BATCH=0` turns all batches off.
- Zero the padding of a struct argument, or it causes needless patches.

Keyword Args:
    exclusive: A promise that nothing else queues work on the stream or captures it during
        the block, and that nothing relies on its implicit order with the default stream.
        Without it, a stream that another library can see launches its commands directly. On
        the current stream of PyTorch or CuPy, the block may allocate and drop tensors, but
        must run operators only through `invoke` or `enqueue`. PyTorch's tensors are held
        until their run is submitted, so a run also ends once it holds 64 MiB of them.
    parallel: Whether commands that do not write each other's memory may run together. It is
        a promise that no kernel follows a pointer that is stored in memory, unless `retain`
        names the target. A function of `invoke` always runs alone.

Raises:
    DeviceError: As the block ends, if the driver has refused a command. The other commands
        still run.
    UsageError: If the context manager is entered again before its block has ended.

Example:
    ::

        for size in range(1, n):
            with stream.batch():
                scores = stream.empty(size, "float32")
                stream.fill(scores, 0.0)
                stream.launch(kernel, *tenure.cover(size, 256), 2.0, x, scores, size)
)doc";

constexpr const char* statistics = R"doc(
Returns the counts of all the stream's batches so far, which show why a batch is slow.

A command counts once its run has been submitted.

Raises nothing.
)doc";

}  // namespace tenure::python::doc
