#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace chunktide {

// The environment variables that torchrun, mpirun or srun sets for this process. Without a
// launcher, `world_size` is 1.
struct LauncherEnvironment {
  static absl::StatusOr<LauncherEnvironment> Read();

  int rank = 0;
  int world_size = 1;
  std::optional<int> local_rank;  // The index among the ranks on this host.
  // The address of the rendezvous store.
  std::string host = "127.0.0.1";
  int port = 29500;
  bool launcher_hosts_store = false;  // If false, rank 0 hosts the store.
  // Distinguishes this job from other jobs on the same hosts. Empty if unknown.
  std::string job_id;
};

}  // namespace chunktide
