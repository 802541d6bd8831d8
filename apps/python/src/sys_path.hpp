#pragma once

namespace tenure::python {

/// Tells the plugins what `sys.path` is now. Call it, with the GIL, before anything that may open
/// one of NVIDIA's libraries. A plugin cannot ask: it holds locks that a thread with the GIL takes.
void share_sys_path();

}  // namespace tenure::python
