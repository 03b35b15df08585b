import atexit
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from . import _native


def get_launcher_local_rank() -> int | None:
    """Returns None unless torchrun, mpirun or srun started this process."""
    names = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"]
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        names.append("SLURM_LOCALID")
    return next((int(os.environ[name]) for name in names if os.environ.get(name)), None)


def init_distributed(dist_backend: str | None = None, *_args: Any, **_kwargs: Any) -> None:
    """Under torchrun, initializes torch.distributed for the caller. The engine does not use it."""
    if dist.is_initialized() or os.environ.get("WORLD_SIZE", "1") == "1":
        return
    if torch.cuda.is_available():
        torch.cuda.set_device((get_launcher_local_rank() or 0) % torch.cuda.device_count())
    dist.init_process_group(dist_backend)


def get_process_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Returns `group` or the default group. With None, the engine reads the environment."""
    return dist.group.WORLD if group is None and dist.is_initialized() else group


def register_leave_at_exit(engine: _native.Engine) -> None:
    """At exit, takes part in collectives until all ranks exit, except after an uncaught exception.

    The callback also keeps `engine` alive. Garbage collection would otherwise destroy it at a
    different time on each rank.
    """
    atexit.register(lambda: engine.leave(not hasattr(sys, "last_value")))
