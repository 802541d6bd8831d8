#include "plugins/toolkit/toolkit.hpp"

#include <cuda.h>
#include <dlfcn.h>
#include <link.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <system_error>
#include <utility>

#include "modules/support/paths.hpp"
#include "modules/support/python_path.hpp"
#include "modules/support/text.hpp"

import tenure.core;

namespace tenure::toolkit {
namespace {

namespace fs = std::filesystem;

constexpr int open_flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
constexpr const char* wheels = "nvidia/cu13";
/// For CUDA 12 each wheel has a folder of its own.
constexpr std::array older_wheels{"nvidia/cuda_nvrtc", "nvidia/nvjitlink", "nvidia/cuda_nvcc",
                                  "nvidia/cuda_runtime", "nvidia/cuda_cccl"};

/// The address of this variable identifies the plugin that this code is linked into.
const char here = 0;

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

/// The entries of `folder` whose names start with `prefix`. They are in reverse order of name,
/// which puts the newest version first.
std::vector<fs::path> children(const fs::path& folder, std::string_view prefix) {
  std::vector<fs::path> found;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().filename().native().starts_with(prefix)) found.push_back(entry.path());
  }
  std::sort(found.rbegin(), found.rend());
  return found;
}

/// Whether these folders have all of CUDA 12's wheels, with NVRTC's ahead of any wheel of 13.
bool leads_with_extra_cu12(const std::vector<fs::path>& package_folders) {
  const auto first_with = [&](const char* wheel) {
    return std::ranges::find_if(
        package_folders, [&](const fs::path& packages) { return is_there(packages / wheel); });
  };
  return first_with(older_wheels.front()) < first_with(wheels) &&
         std::ranges::all_of(
             older_wheels,
             [&](const char* wheel) { return first_with(wheel) != package_folders.end(); });
}

/// The folders that may hold a toolkit, best first.
struct Roots {
  explicit Roots(bool heeds_variables = true) {
    for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
      if (const std::string chosen = support::environment(variable);
          heeds_variables && !chosen.empty()) {
        chosen_by = variable;
        folders.push_back(fs::absolute(chosen));
        return;
      }
    }
    for (const fs::path& entry : support::python_path()) {
      std::error_code missing;
      const fs::path packages = fs::canonical(entry.empty() ? "." : entry, missing);
      if (!missing) add_wheels(packages);
    }
    const fs::path plugins = support::folder_of_code(&here);
    for (fs::path up = plugins; up.has_relative_path(); up = up.parent_path()) {
      if (up.native().ends_with("-packages") || is_there(up / "tenure/__init__.py")) add_wheels(up);
    }
    has_extra_cu12 = leads_with_extra_cu12(package_folders);
    add_prefix(plugins.parent_path().parent_path());
    add_prefix(support::environment("VIRTUAL_ENV"));
    add_prefix(support::environment("CONDA_PREFIX"));
    before_loader = folders.size();
    for (const fs::path& programs : support::path_list("PATH")) {
      if (programs.filename() == "bin") add_prefix(programs.parent_path());
    }
    add_prefix(fs::path(support::environment("HOME")) / ".local");
    add("/usr/local/cuda");
    for (const fs::path& versioned : children("/usr/local", "cuda-1")) add(versioned);
    add("/opt/cuda");
  }

  void add(const fs::path& folder) {
    if (std::ranges::count(folders, folder) == 0) folders.push_back(folder);
  }

  void add_wheels(const fs::path& packages) {
    if (std::ranges::count(package_folders, packages) != 0) return;
    package_folders.push_back(packages);
    if (is_there(packages / wheels)) add(packages / wheels);
    for (const char* wheel : older_wheels) {
      if (is_there(packages / wheel)) add(packages / wheel);
    }
  }

  /// A prefix may be a toolkit itself, as conda's is, or have NVIDIA's wheels.
  void add_prefix(const fs::path& prefix) {
    if (!prefix.is_absolute()) return;
    for (const fs::path& python : children(prefix / "lib", "python3")) {
      for (const char* packages : {"site-packages", "dist-packages"}) {
        add_wheels(python / packages);
      }
    }
    add(prefix);
  }

  /// CUDA_HOME or CUDA_PATH, if that variable names the only folder to search. Otherwise null.
  const char* chosen_by = nullptr;
  std::vector<fs::path> folders;
  /// Python's package folders, which may also hold wheels that are not part of the toolkit.
  std::vector<fs::path> package_folders;
  /// How many of `folders` are searched before the dynamic loader's own path.
  std::size_t before_loader = 1;
  /// Whether the wheels of the extra cu12 come first along Python's path, or beside Tenure's own
  /// wheel.
  bool has_extra_cu12 = false;
};

