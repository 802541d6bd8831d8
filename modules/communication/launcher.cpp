#include "modules/communication/launcher.hpp"

#include <sys/socket.h>

#include <array>
#include <charconv>
#include <optional>
#include <string_view>
#include <system_error>

#include "modules/support/paths.hpp"
#include "modules/support/text.hpp"

import tenure.core;

namespace tenure::launch {
namespace {

/// The names of one launcher's environment variables.
struct Launcher {
  /// The variable that identifies the launcher, since no other launcher sets it.
  const char* sign;
  const char* rank;
  const char* size;
  const char* local_rank;
  /// The variable for the number of ranks on this machine. Null if the launcher has none.
  const char* local_size;
  /// Variables that name the job. Their values are equal on all its ranks, and together unique to
  /// it.
  std::array<const char*, 2> names;
};

/// The innermost launcher comes first: srun may start mpirun's daemons, and either may start
/// torchrun.
constexpr std::array<Launcher, 5> launchers{{
    {"RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"TORCHELASTIC_RUN_ID", ""}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    {"MPI_LOCALRANKID",
     "PMI_RANK",
     "PMI_SIZE",
     "MPI_LOCALRANKID",
     "MPI_LOCALNRANKS",
     {"SLURM_JOB_ID", ""}},
    // A batch script has SLURM_PROCID too, though it is one process.
    {"SLURM_STEP_NUM_TASKS",
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_LOCALID",
     nullptr,
     {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
    // Plain PMI comes last, since srun may set these variables as well as its own.
    {"PMI_RANK", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", {"SLURM_JOB_ID", ""}},
}};

/// Returns an environment variable's value, without leading or trailing white space.
std::string variable(const char* name) {
  std::string value = support::environment(name);
  value.erase(value.find_last_not_of(" \t\r\n") + 1);
  return value.erase(0, value.find_first_not_of(" \t"));
}

std::optional<int> number(const char* name, int least, int most) {
  const std::string given = variable(name);
  if (given.empty()) return std::nullopt;
  int value = 0;
  const auto [end, error] = std::from_chars(given.data(), given.data() + given.size(), value);
  if (error == std::errc() && *end == '\0' && value >= least && value <= most) return value;
  throw UsageError(text("start a communicator: {} is '{}', but must be a number from {} to {}",
                        name, given, least, most));
}

int needed_number(const Launcher& launcher, const char* name, int least, int most) {
  if (const std::optional<int> value = number(name, least, most)) return *value;
  throw UsageError(text("start a communicator: {} is set, but {} is not; set both, or neither",
                        launcher.sign, name));
}

const Launcher* find_launcher() {
  for (const Launcher& launcher : launchers) {
    if (!variable(launcher.sign).empty()) return &launcher;
  }
  if (number("WORLD_SIZE", 1, most_ranks) > 1) {
    throw UsageError(
        "start a communicator: WORLD_SIZE is set, but RANK is not; set both, or neither");
  }
  return nullptr;
}

/// Returns the launcher that knows which machines the ranks are on. A wrapper script often sets
/// only RANK and WORLD_SIZE, from the variables of the launcher that started it.
const Launcher* placer_of(const Launcher* launcher) {
  for (const Launcher& each : launchers) {
    if (!variable(each.sign).empty() && !variable(each.local_rank).empty() &&
        variable(each.size) == variable(launcher->size)) {
      return &each;
    }
  }
  return launcher;
}

/// Returns the first name in a Slurm node list such as "gpu[03-05,09]-ib,big1".
std::string first_node(std::string_view list) {
  std::string name;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      name += list[at];
      continue;
    }
    name += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = list.find(']', at);
    if (at == std::string_view::npos) break;
  }
  return name;
}

/// Whether all the ranks are on this machine, if any launcher of this job says.
std::optional<bool> all_here(const Launcher& launcher, int size) {
  for (const Launcher& each : launchers) {
    if (variable(each.sign).empty() || variable(each.size) != variable(launcher.size)) continue;
    if (each.local_size == nullptr) {
      if (const auto nodes = number("SLURM_STEP_NUM_NODES", 1, most_ranks)) return *nodes == 1;
    } else if (const auto here = number(each.local_size, 1, most_ranks)) {
      return *here == size;
    }
  }
  return std::nullopt;
}

std::string host_of_rank_0(const Launcher& launcher, int size) {
  std::string host = variable("MASTER_ADDR");
  // The first of several machines may call itself localhost, so what the launcher says takes
  // precedence over the address.
  const bool is_loopback = host == "localhost" || host == "127.0.0.1" || host == "::1";
  if (all_here(launcher, size).value_or(is_loopback)) return {};
  if (host.empty() && launcher.local_size == nullptr) {
    host = first_node(variable("SLURM_STEP_NODELIST"));
  }
  if (host.empty()) host = first_node(variable("SLURM_JOB_NODELIST"));
  if (!host.empty()) return host;
  throw UsageError(
      "start a communicator: the ranks may be on several machines, and MASTER_ADDR is not set; set "
      "it on every rank to the name of rank 0's machine");
}

/// Returns the process id of MPICH's daemon, to identify the job. MPICH puts no job name in the
/// environment, but all the ranks on one machine talk to the same daemon.
int pid_of_daemon() {
  ucred peer{};
  socklen_t size = sizeof peer;
  getsockopt(number("PMI_FD", 0, 1 << 30).value_or(-1), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

/// FNV-1a. The hash must be equal on all ranks, however each was built.
std::uint64_t hash(std::string_view bytes) {
  std::uint64_t state = 0xcbf29ce484222325;
  for (const char byte : bytes) state = (state ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return state;
}

}  // namespace

Job this_job() {
  const Launcher* launcher = find_launcher();
  if (launcher == nullptr) return {};
  Job job{.size = needed_number(*launcher, launcher->size, 1, most_ranks)};
  job.rank = needed_number(*launcher, launcher->rank, 0, job.size - 1);
  if (job.size == 1) return job;
  launcher = placer_of(launcher);
  job.host = host_of_rank_0(*launcher, job.size);
  const std::optional<int> port = number("MASTER_PORT", 1, 65535);
  const bool by_daemon = job.host.empty() && std::string_view(launcher->rank) == "PMI_RANK";
  job.token =
      hash(text("{}/{}/{}/{}/{}", variable(launcher->names[0]), variable(launcher->names[1]),
                by_daemon ? pid_of_daemon() : 0, job.size, port.value_or(0)));
  // The default is below the range of ephemeral ports.
  job.port = port.value_or(20000 + static_cast<int>(job.token % 10000));
  return job;
}

int local_rank() {
  const Launcher* launcher = find_launcher();
  if (launcher == nullptr) return 0;
  return number(placer_of(launcher)->local_rank, 0, most_ranks - 1).value_or(0);
}

}  // namespace tenure::launch
