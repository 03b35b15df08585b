"""The engine's save_checkpoint and load_checkpoint, whose arguments have DeepSpeed's meanings."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from . import _checkpoint, _export, _model_identity, _native, _scheduler


class CheckpointMixin:
    """A base of Engine, which sets these attributes."""

    module: torch.nn.Module
    optimizer: torch.optim.Optimizer
    lr_scheduler: LRScheduler | None
    global_rank: int
    _config: _native.Config
    _native: _native.Engine
    _retained_gradients: list[tuple[torch.Tensor, torch.Tensor]]
    _weight_names: dict[int, str]  # By id, as they were when the engine was created.

    def _sync_hyperparameters(self) -> None:
        raise NotImplementedError

    def _is_trained(self, weight: torch.Tensor) -> bool:
        return weight.requires_grad or (
            id(weight) in self._weight_names and self._native.get_update_count(weight) > 0
        )

    def _record_schedule_start(self) -> None:
        """Stores the scheduler's step count in the step counters, which C++ and the CLI load."""
        scheduler = self.lr_scheduler
        step_count = None if scheduler is None else _scheduler.get_step_count(scheduler)
        if step_count is not None:
            progress = self._native.get_progress()
            progress.schedule_start = max(progress.updates - max(step_count, 0), 0)
            self._native.set_progress(progress)

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        keep: int = 0,
    ) -> bool:
        """As DeepSpeed's. All ranks must call it. If `keep` > 0, deletes all but that many."""
        if not save_dir:
            raise ValueError(f"save_dir must be a non-empty path, not {save_dir!r}")
        self._sync_hyperparameters()
        buffers = _checkpoint.get_saved_buffers(self.module)
        layout = _export.get_layout(self.module, self._is_trained)
        state = {
            "client": dict(client_state or {}),
            **_scheduler.get_settings_state(self.optimizer, self.lr_scheduler, self._weight_names),
            **_checkpoint.get_random_state(self.global_rank),
            **_checkpoint.get_extra_state(self.module),
        }
        caller_state = (
            _checkpoint.serialize_state(state)
            | _export.get_model_files(self.module)
            | _export.serialize_layout(layout, self._weight_names, buffers)
        )
        name = f"global_step{self._native.get_progress().steps}" if tag is None else str(tag)
        excluded_names = self._get_frozen_names(layout) if exclude_frozen_parameters else []
        options = _native.SaveOptions(name, keep, caller_state, save_latest, excluded_names)
        self._native.set_saved_buffers(buffers)
        self._native.save(save_dir, options)
        return True

    def _get_frozen_names(self, layout: _export.Layout) -> list[str]:
        """Omits the frozen weights that are part of an adapter."""
        adapter_ids = layout.get_tensor_ids() if layout.library == "peft" else set()
        return [
            self._weight_names[id(weight)]
            for weight in self.module.parameters()
            if id(weight) in self._weight_names
            and id(weight) not in adapter_ids
            and not self._is_trained(weight)
        ]

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """As DeepSpeed's. Returns (path, client_state), or (None, None) without a checkpoint."""
        name = _checkpoint.find_latest_name(load_dir) if tag is None else str(tag)
        if name is None:
            _checkpoint.report_no_checkpoint(load_dir)
            return None, None
        weights_only = load_module_only or not load_optimizer_states
        compresses_momentum = self._config.optimizer_spec.compresses_momentum
        if compresses_momentum and weights_only and not load_module_only:
            raise ValueError(
                "with load_optimizer_states=False, OneBitAdam would freeze a variance of zero. "
                "Pass load_module_only=True"
            )

        # These checks run before any state is modified.
        stored = _native.read_checkpoint(load_dir, name)
        state = _checkpoint.deserialize_state(stored)
        if load_module_strict:
            _checkpoint.check_extra_state(stored.path, state, self.module)
            model_files = _export.get_model_files(self.module)
            _model_identity.check_model_config(stored, model_files, weights_only)

        previous = self._native.get_progress()
        options = _native.LoadOptions(name, weights_only, load_module_strict)
        self._native.set_saved_buffers(_checkpoint.get_saved_buffers(self.module))
        loaded = self._native.load(load_dir, options)
        self._retained_gradients.clear()
        state = _checkpoint.deserialize_state(loaded)
        _checkpoint.restore_extra_state(state, self.module)
        if not load_module_only:
            if weights_only:
                loss_scale = self._native.get_progress().loss_scale
                steps, updates = loaded.progress.steps, loaded.progress.updates
                self._native.set_progress(_native.Progress(steps, updates, loss_scale))
            else:
                _checkpoint.restore_random_state(state, self.global_rank)
            _scheduler.restore_settings(
                loaded,
                state,
                self.optimizer,
                self.lr_scheduler if load_lr_scheduler_states else None,
                self._weight_names,
                restore_groups=not weights_only,
                update_count=previous.updates - previous.schedule_start,
            )
            self._record_schedule_start()
        return str(loaded.path), state.get("client", {})
