module;
#include <cstddef>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/text.hpp"
module tenure.compile;

namespace tenure {
namespace {

constinit backend::ServiceLookup cuda_compiler("compiler.cuda");

struct Image final : Owner {
  Image(std::vector<std::byte> code, const Device& target)
      : Owner(Kind("code"), Handle(target)), bytes(std::move(code)), device(target) {}

  std::vector<std::byte> bytes;
  Device device;
  std::mutex mutex;
  Library library;
};

}  // namespace

CompileError::~CompileError() = default;

Source Source::cuda(std::string text, std::string name) {
  return {.text = std::move(text), .name = std::move(name)};
}

Target::Target(const Device& gpu)
    : device(gpu), architecture(text("sm_{}", gpu.properties().architecture)) {}
Target::Target(const char* name) : architecture(name) {}

std::span<const std::byte> Code::bytes() const {
  return static_cast<Image&>(checked("get compiled code")).bytes;
}

Kernel Code::kernel(std::string_view name) const {
  auto& image = static_cast<Image&>(checked("get a kernel"));
  if (!image.device) throw UsageError("get a kernel: the code was not compiled for a device");
  const std::scoped_lock lock(image.mutex);
  if (!image.library) image.library = image.device.load(image.bytes);
  return image.library.kernel(name);
}

Code compile(const Source& source, const CompileOptions& options) {
  return Code(make_owner<Image>(
      cuda_compiler.get<backend::Compiler>()->compile(source, options.target.architecture),
      options.target.device));
}

}  // namespace tenure
