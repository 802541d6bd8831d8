#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "tests/support/producer.hpp"
// After the headers that include standard ones.
#include "tests/modules/plugin/fixture.hpp"

namespace tenure::test {
namespace {

namespace fs = std::filesystem;
using Plugins = Test;

std::string fixture_path(const std::string& name) {
  return test_folder() / "fixtures" / (name + ".so");
}

bool is_mapped(const std::string& path) {
  void* mapping = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (mapping != nullptr) dlclose(mapping);
  return mapping != nullptr;
}

PluginInfo listed(const std::string& name) {
  const std::vector<PluginInfo> all = plugins();
  const auto found = std::ranges::find(all, name, &PluginInfo::name);
  return found != all.end() ? *found : PluginInfo{};
}

backend::Lease<fixture::Maker> maker() {
  static constinit backend::ServiceLookup lookup("fixture.maker");
  return lookup.get<fixture::Maker>();
}

/// Runs `check` in a new process, which has loaded nothing yet.
#define EXPECT_IN_FRESH_PROCESS(check) \
  EXPECT_EXIT(((check)(), _exit(HasFailure() ? 1 : 0)), testing::ExitedWithCode(0), "")

TEST_F(Plugins, TheBuiltInOnesAreFoundWithNoSetUp) {
  for (const char* name : {"host", "cuda", "dlpack", "graph", "nvrtc"}) {
    EXPECT_TRUE(fs::exists(listed(name).path)) << name;
  }
  EXPECT_EQ(listed("host").problem, "");
  EXPECT_EQ(listed("host").services, std::vector<std::string>{"device.host"});
}

TEST_F(Plugins, CodeStaysMappedUntilItsLastObjectHasGone) {
  const std::string path = fixture_path("good");
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(load_plugin(path), "fixture");
    EXPECT_EQ(load_plugin(path), "fixture");
    int releases = 0;
    Handle thing = maker()->make(releases);
    unload_plugin("fixture");
    EXPECT_TRUE(refuses<Unavailable>(maker, {"'fixture.maker'"}));
    EXPECT_TRUE(is_mapped(path));
    thing = {};
    EXPECT_EQ(releases, 1);
    EXPECT_FALSE(is_mapped(path));
  }
}

TEST_F(Plugins, AnExportedTensorsDeleterKeepsThePluginMapped) {
  const Producer producer;
  const std::string path = listed("dlpack").path;
  DLManagedTensorVersioned* exported = to_dlpack(from_dlpack(producer.give_counting({3})));
  unload_plugin("dlpack");
  EXPECT_TRUE(is_mapped(path));
  EXPECT_EQ(static_cast<const int*>(exported->dl_tensor.data)[2], 2);
  EXPECT_EQ(producer.deleter.releases(), 0);
  exported->deleter(exported);
  EXPECT_EQ(producer.deleter.releases(), 1);
  EXPECT_FALSE(is_mapped(path));

  EXPECT_TRUE(
      refuses<Unavailable>([&] { return from_dlpack(producer.give_counting({3})); }, {"dlpack"}));
  EXPECT_EQ(producer.deleter.releases(), 2);
  load_plugin("dlpack");
}

TEST_F(Plugins, ABackEndCanBeUnloadedWithItsWorkInFlight) {
  const std::string path = listed("host").path;
  std::atomic<bool> go = false;
  std::atomic<bool> ran = false;
  Device::host().create_stream().call([&] {
    while (!go) std::this_thread::yield();
    ran = true;
  });
  unload_plugin("host");
  settle();
  EXPECT_TRUE(is_mapped(path));
  go = true;
  EXPECT_TRUE(eventually([&] { return !is_mapped(path); }));
  EXPECT_TRUE(ran);
  load_plugin("host");
}

TEST_F(Plugins, UnloadingRacesSafelyWithUse) {
  const std::string path = fixture_path("good");
  int made = 0;
  int releases = 0;
  std::jthread user([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      try {
        const Handle thing = maker()->make(releases);
        ++made;
      } catch (const Unavailable&) {
        std::this_thread::yield();
      }
    }
  });
  for (int i = 0; i < 100; ++i) {
    load_plugin(path);
    std::this_thread::yield();
    unload_plugin("fixture");
  }
  user = {};
  EXPECT_EQ(releases, made);
}

