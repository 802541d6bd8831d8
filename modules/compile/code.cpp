module;
#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "modules/support/names.hpp"
#include "modules/support/text.hpp"
module tenure.compile;

import :internal;

namespace tenure {
namespace {

std::span<const std::byte> bytes_of(const std::string& bytes) {
  return std::as_bytes(std::span(bytes));
}

Code adopt(std::string bytes, const std::string& name, const Device& device,
           std::string types = {}) {
  const Format format = backend::inspect(bytes_of(bytes), text("read {}", name)).format;
  return CodeOwner::handle(make_owner<CodeOwner>(
      name, format, backend::CompilerOutput{.bytes = std::move(bytes), .types = std::move(types)},
      device, Handle()));
}

bool write_file(const std::string& given, std::string_view bytes) {
  namespace fs = std::filesystem;
  constexpr int most_links = 40;
  std::error_code error;
  const fs::path descriptors = fs::canonical("/proc/self/fd", error);
  // A symbolic link is followed, never replaced. A link to an open file, such as /dev/stdout, is
  // written through that descriptor, at its current offset.
  fs::path path = given;
  for (int links = 0; fs::is_symlink(path, error); ++links) {
    if (links == most_links)
      return Descriptor(open(given.c_str(), O_WRONLY | O_CLOEXEC)).write_all(bytes);
    if (fs::canonical(fs::absolute(path, error).parent_path(), error) == descriptors) {
      return Descriptor(fcntl(std::stoi(path.filename()), F_DUPFD_CLOEXEC, 0)).write_all(bytes);
    }
    path = path.parent_path() / fs::read_symlink(path, error);
  }
  struct stat old{};
  if (stat(given.c_str(), &old) != 0) return replace_file(AT_FDCWD, path, bytes, 0666);
  if (S_ISREG(old.st_mode)) return replace_file(AT_FDCWD, path, bytes, old.st_mode & 0777U);
  return Descriptor(open(given.c_str(), O_WRONLY | O_CLOEXEC)).write_all(bytes);
}

}  // namespace

bool launches_kernels(std::string_view code) {
  // Code from CUDA C++ has the first of these names. Code from NVVM IR may have either.
  return code.find("__cudaCDP") != std::string_view::npos ||
         code.find("cudaLaunchDevice") != std::string_view::npos;
}

Strings::Strings() noexcept = default;
Strings::Strings(std::initializer_list<detail::AnyString> items) {
  for (const detail::AnyString& item : items) push_back(item.value);
}

Strings::Strings(std::vector<std::string> items) noexcept
    : std::vector<std::string>(std::move(items)) {}

Target::Target(const Device& gpu)
    : device(gpu), architecture(text("sm_{}", gpu.properties().architecture)) {
  if (gpu.place().space == Space::host) {
    throw UsageError(
        "compile for the host: the host device runs no kernels; give a GPU as the target, or a "
        "name such as sm_90");
  }
}

Target::Target(Device gpu, std::string_view name) : device(std::move(gpu)), architecture(name) {}

CompileError::~CompileError() = default;

CodeOwner::CodeOwner(std::string code_name, Format code_format, backend::CompilerOutput code,
                     Device target, Handle debug_files, CudaSources compiled_from)
    : Owner(Kind("code")),
      name(std::move(code_name)),
      format(code_format),
      output(std::move(code)),
      device(std::move(target)),
      sources(std::move(debug_files)),
      cuda_sources(std::move(compiled_from)) {}

CodeOwner& CodeOwner::of(const Code& code, const char* operation) {
  return static_cast<CodeOwner&>(code.checked(operation));
}

Library CodeOwner::library(const Device& chosen) {
  const Device& on = chosen ? chosen : device;
  if (!on) {
    throw UsageError(
        text("load {}: the code has no device; give a device when you compile or read it, or call "
             "library(device)",
             name));
  }
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = libraries_.find(on.owner()); found != libraries_.end()) {
      return found->second;
    }
  }
  // Relocatable code needs no linking to be loaded, unless it launches kernels.
  const bool lacks_runtime =
      (format == Format::ptx ||
       (format == Format::cubin && output.bytes[offsetof(Elf64_Ehdr, e_type)] == ET_REL)) &&
      launches_kernels(output.bytes);
  const Library loaded =
      lacks_runtime ? on.load(link({handle(Ref<CodeOwner>::share(*this))}, {.target = on}).bytes())
                    : on.load(bytes_of(output.bytes));
  loaded.set_label(name);
  backend::Handles::get(loaded, "load code").info()->set_source(types());
  if (sources) loaded.keep_alive(sources);
  // If another thread loaded the code first, every caller gets that thread's library.
  const std::scoped_lock lock(mutex_);
  return libraries_.try_emplace(on.owner(), loaded).first->second;
}

