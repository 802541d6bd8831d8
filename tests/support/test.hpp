/// What every test uses. Include it after other libraries' headers: GCC wants those before imports.
#pragma once

#include "tests/support/libraries.hpp"

import tenure;

namespace tenure::test {

/// The folder of the test programs, which also holds what they load.
std::filesystem::path test_folder();

/// Polls for up to 20 seconds.
bool eventually(const std::function<bool()>& condition);

/// Gives a wrong release every chance to happen.
void settle();

testing::AssertionResult mentions(const std::string& message,
                                  std::initializer_list<std::string_view> words);

/// Succeeds if `action` throws an `Expected` whose message has all the `words`.
template <class Expected = UsageError, class Action>
testing::AssertionResult refuses(const Action& action,
                                 std::initializer_list<std::string_view> words) {
  try {
    (void)action();
  } catch (const Expected& error) {
    return mentions(error.what(), words);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// Counts the releases of an owner.
class Probe {
 public:
  /// Creates an owner whose release this probe counts.
  [[nodiscard]] Handle make(OwnOptions options = {}) const;

  /// Counts the release of `handle`'s owner, and passes the handle on.
  template <class T>
  T watch(T handle) const {
    handle.keep_alive(make());
    return handle;
  }

  void count() const { ++*count_; }
  [[nodiscard]] int releases() const { return *count_; }
  /// Whether the owner is still unreleased after `settle`.
  [[nodiscard]] bool held() const;
  /// Whether the owner is released exactly once, now or soon, with no help from this thread.
  [[nodiscard]] bool released() const;

 private:
  std::shared_ptr<std::atomic<int>> count_ = std::make_shared<std::atomic<int>>(0);
};

/// Fails a test that leaves an owner behind, or an error that it did not take.
class Test : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// Returns the messages that have reached the error handler, and clears them.
  std::vector<std::string> take_errors();
  /// The owners made in this test, other than those that plugins keep.
  [[nodiscard]] std::vector<LiveOwner> live() const;

 private:
  std::uint64_t last_id_before_ = 0;
  std::mutex mutex_;
  std::vector<std::string> errors_;
};

}  // namespace tenure::test
