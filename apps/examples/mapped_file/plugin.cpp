/// A plugin that adds its own kind of owner: a memory-mapped file.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <string>
#include <system_error>
#include <utility>

#include "mapped_file.hpp"

namespace mapped_file {
namespace {

using namespace tenure;

[[noreturn]] void refuse(const std::filesystem::path& path, const std::string& cause) {
  throw UsageError("map " + path.string() + ": " + cause);
}

class Mapping final : public Owner {
 public:
  /// `origin` is the service, which keeps the plugin loaded. So this class's code stays in memory
  /// until its destructor has run.
  Mapping(Kind kind, Handle origin, const std::filesystem::path& path)
      : Owner(kind, std::move(origin)) {
    std::error_code error;
    bytes_ = std::filesystem::file_size(path, error);
    if (error) refuse(path, error.message() + "; name a regular file");
    if (bytes_ == 0) return;
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    data_ = file < 0 ? MAP_FAILED : mmap(nullptr, bytes_, PROT_READ, MAP_SHARED, file, 0);
    error.assign(errno, std::generic_category());
    if (file >= 0) close(file);
    if (data_ == MAP_FAILED) refuse(path, error.message());
  }

  ~Mapping() override {
    if (data_ != nullptr) munmap(data_, bytes_);
  }

  void* native() override { return data_; }
  [[nodiscard]] MemoryRange memory_range() const noexcept override { return {data_, bytes_}; }

 private:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
};

class Files final : public Mapper {
 public:
  explicit Files(backend::Registrar& registrar)
      : Mapper(registrar), kind_(registrar.kind("mapped_file.mapping")) {}

  Tensor map(const std::filesystem::path& path, DType dtype) override {
    const Ref<Mapping> mapping = make_owner<Mapping>(kind_, Handle::share(*this), path);
    mapping.set_label(path.string());
    const std::size_t bits = 8 * mapping->memory_range().bytes;
    const auto element = static_cast<std::size_t>(dtype.storage_bits());
    if (element == 0 || bits % element != 0) {
      refuse(path, "its size is not a whole number of " + to_string(dtype) + " elements");
    }
    return {mapping, mapping->native(), Layout({bits / element}, dtype), {.read_only = true}};
  }

 private:
  Kind kind_;
};

}  // namespace
}  // namespace mapped_file

extern "C" const tenure::backend::Manifest* tenure_plugin() {
  static constexpr tenure::backend::Manifest manifest{
      .name = "mapped_file", .install = [](tenure::backend::Registrar& registrar) {
        registrar.provide<mapped_file::Files>(std::string(mapped_file::service_name));
      }};
  return &manifest;
}
