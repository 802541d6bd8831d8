module;
#include <cstdio>
#include <exception>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
module tenure.core;

namespace tenure {
namespace {

struct HandlerSlot {
  std::mutex mutex;
  std::shared_ptr<const ErrorHandler> handler;
};

HandlerSlot& slot() {
  static auto* const instance = new HandlerSlot;  // Never freed: static handles report at exit.
  return *instance;
}

}  // namespace

bool detail::report(const std::exception& error) noexcept {
  try {
    std::unique_lock lock(slot().mutex);
    const auto handler = slot().handler;
    lock.unlock();
    if (handler && *handler) {
      (*handler)(error);
      return true;
    }
  } catch (...) {
    std::fputs("tenure: the error handler threw\n", stderr);
  }
  std::fprintf(stderr, "tenure: %s\n", error.what());
  return false;
}

Error::Error(const std::string& message) : std::runtime_error(message) {}
Error::~Error() = default;
UsageError::~UsageError() = default;
Unavailable::~Unavailable() = default;
OutOfMemory::~OutOfMemory() = default;
DeviceError::DeviceError(const std::string& message, int code) : Error(message), code_(code) {}
DeviceError::~DeviceError() = default;

ErrorHandler set_error_handler(ErrorHandler handler) {
  auto swapped = std::make_shared<const ErrorHandler>(std::move(handler));
  {
    const std::scoped_lock lock(slot().mutex);
    swapped.swap(slot().handler);
  }
  return swapped ? *swapped : ErrorHandler{};
}

void report_current_exception() noexcept {
  try {
    throw;
  } catch (const std::exception& error) {
    detail::report(error);
  } catch (...) {
    detail::report(Error("a release or host call threw something that is not a std::exception"));
  }
}

}  // namespace tenure
