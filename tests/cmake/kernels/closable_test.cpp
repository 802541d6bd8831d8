/// Kernels that nvcc has linked into a shared object.
#include <dlfcn.h>
#include <tenure/tenure.h>

#include <filesystem>
#include <tenure/cu/library_support.hpp>

#include "modules/support/scratch.hpp"
// Last, because it imports.
#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

std::filesystem::path built_object() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "libclosable.so";
}

/// Opens the object, calls one of its functions, and closes it again.
template <class... Values>
int call_in(const std::filesystem::path& path, const char* name, Values... values) {
  const std::unique_ptr<void, int (*)(void*)> object(dlopen(path.c_str(), RTLD_NOW), dlclose);
  if (!object) throw std::runtime_error("cannot open " + path.string());
  return reinterpret_cast<int (*)(Values...)>(dlsym(object.get(), name))(values...);
}

bool is_loaded(const std::filesystem::path& path) {
  void* object = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (object != nullptr) dlclose(object);
  return object != nullptr;
}

TEST(ASharedObject, ThatUsesTheWrapperUnloadsWhenItIsClosed) {
  void* object = dlopen(built_object().c_str(), RTLD_NOW);
  ASSERT_NE(object, nullptr);
  dlclose(object);
  EXPECT_FALSE(is_loaded(built_object()));
}

using LinkedKernels = CudaTest;

TEST_F(LinkedKernels, LaunchFromEachObjectThatIsOpenedWhereAnotherWas) {
  support::ScratchFolder folder;
  for (int turn = 0; turn < 4; ++turn) {
    const std::filesystem::path copy = folder.path() / text("copy{}.so", turn);
    copy_file(built_object(), copy);
    EXPECT_EQ(call_in(copy, "echo", turn), turn);
    EXPECT_FALSE(is_loaded(copy));
  }
  // The next look-up releases the kernels of the objects that have been closed.
  tenure_handle none = nullptr;
  EXPECT_EQ(tenure_linked_find(this, 0, &none), TENURE_OK);
  EXPECT_EQ(std::ranges::count(snapshot(), "linked symbol", &LiveOwner::kind), 0);
}

TEST_F(LinkedKernels, AreOrderedByTheirVariables) {
  EXPECT_EQ(call_in(built_object(), "read_across_streams"), 1);
}

TEST_F(LinkedKernels, DoNotStartEarlyWithoutAWait) {
  EXPECT_EQ(call_in(built_object(), "read_without_a_wait"), 1);
}

}  // namespace
}  // namespace tenure::test
