#include "tests/support/test.hpp"

namespace tenure::test {

using namespace std::chrono_literals;

std::filesystem::path test_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

void settle() {
  collect();
  std::this_thread::sleep_for(3ms);
  collect();
}

testing::AssertionResult mentions(const std::string& message,
                                  std::initializer_list<std::string_view> words) {
  for (const std::string_view word : words) {
    if (message.find(word) == std::string::npos) {
      return testing::AssertionFailure() << "no '" << word << "' in: " << message;
    }
  }
  return testing::AssertionSuccess();
}

Handle Probe::make(OwnOptions options) const {
  return own(count_, [](const auto& count) { ++*count; }, std::move(options));
}

bool Probe::held() const {
  settle();
  return releases() == 0;
}

bool Probe::released() const {
  return eventually([this] { return releases() > 0; }) && releases() == 1;
}

void Test::SetUp() {
  track_owners(true);
  const Handle marker = own(0);
  last_id_before_ = snapshot().back().id;
  set_error_handler([this](const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    errors_.emplace_back(error.what());
  });
}

void Test::TearDown() {
  const bool clean = eventually([this] {
    synchronize();
    return live().empty();
  });
  if (!clean) {
    for (const LiveOwner& owner : live()) ADD_FAILURE() << "still alive: " << owner.kind;
  }
  EXPECT_EQ(pending_bytes(), 0U);
  set_error_handler({});
  for (const std::string& error : take_errors()) ADD_FAILURE() << "reported: " << error;
}

std::vector<std::string> Test::take_errors() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(errors_, {});
}

std::vector<LiveOwner> Test::live() const {
  std::vector<LiveOwner> owners = snapshot();
  std::erase_if(owners, [&](const LiveOwner& owner) {
    return owner.id <= last_id_before_ || owner.hold == Hold::plugin;
  });
  return owners;
}

}  // namespace tenure::test
