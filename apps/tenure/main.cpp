#include <algorithm>
#include <array>
#include <cstdio>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "apps/tenure/commands.hpp"
#include "modules/support/text.hpp"

import tenure;

namespace {

struct Command {
  std::string_view name;
  /// The first line is a summary.
  std::string_view help;
  int (*run)(cli::Words);
};

constexpr std::array commands{
    Command{"compile", "compile and link device code", cli::compile},
    Command{"cache", R"(info or clear: describe or empty the cache of compiled code
  tenure cache info    show its state, folder and size, or why it is unusable
  tenure cache clear   remove every entry
TENURE_CACHE_DIR chooses the folder, and TENURE_CACHE=0 turns the cache off.)",
            cli::cache},
    Command{"doctor", R"(check the installation, and give the fixes
Checks the plugins, the three compilers, the driver and the compile cache, and
compiles and runs a kernel on each GPU. Each finding is ok, a warning or a PROBLEM.
The last two come with a fix. The exit status is 1 if there is a PROBLEM.
These are problems:
  - a plugin fails to load, NVRTC is missing, or a GPU cannot run a kernel
  - there is no driver for CUDA 12.4 or later
  - NVRTC or nvJitLink has a newer major version than the driver
  - nvJitLink is older than NVRTC
These are warnings:
  - NVRTC or nvJitLink has a newer minor version than the driver, which can then
    load its cubins but not its PTX
  - NVVM or nvJitLink is missing, or the cache's folder cannot be used)",
            cli::doctor},
    Command{"plugins", "list each plugin with its path and, if it is unusable, the reason",
            cli::plugins},
};

void print_usage(std::FILE* to) {
  std::string usage = "usage: tenure COMMAND | --help | --version\n\n";
  for (const Command& command : commands)
    usage += text("  {:9} {}\n", command.name, command.help.substr(0, command.help.find('\n')));
  usage += "\nFor more about a command, run tenure COMMAND --help.\n";
  std::fputs(usage.c_str(), to);
}

int run(cli::Words words) {
  if (words.empty()) {
    print_usage(stderr);
    return 2;
  }
  if (words[0] == "--help" || words[0] == "-h" || words[0] == "help") {
    print_usage(stdout);
    return 0;
  }
  if (words[0] == "--version") {
    std::puts(text("tenure {}", tenure::version()).c_str());
    return 0;
  }
  const auto* command = std::ranges::find(commands, words[0], &Command::name);
  if (command == commands.end()) throw cli::BadUsage(text("unknown command '{}'", words[0]));
  // `compile` prints its own help.
  if (command->run != cli::compile && words.size() == 2 &&
      (words[1] == "--help" || words[1] == "-h")) {
    std::puts(text("tenure {}: {}", command->name, command->help).c_str());
    return 0;
  }
  return command->run(words.subspan(1));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(std::vector<std::string_view>(argv + 1, argv + argc));
  } catch (const cli::BadUsage& error) {
    std::fprintf(stderr, "tenure: %s; see tenure --help\n", error.what());
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tenure: %s\n", error.what());
    return 1;
  }
}
