/// leaky [ask] [leak]: ends with a static handle, unfinished work and, if told to, a lost handle.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <functional>
#include <span>
#include <string_view>
#include <thread>

import tenure;

namespace {

tenure::Buffer kept_to_the_end;
const tenure::Handle* volatile lost = nullptr;  // Reachable, so LeakSanitizer has no complaint.

}  // namespace

int main(int argc, char** argv) {
  const auto given = [&](std::string_view word) {
    return std::ranges::count(std::span(argv, argc), word) != 0;
  };
  if (given("ask")) tenure::report_leaks_at_exit();
  const tenure::Stream stream = tenure::Device::host().create_stream();
  kept_to_the_end = stream.allocate(100);
  if (given("leak")) {
    const tenure::Buffer weights = stream.allocate(4096);
    weights.set_label("weights");
    lost = new tenure::Group{weights};
  }
  // So that the exit neither waits for this call nor names it.
  setenv("TENURE_EXIT_SECONDS", "0", 1);
  tenure::set_error_handler([](const std::exception&) {});
  stream.call([] { std::this_thread::sleep_for(std::chrono::seconds(60)); },
              {.retain = stream.allocate(7)});
}
