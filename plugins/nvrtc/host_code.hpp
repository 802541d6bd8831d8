/// Compiles device code that stands beside host code, which NVRTC refuses.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "plugins/nvrtc/includes.hpp"

namespace tenure::nvrtc {

/// A compile that gives only its log or its PTX. The code is optimised and not relocatable, so the
/// PTX holds just what the kernels reach.
struct Trial {
  std::string log{};
  /// Empty after a failure.
  std::string ptx{};
};

/// With `-default-device`, NVRTC takes the host's functions and variables as the device's. Alone
/// that would fail on most bodies of host functions, and would let a kernel use what nvcc refuses
/// it. So NVRTC is first asked which functions are the host's, their bodies are emptied, and the
/// result is checked.
class HostCode {
 public:
  using Compile = std::function<Trial(const IncludeSearch&)>;

  HostCode(const IncludeSearch& search, Compile compile);
  HostCode(const HostCode&) = delete;
  HostCode& operator=(const HostCode&) = delete;

  /// The log of a failure, if the source has host code that cannot be left out.
  [[nodiscard]] const std::optional<std::string>& refusal() const { return refusal_; }
  /// What to compile in place of the source. It has views of this object.
  [[nodiscard]] const IncludeSearch& device_code() const { return device_code_; }
  /// An error, if a kernel uses a function or variable of the host. `ptx` is that of
  /// `device_code`, or empty if the compile made none.
  [[nodiscard]] std::optional<std::string> misuse(const std::string& ptx) const;

 private:
  struct Entity {
    std::string name;
    std::string place;
  };

  void read_survey(const std::string& log, const std::vector<std::string>& names);
  [[nodiscard]] std::optional<std::string> first_use(const std::string& ptx) const;

  Compile compile_;
  /// By each function's number among those of all the user's files.
  std::map<std::size_t, Entity> functions_;
  std::vector<Entity> variables_;
  std::optional<std::string> refusal_;
  std::vector<UserFile> emptied_;
  IncludeSearch device_code_;
};

/// The advice for a line of host code.
inline constexpr std::string_view how_to_guard = "between #ifndef __CUDACC_RTC__ and #endif";

}  // namespace tenure::nvrtc
