/// Compiles the device code of a source that also has host code, which NVRTC refuses.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "plugins/nvrtc/includes.hpp"

namespace tenure::nvrtc {

/// The log or the PTX of a trial compile. A trial is optimised and not relocatable, so its PTX
/// holds only the code that the kernels reach.
struct Trial {
  std::string log{};
  /// Empty after a failure.
  std::string ptx{};
};

/// Leaves the host code out of a source.
///
/// With `-default-device`, NVRTC treats host functions and variables as device code. That flag
/// alone is not enough. Most bodies of host functions would fail to compile, and a kernel could
/// read a host variable that is never set on the device, which nvcc refuses.
///
/// So a first compile, the survey, asks NVRTC which functions are host functions. Their bodies are
/// then emptied, and `misuse` refuses a kernel whose PTX still reaches one of them, or a host
/// variable.
class HostCode {
 public:
  using Compile = std::function<Trial(const IncludeSearch&)>;

  HostCode(const IncludeSearch& search, Compile compile);
  HostCode(const HostCode&) = delete;
  HostCode& operator=(const HostCode&) = delete;

  /// The log of a failure, if the source has host code that cannot be left out.
  [[nodiscard]] const std::optional<std::string>& refusal() const { return refusal_; }
  /// The input to compile in place of the source. It holds views into this object.
  [[nodiscard]] const IncludeSearch& device_code() const { return device_code_; }
  /// Returns an error if a kernel uses a host function or a host variable. `ptx` is the PTX that
  /// was compiled from `device_code`, or empty if that compile made none.
  [[nodiscard]] std::optional<std::string> misuse(const std::string& ptx) const;

 private:
  struct Entity {
    std::string name;
    std::string place;
  };

  void read_survey(const std::string& log, const std::vector<std::string>& names);
  [[nodiscard]] std::optional<std::string> first_use(const std::string& ptx) const;

  Compile compile_;
  /// The host functions, keyed by their index among all the functions in the user's files.
  std::map<std::size_t, Entity> functions_;
  std::vector<Entity> variables_;
  std::optional<std::string> refusal_;
  std::vector<UserFile> emptied_;
  IncludeSearch device_code_;
};

/// The advice for a line of host code.
inline constexpr std::string_view how_to_guard = "between #ifndef __CUDACC_RTC__ and #endif";

}  // namespace tenure::nvrtc