TEST_F(Plugins, ABadFileIsNamedWithTheCause) {
  const auto refused = [](const std::string& path, std::string_view cause) {
    return refuses<PluginError>([&] { return load_plugin(path); },
                                {fs::path(path).filename().native(), cause});
  };
  const fs::path prose = fs::temp_directory_path() / text("tenure-prose-{}.so", getpid());
  std::ofstream(prose) << std::string(200, 'x');
  EXPECT_TRUE(refused(prose, "cannot be loaded"));
  fs::remove(prose);
  EXPECT_TRUE(refused(fixture_path("missing"), "no such file"));
  EXPECT_TRUE(refused("missing", "there is no missing.so in /"));
  EXPECT_TRUE(refused(fixture_path("no_entry_point"), "not a plugin"));
  EXPECT_TRUE(refused(fixture_path("other_abi"), "ABI 9999"));
  EXPECT_FALSE(is_mapped(fixture_path("other_abi")));
  EXPECT_TRUE(refuses([] { unload_plugin("fixture"); }, {"no plugin of that name"}));
}

TEST_F(Plugins, OneThatFailsHalfWayLeavesNothingRegistered) {
  const std::string path = fixture_path("half_way");
  EXPECT_TRUE(refuses<PluginError>([&] { return load_plugin(path); }, {"half_way.so", "licence"}));
  EXPECT_TRUE(refuses<Unavailable>(
      [] { return backend::ServiceLookup("fixture.first").get<fixture::Maker>(); },
      {"fixture.first"}));
  EXPECT_TRUE(refuses([] { return own(0).native<void*>("fixture.half"); }, {"unknown kind"}));
  EXPECT_EQ(listed("fixture").path, "");
  EXPECT_FALSE(is_mapped(path));
}

TEST_F(Plugins, ThePathVariableAddsFoldersButNeverTheWorkingDirectory) {
  const auto not_searched = [] {
    fs::current_path(test_folder() / "fixtures");
    setenv("TENURE_PLUGIN_PATH", ":.:", 1);
    EXPECT_EQ(listed("fixture").path, "");
    EXPECT_THROW(load_plugin("good"), PluginError);
    EXPECT_TRUE(mentions(plugins().front().problem, {"'.'", "absolute"}));
  };
  const auto searched = [] {
    setenv("TENURE_PLUGIN_PATH", (test_folder() / "fixtures").c_str(), 1);
    EXPECT_EQ(listed("fixture").path, fixture_path("good"));
    EXPECT_TRUE(mentions(listed("other_abi").problem, {"ABI 9999"}));
  };
  EXPECT_IN_FRESH_PROCESS(not_searched);
  EXPECT_IN_FRESH_PROCESS(searched);
}

TEST_F(Plugins, WithNoDriverAllElseWorksAndTheErrorSaysWhatToInstall) {
  const auto check = [] {
    setenv("TENURE_CUDA_DRIVER", "/nowhere/libcuda.so.1", 1);
    EXPECT_EQ(Device::cuda_count(), 0);
    EXPECT_TRUE(
        refuses<Unavailable>([] { return Device::cuda(); },
                             {"/nowhere/libcuda.so.1", "Looked", "Install the NVIDIA driver"}));
    EXPECT_TRUE(mentions(listed("cuda").problem, {"Install"}));
    const Stream stream = Device::host().create_stream();
    const Buffer buffer = stream.allocate(sizeof(int));
    stream.fill(buffer, 7);
    stream.synchronize();
    EXPECT_EQ(buffer.values<int>()[0], 7);
  };
  EXPECT_IN_FRESH_PROCESS(check);
}

}  // namespace
}  // namespace tenure::test
