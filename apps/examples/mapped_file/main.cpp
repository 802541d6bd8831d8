/// Loads the plugin, queues a copy from a mapped file, and unloads the plugin before the copy runs.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <future>
#include <iterator>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "mapped_file.hpp"

namespace {

namespace fs = std::filesystem;

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

bool is_mapped(const fs::path& file) {
  std::ifstream maps("/proc/self/maps");
  return std::string(std::istreambuf_iterator<char>(maps), {}).find(file.filename()) !=
         std::string::npos;
}

/// Creates a temporary file of the floats 0 to 11. The file is removed when its handle is released.
tenure::Owned<fs::path> sample_file() {
  std::string name = fs::temp_directory_path() / "tenure-sample-XXXXXX";
  const int file = mkstemp(name.data());
  require(file >= 0, "cannot create a temporary file");
  auto path = tenure::own(fs::path(name), [](const fs::path& made) { fs::remove(made); });
  std::array<float, 12> values{};
  std::iota(values.begin(), values.end(), 0.0F);
  const bool written = write(file, values.data(), sizeof values) == sizeof values;
  close(file);
  require(written, "cannot write the temporary file");
  return path;
}

template <class Error>
bool fails_to_map(const fs::path& path, tenure::DType dtype) {
  try {
    mapped_file::map(path, dtype);
  } catch (const Error& error) {
    std::printf("refused: %s\n", error.what());
    return true;
  }
  return false;
}

}  // namespace

int main() try {
  using tenure::dtype::float32;
  tenure::track_owners(true);
  const fs::path plugin =
      fs::read_symlink("/proc/self/exe").parent_path() / "plugins/mapped_file.so";
  const std::string name = tenure::load_plugin(plugin.string());
  const tenure::Owned<fs::path> file = sample_file();
  require(fails_to_map<tenure::UsageError>(*file / "missing", float32), "mapped a missing file");

  // The stream blocks until `go` is set. So the copy has not yet run when the mapped tensor is
  // dropped and the plugin is unloaded.
  const tenure::Stream stream = tenure::Device::host().create_stream();
  const tenure::Tensor row = stream.empty({4}, float32);
  std::promise<void> go;
  stream.call([signal = go.get_future().share()] { signal.wait(); });
  stream.copy(row, mapped_file::map(*file, float32).reshape({3, 4}).select(0, 2));
  tenure::unload_plugin(name);
  tenure::collect();

  require(fails_to_map<tenure::Unavailable>(*file, float32), "the service is still offered");
  require(is_mapped(*file) && is_mapped(plugin), "the file or the plugin went too early");
  std::vector<tenure::LiveOwner> owners = tenure::snapshot();
  std::erase_if(owners, [](const auto& owner) { return owner.hold == tenure::Hold::plugin; });
  std::printf("\nwith the plugin unloaded: %s\n", tenure::to_text(owners).c_str());

  go.set_value();
  stream.synchronize();
  require(std::ranges::equal(row.values<float>(), std::array{8.0F, 9.0F, 10.0F, 11.0F}),
          "the copy is wrong");
  require(!is_mapped(*file) && !is_mapped(plugin), "the file or the plugin is still mapped");
  std::puts("the copy is right, and the file and the plugin have been unmapped");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "mapped_file: %s\n", error.what());
  return 1;
}
