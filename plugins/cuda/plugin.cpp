/// What belongs to the whole process: opening devices, and the core-dump settings.
#include <cuda.h>

#include <array>
#include <cstddef>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "modules/support/text.hpp"

import tenure_cuda.backend;

namespace tenure::cuda {
namespace {

// The driver's core-dump settings, of a context or, if the context is null, of the process. The
// driver is only ever given a pointer to a local copy of a value.

using Name = std::array<char, backend::longest_core_dump_name + 1>;

template <class T>
T read(const Context* context, CUcoredumpSettings which, const char* operation) {
  T value{};
  std::size_t size = sizeof value;
  check(context != nullptr
            ? RelaxedScope(context->get())->cuCoredumpGetAttribute(which, &value, &size)
            : cu().cuCoredumpGetAttributeGlobal(which, &value, &size),
        operation);
  return value;
}

std::string read_name(const Context* context, CUcoredumpSettings which, const char* operation) {
  Name name = read<Name>(context, which, operation);
  name.back() = '\0';
  return name.data();
}

template <class T>
void write(const Context* context, CUcoredumpSettings which, const char* field, T value,
           std::size_t size = sizeof(T)) {
  const CUresult result =
      context != nullptr
          ? RelaxedScope(context->get())->cuCoredumpSetAttribute(which, &value, &size)
          : cu().cuCoredumpSetAttributeGlobal(which, &value, &size);
  if (result == CUDA_ERROR_NOT_PERMITTED) {
    throw UsageError(
        text("set core-dump settings: the driver does not allow {} to change; unset its "
             "CUDA_COREDUMP_* or "
             "CUDA_ENABLE_* variable, and set pipe before on_user_trigger",
             field));
  }
  check(result, text("set core-dump setting {}", field).c_str());
}

void write_name(const Context* context, CUcoredumpSettings which, const char* field,
                const std::string& value) {
  Name name{};
  const std::size_t length = value.copy(name.data(), name.size() - 1);
  write(context, which, field, name, length + 1);
}

constexpr int first_with_flags = 12050;

class Platform final : public backend::GpuPlatform {
 public:
  explicit Platform(backend::Registrar& registrar) : GpuPlatform(registrar), kinds_(registrar) {}

  std::string problem() override { return driver_problem(); }

  int count() override { return device_count(); }

  Ref<backend::Device> device(int ordinal) override {
    require_outside_callback("open a device");
    const int devices = count();
    if (ordinal < 0 || ordinal >= devices) {
      throw Unavailable(
          text("open CUDA device {}: the number of devices is {}; check the ordinal and "
               "CUDA_VISIBLE_DEVICES",
               ordinal, devices));
    }
    const DeferralScope deferral;
    const std::scoped_lock opening(opening_);
    if (ordinal < std::ssize(devices_) && devices_[ordinal]) return devices_[ordinal];
    Ref<Device> opened = make_owner<Device>(
        kinds_, make_owner<Context>(kinds_.context, Handle::share(*origin()), ordinal));
    Handle copier = prepare_copier(*opened);
    prepare_batches(*opened);
    const std::scoped_lock lock(mutex_);
    if (copier) copiers_.push_back(std::move(copier));
    devices_.resize(devices);
    return devices_[ordinal] = opened;
  }

  CoreDumpSettings core_dump_settings(backend::Device* device) override {
    const Context* context = context_of(device);
    // The trigger and its pipe are settings of the process, and not of a context.
    return {.on_exception = read<bool>(context, CU_COREDUMP_ENABLE_ON_EXCEPTION,
                                       "get core-dump setting on_exception"),
            .on_user_trigger = read<bool>(nullptr, CU_COREDUMP_ENABLE_USER_TRIGGER,
                                          "get core-dump setting on_user_trigger"),
            .file = read_name(context, CU_COREDUMP_FILE, "get core-dump setting file"),
            .pipe = read_name(nullptr, CU_COREDUMP_PIPE, "get core-dump setting pipe"),
            .flags = cu().version < first_with_flags
                         ? std::nullopt
                         : std::optional(read<unsigned>(context, CU_COREDUMP_GENERATION_FLAGS,
                                                        "get core-dump setting flags"))};
  }

  void set_core_dump_settings(const CoreDumpSettings& settings, backend::Device* device) override {
    const Context* context = context_of(device);
    if (settings.flags) require_driver(first_with_flags, "the core-dump setting flags");
    // The file, pipe and flags are set before dumps are enabled. So no dump goes to the old file,
    // and the pipe is set before the trigger makes it unchangeable.
    if (settings.file) write_name(context, CU_COREDUMP_FILE, "file", *settings.file);
    if (settings.pipe) write_name(context, CU_COREDUMP_PIPE, "pipe", *settings.pipe);
    if (settings.flags) write(context, CU_COREDUMP_GENERATION_FLAGS, "flags", *settings.flags);
    if (settings.on_exception) {
      write(context, CU_COREDUMP_ENABLE_ON_EXCEPTION, "on_exception", *settings.on_exception);
    }
    if (settings.on_user_trigger) {
      write(context, CU_COREDUMP_ENABLE_USER_TRIGGER, "on_user_trigger", *settings.on_user_trigger);
    }
  }

 private:
  /// Loading a kernel waits for all the work on the device. So the copy kernels are loaded as the
  /// device is opened, while Tenure has no work there.
  static Handle prepare_copier(Device& device) {
    try {
      return backend::ServiceLookup("copier.cuda").get<backend::Copier>()->prepare(device);
    } catch (const Error&) {
      // Everything else still works. A copy that needs the kernels tries again, and throws.
      return {};
    }
  }

  static void prepare_batches(Device& device) {
    try {
      backend::ServiceLookup("batch.cuda").get<backend::Batches>()->prepare(device);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): all but replays work without it.
    }
  }

  static const Context* context_of(backend::Device* device) {
    return device != nullptr ? &static_cast<Device*>(device)->context : nullptr;
  }

  void for_each_owner(const Visitor& visit) const override {
    const std::scoped_lock lock(mutex_);
    for (const Ref<Device>& device : devices_) {
      if (device) visit(*device);
    }
    for (const Handle& copier : copiers_) visit(*copier.owner());
  }

  Kinds kinds_;
  detail::Mutex<detail::Lock::device_opening> opening_;
  mutable detail::Mutex<detail::Lock::members> mutex_;
  std::vector<Ref<Device>> devices_;
  std::vector<Handle> copiers_;
};

}  // namespace
}  // namespace tenure::cuda

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "cuda", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<tenure::cuda::Platform>("device.cuda");
      }};
  return &manifest;
}
