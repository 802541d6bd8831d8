module;
#include <optional>
#include <string>
export module tenure.device:core_dump;

import :handle;

export namespace tenure {

/// When and where the driver dumps a GPU's state. Getting fills every field; setting changes those
/// that are given. The driver's CUDA_COREDUMP_* variables, if set, cannot be overridden.
struct CoreDumpSettings {
  /// Dump when a kernel faults.
  std::optional<bool> on_exception{};
  /// Dump when something is written to `pipe`.
  std::optional<bool> on_user_trigger{};
  /// Up to 1,023 bytes each. They go to the driver as they are: it expands `%p`, `%h` and `%t`, and
  /// takes a `file` that begins with `|` for a command to run.
  std::optional<std::string> file{};
  std::optional<std::string> pipe{};
  /// What to leave out, as `CUCoredumpGenerationFlags`.
  std::optional<unsigned> flags{};
};

/// Of one GPU or, without one, the process's, which devices take when they are first opened.
[[nodiscard]] CoreDumpSettings core_dump_settings(const Device& device = {});
/// `pipe` and `on_user_trigger` can be set only for the process.
void set_core_dump_settings(const CoreDumpSettings& settings, const Device& device = {});

}  // namespace tenure
