#include "base/launcher_environment.h"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/checksum.h"
#include "base/status.h"

namespace chunktide {
namespace {

std::string GetVariable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::StatusOr<int> ParseVariable(const char* name, int min, int max) {
  int value = 0;
  if (absl::SimpleAtoi(GetVariable(name), &value) && value >= min && value <= max) return value;
  return MakeInputError("the environment variable ", name, " is \"",
                        absl::CEscape(GetVariable(name)), "\", but must be from ", min, " to ",
                        max);
}

// Returns the first host name in a Slurm node list such as "gpu[03-05,09],login".
std::string GetFirstHost(const std::string& list) {
  std::string host;
  for (size_t index = 0; index < list.size() && list[index] != ','; ++index) {
    if (list[index] != '[') {
      host += list[index];
      continue;
    }
    host += list.substr(index + 1, list.find_first_of(",-]", index) - index - 1);
    index = std::min(list.find(']', index), list.size());
  }
  return host;
}

// `srun -n 8 --pty bash` is a step of 8 tasks, but a command typed there runs only in task 0. An
// srun within that shell inherits SLURM_PTY_PORT, so check the task's command line too.
bool IsInSlurmShell() {
  if (GetVariable("SLURM_PTY_PORT").empty() || GetVariable("SLURM_PROCID") != "0") return false;
  const std::string task_pid = GetVariable("SLURM_TASK_PID");
  if (task_pid == std::to_string(getpid())) return false;
  std::ifstream command_line("/proc/" + task_pid + "/cmdline");
  std::string argument;
  // An interactive shell has only options after its name.
  for (int index = 0; !task_pid.empty() && std::getline(command_line, argument, '\0'); ++index) {
    if (index > 0 && !argument.starts_with('-')) return false;
  }
  return true;
}

struct LauncherVariables {
  const char* world_size;
  const char* rank;
  const char* local_rank;
  std::array<const char*, 2> job_id;  // Their values are concatenated.
};

// sbatch also sets Slurm's job variables, but only srun sets the SLURM_STEP_* variables.
constexpr std::array kLaunchers = std::to_array<LauncherVariables>({
    {"WORLD_SIZE", "RANK", "LOCAL_RANK", {"", ""}},
    {"OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     {"PMIX_NAMESPACE", ""}},
    {"PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", {"SLURM_JOB_ID", ""}},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
});

// Below Linux's ephemeral ports.
constexpr int kFirstJobPort = 15000;
constexpr int kJobPortCount = 14000;

}  // namespace

absl::StatusOr<LauncherEnvironment> LauncherEnvironment::Read() {
  LauncherEnvironment launcher;
  for (const auto& [size, rank, local_rank, job_id] : kLaunchers) {
    if (GetVariable(size).empty()) continue;
    if (std::string_view(size).starts_with("SLURM") && IsInSlurmShell()) continue;
    CT_ASSIGN_OR_RETURN(launcher.world_size, ParseVariable(size, 1, 1 << 20));
    if (launcher.world_size == 1) return launcher;
    CT_ASSIGN_OR_RETURN(launcher.rank, ParseVariable(rank, 0, launcher.world_size - 1));
    if (const absl::StatusOr<int> value = ParseVariable(local_rank, 0, launcher.rank); value.ok()) {
      launcher.local_rank = *value;
    }
    if (!GetVariable(job_id[0]).empty()) {
      launcher.job_id = absl::StrCat(GetVariable(job_id[0]), ".", GetVariable(job_id[1]));
      launcher.port =
          kFirstJobPort + static_cast<int>(ComputeCrc32c(launcher.job_id) % kJobPortCount);
    }
    break;
  }
  if (launcher.world_size == 1) return launcher;

  for (const std::string& host :
       {GetFirstHost(GetVariable("SLURM_STEP_NODELIST")), GetVariable("MASTER_ADDR")}) {
    if (!host.empty()) launcher.host = host;
  }
  if (!GetVariable("MASTER_PORT").empty()) {
    CT_ASSIGN_OR_RETURN(launcher.port, ParseVariable("MASTER_PORT", 1, 65535));
  }
  launcher.launcher_hosts_store = GetVariable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return launcher;
}

}  // namespace chunktide
