module;
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
export module tenure.core:error;

export namespace tenure {

/// The base class of Tenure's exceptions. The message names the operation, the cause and the fix.
///
/// ```cpp
/// try {
///   buffer = stream.allocate(std::size_t{1} << 50);
/// } catch (const tenure::OutOfMemory&) {
///   buffer = stream.allocate(4096);
/// } catch (const tenure::Error& error) {
///   std::fprintf(stderr, "%s\n", error.what());
/// }
/// ```
///
/// An error that has no caller to go to, such as that of a release, goes to the `ErrorHandler`.
class Error : public std::runtime_error {
 public:
  /// Makes an error whose `what()` is `message`. Throws nothing.
  explicit Error(const std::string& message);
  ~Error() override;
};

/// The call was not valid. Tenure refused the call before changing anything.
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

/// An allocation failed, even after Tenure had reclaimed all the memory that it could.
class OutOfMemory : public Error {
 public:
  using Error::Error;
  ~OutOfMemory() override;
};

/// The driver refused a call, or earlier work on the device failed.
///
/// After a kernel traps, CUDA is unusable until the process restarts. A wait for that kernel throws
/// this error, and so does the next `tenure::synchronize`. Every resource is still released. A host
/// stream that waits for the failed work skips all its later commands, and waits for that host
/// stream throw too.
class DeviceError : public Error {
 public:
  /// Makes an error with a message and the driver's error code. Throws nothing.
  DeviceError(const std::string& message, int code);
  ~DeviceError() override;

  /// Returns the driver's error code, which for CUDA is a `CUresult`.
  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  int code_;
};

/// A function that receives the errors which cannot be thrown, such as those of releases and host
/// calls. See `set_error_handler`.
using ErrorHandler = std::function<void(const std::exception&)>;

/// Sets the function that receives the errors of releases and host calls, and returns the previous
/// handler.
///
/// ```cpp
/// tenure::set_error_handler([](const std::exception& error) {
///   std::fprintf(stderr, "fatal: %s\n", error.what());
///   std::abort();
/// });
/// ```
///
/// The handler may run on any thread, and on several at once. If the handler is empty, as it is at
/// the start, or if it throws, the error is printed to standard error.
///
/// Throws nothing.
ErrorHandler set_error_handler(ErrorHandler handler);

/// Passes the exception that is being handled to the error handler. Call it only from a `catch`
/// block, for example in the destructor of an `Owner`.
void report_current_exception() noexcept;

namespace detail {
/// Passes `error` to the error handler. Returns false if the error was printed instead.
bool report(const std::exception& error) noexcept;
}  // namespace detail

}  // namespace tenure