/// The driver's CUDA version, or zero if there is no driver. This does not initialise the driver.
int driver_version() {
  const std::string chosen = support::environment("TENURE_CUDA_DRIVER");
  void* driver = dlopen(chosen.empty() ? "libcuda.so.1" : chosen.c_str(), open_flags);
  decltype(&cuDriverGetVersion) get = nullptr;
  if (driver == nullptr || !support::find_symbol(driver, "cuDriverGetVersion", get)) return 0;
  int version = 0;
  return get(&version) == CUDA_SUCCESS ? version : 0;
}

std::vector<std::string> library_folders() {
  return {"lib64", "lib", for_target("lib"), "nvvm/lib64"};
}

/// The major CUDA version of a toolkit's folder: 12 or 13, or zero if the folder does not show it.
int major_of(const fs::path& root) {
  if (root.parent_path().filename() == "nvidia") return root.filename() == "cu13" ? 13 : 12;
  for (const int major : {13, 12}) {
    for (const std::string& folder : library_folders()) {
      if (is_there(root / folder / text("libnvrtc.so.{}", major))) return major;
    }
  }
  return 0;
}

std::string file_of(const Package& package, int major) {
  return text("{}.{}", package.file, package.version != 0 ? package.version : major);
}

/// Opens the first usable copy of the library, or returns null. For each copy that exists but fails
/// to open, appends the reason to `failures`.
void* open_in(const Roots& roots, const Package& package, int major, std::string& failures) {
  const std::string name = file_of(package, major);
  for (std::size_t i = 0; i < roots.folders.size(); ++i) {
    if (void* mapping = i == roots.before_loader ? dlopen(name.c_str(), open_flags) : nullptr)
      return mapping;
    const fs::path& root = roots.folders[i];
    if (const int found = package.version != 0 ? major_of(root) : 0; found != 0 && found != major)
      continue;
    for (const std::string& folder : library_folders()) {
      // In the wheel cuda_nvcc, the library's file name has no version.
      const fs::path file = root / folder / (root.filename() == "cuda_nvcc" ? package.file : name);
      if (!is_there(file)) continue;
      if (void* mapping = dlopen(file.c_str(), open_flags)) return mapping;
      failures += text("\n  {}", dlerror());
    }
  }
  return nullptr;
}

/// The arguments of `pip install` that provide a package.
std::string_view wheels_of(const Package& package, int major) {
  if (major != 12) return package.pip;
  const std::string_view file = package.file;
  if (file == "libnvvm.so") return "nvidia-cuda-nvcc-cu12";
  if (file == "libnvJitLink.so") return "nvidia-nvjitlink-cu12";
  return "nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12 nvidia-cuda-cccl-cu12 "
         "nvidia-cuda-nvcc-cu12";
}

