module;
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
export module tenure.core:error;

export namespace tenure {

/// The base of everything Tenure throws. The message names the operation, the cause and the fix.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message);
  ~Error() override;
};

/// The call was wrong. It was refused before anything changed.
class UsageError : public Error {
 public:
  using Error::Error;
  ~UsageError() override;
};

/// A plugin, driver, library or device that the call needs is not on this machine.
class Unavailable : public Error {
 public:
  using Error::Error;
  ~Unavailable() override;
};

/// An allocation failed, even after everything that could be reclaimed was.
class OutOfMemory : public Error {
 public:
  using Error::Error;
  ~OutOfMemory() override;
};

/// The driver refused a call, or earlier work on the device failed.
class DeviceError : public Error {
 public:
  DeviceError(const std::string& message, int code);
  ~DeviceError() override;

  /// The driver's own code: a `CUresult` for CUDA.
  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  int code_;
};

using ErrorHandler = std::function<void(const std::exception&)>;

/// Replaces what receives the errors that cannot be thrown, those of releases and host calls, and
/// returns the previous handler. It may run on any thread. An empty one prints to standard error.
ErrorHandler set_error_handler(ErrorHandler handler);

/// Passes the exception being handled to the error handler. Call it from a `catch` block.
void report_current_exception() noexcept;

namespace detail {
/// Passes `error` to the error handler. Returns false if the error was printed instead.
bool report(const std::exception& error) noexcept;
}  // namespace detail

}  // namespace tenure
