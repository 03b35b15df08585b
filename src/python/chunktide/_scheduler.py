"""Learning-rate schedulers, and their state in checkpoints from any interface."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from . import _native, _optimizer


class ConfiguredScheduler(LRScheduler):
    """The schedule that the config names."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: _native.Schedule) -> None:
        self._schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[float | torch.Tensor]:
        initial_lrs = [float(lr) for lr in self.base_lrs]
        groups = _optimizer.get_hyperparameters(self.optimizer)
        scheduled = self._schedule.apply(self.last_epoch, initial_lrs, groups)
        for group, settings in zip(self.optimizer.param_groups, scheduled, strict=True):
            if "betas" in group:
                group["betas"] = (settings.beta1, settings.beta2)
        return [settings.lr for settings in scheduled]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "_schedule"}


def get_step_count(scheduler: LRScheduler) -> int | None:
    """Returns how many times a scheduler from PyTorch or DeepSpeed has been stepped."""
    if hasattr(scheduler, "last_batch_iteration"):
        return int(scheduler.last_batch_iteration) + 1
    return getattr(scheduler, "last_epoch", None)


def _advance_scheduler(scheduler: LRScheduler, step_count: int, update_count: int) -> None:
    """Steps `scheduler` up to `step_count`. One without a counter is at `update_count`."""
    if isinstance(scheduler, ConfiguredScheduler):
        scheduler.last_epoch = step_count - 1
    current_count = get_step_count(scheduler)
    current_count = update_count if current_count is None else current_count
    if current_count > step_count:
        raise RuntimeError(
            f"the checkpoint has no state for this {type(scheduler).__name__}, which cannot "
            f"go back from step {current_count} to {step_count}. Load it with a new scheduler"
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(current_count, step_count):
            scheduler.step()


def get_settings_state(
    optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None, weight_names: Mapping[int, str]
) -> dict[str, Any]:
    return {
        "groups": [{**group, "params": None} for group in optimizer.param_groups],
        "group_weights": [
            [weight_names.get(id(weight)) for weight in group["params"]]
            for group in optimizer.param_groups
        ],
        "scheduler": None if scheduler is None else scheduler.state_dict(),
        "scheduler_type": type(scheduler).__name__,
    }


def _get_saved_groups(
    checkpoint: _native.Checkpoint,
    state: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    weight_names: Mapping[int, str],
) -> list[dict[str, Any]] | None:
    """Returns the saved settings of each of `optimizer`'s groups, or None if the groups differ."""
    saved: list[dict[str, Any]] = state.get("groups") or [
        {} if group is None else _optimizer.to_param_group(group, _optimizer.get_spec(optimizer))
        for group in checkpoint.groups
    ]
    saved_indices = {
        name: index for index, names in enumerate(state.get("group_weights", [])) for name in names
    }
    if len(saved) == len(optimizer.param_groups) and all(
        saved_indices.get(weight_names.get(id(weight)), index) == index
        for index, group in enumerate(optimizer.param_groups)
        for weight in group["params"]
    ):
        return [{key: value for key, value in group.items() if key != "params"} for group in saved]
    if any(saved):
        warnings.warn(
            f"{checkpoint.path} has different parameter groups from this optimizer, which keeps "
            "its own hyperparameters",
            stacklevel=2,
        )
    return None


def restore_settings(
    checkpoint: _native.Checkpoint,
    state: Mapping[str, Any],
    optimizer: torch.optim.Optimizer,
    scheduler: LRScheduler | None,
    weight_names: Mapping[int, str],
    *,
    restore_groups: bool,
    update_count: int,
) -> None:
    """Restores `scheduler` with the lr that it had set, and optionally the groups' other settings.

    A scheduler whose state the checkpoint lacks is stepped to the checkpoint's step count.
    `update_count` is the number of scheduled updates before loading.
    """
    saved_groups = _get_saved_groups(checkpoint, state, optimizer, weight_names)
    scheduler_type = type(scheduler).__name__
    restore_lr = restore_groups
    if scheduler is None:
        pass
    elif (
        saved_groups is not None
        and state.get("scheduler") is not None
        and state.get("scheduler_type", scheduler_type) == scheduler_type
    ):
        scheduler.load_state_dict(state["scheduler"])
        if isinstance(scheduler, ConfiguredScheduler):
            scheduler.get_lr()  # Sets OneCycle's betas.
        restore_lr = True
    elif "metrics" not in inspect.signature(scheduler.step).parameters:
        progress = checkpoint.progress
        _advance_scheduler(scheduler, progress.updates - progress.schedule_start, update_count)
        restore_lr = False

    for group, saved in zip(optimizer.param_groups, saved_groups or [], strict=False):
        for key, value in saved.items():
            if restore_lr if key in ("lr", "initial_lr") else restore_groups:
                group[key] = value
