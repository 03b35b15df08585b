import argparse
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT
from torch.utils.data import DataLoader, Dataset

from ._config import ConfigSource, allows_casting_fp32_modules, load_config
from ._distributed import get_launcher_local_rank, init_distributed
from ._engine import Engine
from ._optimizer import ConfiguredOptimizer
from ._precision import check_fp32_modules
from ._scheduler import ConfiguredScheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds DeepSpeed's flags, which `initialize` reads from `args`."""
    parser.add_argument("--deepspeed", action="store_true")
    parser.add_argument("--deepspeed_config", help="the config file")
    return parser


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: Optimizer | Callable[[ParamsT], Optimizer] | None = None,
    model_parameters: ParamsT | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
    *,
    mpu: None = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigSource | None = None,
    config_params: ConfigSource | None = None,
    defaults: Mapping[str, Any] | None = None,
    process_group: torch.distributed.ProcessGroup | None = None,
) -> tuple[Engine, Optimizer, DataLoader[Any] | None, LRScheduler | None]:
    """As `deepspeed.initialize`. `defaults`, by dotted key, fill in the config's "auto" values."""
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    source = next((source for source in sources if source is not None), None)
    if model is None or source is None:
        raise TypeError("initialize needs a model and a config")
    if mpu is not None:
        raise ValueError("chunktide does not support model parallelism, so mpu must be None")
    if process_group is None and dist_init_required is not False:
        init_distributed()
    engine_config = load_config(source, defaults, group=process_group)
    if not allows_casting_fp32_modules(source):
        check_fp32_modules(model, engine_config.dtype)

    parameters = model.parameters() if model_parameters is None else model_parameters
    if optimizer is None:
        optimizer = ConfiguredOptimizer(parameters, engine_config)
    elif not isinstance(optimizer, Optimizer):
        optimizer = optimizer(parameters)

    if callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif lr_scheduler is None and engine_config.schedule is not None:
        lr_scheduler = ConfiguredScheduler(optimizer, engine_config.schedule)

    engine = Engine(model, optimizer, lr_scheduler, engine_config, process_group)
    is_launched = engine.world_size > 1 or get_launcher_local_rank() is not None
    if is_launched and hasattr(args, "local_rank"):
        args.local_rank = engine.local_rank
    loader = None
    if training_data is not None:
        sampler: Any = torch.utils.data.DistributedSampler(
            training_data, engine.world_size, engine.global_rank
        )
        loader = DataLoader(
            training_data,
            engine_config.micro_batch_size,
            sampler=sampler,
            collate_fn=collate_fn,
            drop_last=engine_config.dataloader_drop_last,
        )
    return engine, optimizer, loader, lr_scheduler


def initialize_engine(
    model_func: torch.nn.Module | Callable[[], torch.nn.Module],
    local_rank: int,
    config: ConfigSource | None = None,
) -> tuple[Engine, Optimizer]:
    """As PatrickStar's. The config is always read in its format, and `optimizer.step()` updates."""
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    model = model_func if isinstance(model_func, torch.nn.Module) else model_func()
    engine, optimizer, *_ = initialize(
        model=model.train(), config=config or {}, defaults={"release_after_init": False}
    )
    return engine, optimizer
