/// The docstrings of race_check.cpp.
#pragma once

namespace tenure::python::doc {

constexpr const char* check_races = R"doc(
Turns the race check on or off, and returns whether it was on.

`TENURE_CHECK=1` turns it on from the start. When two streams' commands conflict and nothing
orders them, the check gives the error handler an `Error`, whatever the timing. The handler
runs inside the call that queues the second command. A report gives the Python line of each
command, and the line that called it. With no error handler the report is printed, and a
process that would exit with status 0 exits with 66.

- Both sides of a race must be Tenure's commands. The frameworks' own operators are not
  checked, nor is memory behind `unmanaged` or behind pointers in memory.
- It follows PyTorch's `wait_stream`, events, every `synchronize`, a true `query`, and the
  waits inside autograd and `item()`. That uses PyTorch's GPU trace, which then stays on
  until the process ends.
- It follows CuPy's `wait_event`, and `synchronize` or a true `done` of a stream or an
  event, by wrapping those methods.
- It does not see raw waits, CuPy's `Device.synchronize` and `get`, or the default stream's
  implicit waits. So it reports the races that only those prevent.
- It also reports a PyTorch operator that overtakes the commands of an exclusive batch.

Raises nothing.
)doc";

}  // namespace tenure::python::doc