void* open_library(const Package& package) {
  const Roots roots;
  std::string failures;
  // A driver for CUDA 12 cannot load the code of 13.
  const int first = roots.has_extra_cu12 || driver_version() / 1000 == 12 ? 12 : 13;
  for (const int major : {first, first == 12 ? 13 : 12}) {
    if (void* mapping = open_in(roots, package, major, failures)) return mapping;
  }
  std::string looked;
  for (std::size_t i = 0; i < roots.folders.size(); ++i) {
    if (i == roots.before_loader) looked += ", the loader's path";
    looked += (i == 0 ? "" : ", ") + roots.folders[i].string();
  }
  throw Unavailable(
      text("open {}: no usable {} was found. Looked in {}{}. Install the CUDA 13 or 12 toolkit, "
           "`pip install "
           "{}` or `conda install {}`{}",
           package.title, file_of(package, first), looked,
           roots.chosen_by != nullptr
               ? text(" and nowhere else, because {} is set; correct or unset it", roots.chosen_by)
               : "; CUDA_HOME can name another folder",
           wheels_of(package, first), package.conda, failures));
}

}  // namespace

SharedLibrary::SharedLibrary(const Package& package) : mapping_(open_library(package)) {
  const link_map* map = nullptr;
  dlinfo(mapping_, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  std::error_code ignored;
  path_ = fs::weakly_canonical(map->l_name, ignored);
  Dl_info plugin{};
  dladdr(&here, &plugin);
  identity_ = identity_of(path_) + identity_of(plugin.dli_fname);
}

void SharedLibrary::refuse_missing(const char* name) const {
  throw Unavailable(
      text("open {}: the library has no function {}; install the version from CUDA 12.4 or later",
           path_.string(), name));
}

fs::path SharedLibrary::find_folder(const std::vector<std::string>& folders,
                                    const char* file) const {
  // The library is in lib, nvvm/lib64 or targets/<machine>/lib.
  std::vector<fs::path> roots{path_.parent_path().parent_path()};
  if (roots[0].filename() == "nvvm") roots.push_back(roots[0].parent_path());
  const int major = major_of(roots.back());
  for (fs::path& other : Roots().folders) {
    if (const int found = major_of(other); major == 0 || found == 0 || found == major)
      roots.push_back(std::move(other));
  }
  for (const fs::path& root : roots) {
    for (const std::string& folder : folders) {
      std::error_code ignored;
      if (is_there(root / folder / file)) return fs::weakly_canonical(root / folder, ignored);
    }
  }
  return {};
}

std::vector<fs::path> copies_of(const char* wheel, const char* file) {
  const Roots roots(false);
  std::vector<fs::path> copies;
  for (const fs::path& packages : roots.package_folders) {
    copies.push_back(packages / wheel / "lib" / file);
  }
  for (const fs::path& prefix : roots.folders) copies.push_back(prefix / "lib" / file);
  std::erase_if(copies, [](const fs::path& copy) { return !is_there(copy); });
  return copies;
}

std::string advice_for_newer_code(const SharedLibrary& linker, unsigned major, unsigned minor) {
  const bool older = major == 12;
  std::string advice = text(
      "The code is from a newer CUDA than nvJitLink {0}.{1}, which is {2}. Install compilers of "
      "that version, `pip install '{3}=={0}.{1}.*' '{4}=={0}.{1}.*'`, and compile the code again. "
      "Or, unless a package such as PyTorch pins the linker, `pip install --upgrade {5}`.",
      major, minor, linker.path().string(), older ? "nvidia-cuda-nvcc-cu12" : "nvidia-nvvm",
      older ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc",
      older ? "nvidia-nvjitlink-cu12" : "nvidia-nvjitlink");
  if (const char* variable = Roots().chosen_by)
    advice += text(" Wheels are found only if {} is not set.", variable);
  return advice;
}

std::string for_target(const char* folder) {
#ifdef __aarch64__
  return text("targets/sbsa-linux/{}", folder);
#else
  return text("targets/x86_64-linux/{}", folder);
#endif
}

std::string identity_of(const fs::path& file) {
  struct stat status{};
  stat(file.c_str(), &status);
  std::error_code ignored;
  return text("{} {} {}.{}\n", fs::weakly_canonical(file, ignored).string(), status.st_size,
              status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

std::vector<const char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& string : strings) pointers.push_back(string.c_str());
  return pointers;
}

}  // namespace tenure::toolkit
