#include "plugins/nccl/library.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <vector>

#include "modules/support/paths.hpp"
#include "modules/support/text.hpp"
#include "plugins/toolkit/toolkit.hpp"

import tenure.core;

namespace tenure::nccl {
namespace {

constexpr const char* file = "libnccl.so.2";
constexpr const char* fix =
    "Install NCCL 2.18 or later: `pip install nvidia-nccl-cu13`, or -cu12, or `conda install nccl`";
constexpr int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;

void* open_nccl() {
  if (const std::string chosen = support::environment("TENURE_NCCL_LIBRARY"); !chosen.empty()) {
    if (void* mapping = dlopen(chosen.c_str(), flags)) return mapping;
    throw Unavailable(
        text("open NCCL: {}. Looked only where TENURE_NCCL_LIBRARY says. {}", dlerror(), fix));
  }
  // A communicator that is borrowed from PyTorch belongs to PyTorch's copy.
  if (void* mapping = dlopen(file, flags | RTLD_NOLOAD)) return mapping;
  // A wheel's copy comes next, since a PyTorch that is imported later uses whichever copy is
  // loaded.
  std::string failures;
  std::vector<std::filesystem::path> copies = toolkit::copies_of("nvidia/nccl", file);
  copies.emplace_back(file);
  for (const std::filesystem::path& copy : copies) {
    if (void* mapping = dlopen(copy.c_str(), flags)) return mapping;
    failures += text("\n  {}", dlerror());
  }
  throw Unavailable(
      text("open NCCL: no usable {} is among Python's packages or on the loader's path. {}. "
           "TENURE_NCCL_LIBRARY can name the file.{}",
           file, fix, failures));
}

template <class Function>
void resolve(void* mapping, const char* name, Function*& function) {
  if (!support::find_symbol(mapping, name, function))
    throw Unavailable(text("open NCCL: it has no {}. {}", name, fix));
}

}  // namespace

Library::Library() {
  void* mapping = open_nccl();
#define TENURE_RESOLVE(name) resolve(mapping, #name, name);
  TENURE_NCCL_FUNCTIONS(TENURE_RESOLVE)
#undef TENURE_RESOLVE
}

std::string Library::describe(ncclResult_t result) const {
  const std::string detail = ncclGetLastError(nullptr);
  return text("NCCL error {}, {}{}{}", static_cast<int>(result), ncclGetErrorString(result),
              detail.empty() ? "" : ": ", detail.substr(0, detail.find_last_not_of('\n') + 1));
}

void Library::check(ncclResult_t result, const char* operation) const {
  if (result == ncclSuccess) return;
  throw DeviceError(text("{}: {}", operation, describe(result)), CUDA_ERROR_UNKNOWN);
}

bool Library::has_group_abort() const {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && version >= 22200;
}

const Library& library() {
  static const Library opened;
  return opened;
}

}  // namespace tenure::nccl
