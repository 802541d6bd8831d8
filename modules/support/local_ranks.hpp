#pragma once

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace tenure::support {

/// A minimal launcher of ranks on one machine, for examples, benchmarks and tests. This process
/// becomes rank 0, and starts copies of itself as the other ranks. Create the launcher before NCCL
/// is first used, because NCCL reads its environment variables only once.
class LocalRanks {
 public:
  LocalRanks(int size, int gpus, std::vector<std::string> arguments) {
    std::string program = "/proc/self/exe";
    std::vector<char*> words{program.data()};
    for (std::string& argument : arguments) words.push_back(argument.data());
    words.push_back(nullptr);
    set("TORCHELASTIC_RUN_ID", getpid());
    set("WORLD_SIZE", size);
    set("LOCAL_WORLD_SIZE", size);
    if (gpus < size) {
      // NCCL refuses two ranks on one GPU, unless it takes them for two machines.
      setenv("NCCL_SOCKET_IFNAME", "lo", 1);
      set("NCCL_IB_DISABLE", 1);
    }
    for (int rank = size - 1; rank >= 0; --rank) {
      set("RANK", rank);
      set("LOCAL_RANK", rank % gpus);
      if (gpus < size) set("NCCL_HOSTID", rank);
      if (rank == 0) break;
      pid_t child = 0;
      if (const int error =
              posix_spawn(&child, words[0], nullptr, nullptr, words.data(), environ)) {
        kill_others();
        throw std::system_error(error, std::generic_category(), "start a rank");
      }
      others_.push_back(child);
    }
  }
  LocalRanks(const LocalRanks&) = delete;
  LocalRanks& operator=(const LocalRanks&) = delete;
  ~LocalRanks() {
    kill_others();
    for (const char* name : {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"})
      unsetenv(name);
  }

  /// Waits for the other ranks. Returns true if all have exited with status 0.
  bool wait() {
    bool well = true;
    for (const pid_t child : std::exchange(others_, {})) {
      int status = -1;
      waitpid(child, &status, 0);
      well &= status == 0;
    }
    return well;
  }

  void kill_others() {
    for (const pid_t child : others_) kill(child, SIGKILL);
    wait();
  }

 private:
  static void set(const char* name, int value) { setenv(name, std::to_string(value).c_str(), 1); }

  std::vector<pid_t> others_;
};

}  // namespace tenure::support