std::shared_ptr<Types> CodeOwner::types() {
  const std::scoped_lock lock(mutex_);
  if (types_) return types_;
  std::vector<std::string> kernels;
  for (backend::Image::Entry& entry :
       backend::inspect(bytes_of(output.bytes), "load code").kernels) {
    kernels.push_back(std::move(entry.name));
  }
  return types_ = std::make_shared<Types>(output.types, cuda_sources, kernels);
}

std::function<std::string()> backend::types_of(const Code& code) {
  return [types = CodeOwner::of(code, "get code's types").types()] { return types->all(); };
}

Code backend::code_with_types(std::span<const std::byte> bytes, std::string types,
                              const tenure::Device& device) {
  return adopt({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, "code", device,
               std::move(types));
}

void CodeOwner::for_each_owner(const Visitor& visit) const {
  if (device) visit(*device.owner());
  if (sources) visit(*sources.owner());
  const std::scoped_lock lock(mutex_);
  for (const auto& [on, loaded] : libraries_) visit(*loaded.owner());
}

Code Code::from_bytes(std::span<const std::byte> bytes, const Device& device) {
  return backend::code_with_types(bytes, {}, device);
}

Code Code::from_file(const std::string& path, const Device& device) {
  return adopt(read_file(path), path, device);
}

void Code::save(const std::string& path) const {
  const CodeOwner& code = CodeOwner::of(*this, "save code");
  refuse_nul(path, "save code: the path");
  if (!write_file(path, code.output.bytes)) {
    throw Error(text("save code as {}: {}; give a file in a folder that can be written", path,
                     last_error()));
  }
}

std::span<const std::byte> Code::bytes() const {
  return bytes_of(CodeOwner::of(*this, "get compiled code").output.bytes);
}

Format Code::format() const { return CodeOwner::of(*this, "get code's format").format; }

const std::string& Code::log() const {
  return CodeOwner::of(*this, "get a compiler's log").output.log;
}

std::string Code::symbol(std::string_view name) const {
  const auto& symbols = CodeOwner::of(*this, "look up a name").output.symbols;
  if (const auto found = symbols.find(std::string(name)); found != symbols.end())
    return found->second;
  const std::string wanted = support::squeezed(std::string(name));
  for (const auto& [expression, symbol] : symbols) {
    if (support::squeezed(expression) == wanted) return symbol;
  }
  return std::string(name);
}

std::vector<std::string> Code::kernel_names() const {
  const CodeOwner& code = CodeOwner::of(*this, "list kernels");
  if (code.format == Format::fatbin) return library().kernel_names();
  if (code.format != Format::cubin && code.format != Format::ptx) {
    throw UsageError(
        text("list the kernels of {}: the code is not linked; link it first", code.name));
  }
  std::vector<std::string> names;
  for (backend::Image::Entry& entry : backend::inspect(bytes(), "list kernels").kernels) {
    names.push_back(std::move(entry.name));
  }
  return names;
}

Library Code::library(const Device& device) const {
  return CodeOwner::of(*this, "load code").library(device);
}

Kernel Code::kernel(std::string_view name) const {
  const std::string found = symbol(name);
  if (found.find('<') != std::string::npos && format() != Format::fatbin &&
      support::symbols_named(found, kernel_names()).empty()) {
    throw UsageError(
        text("get kernel '{}': that instance was not compiled; list it in the option names", name));
  }
  return library().kernel(found);
}

Buffer Code::global(std::string_view name) const { return library().global(symbol(name)); }

}  // namespace tenure
