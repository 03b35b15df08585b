"""Saving and loading for chunktide's Trainer, through the engine and without full state copies."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_callback import ExportableState

from . import _checkpoint, _export, _native, _pretrained
from ._engine import Engine

_OPTIMIZER_FILE = "optimizer.pt"
_SCHEDULER_FILE = "scheduler.pt"
_STATE_FILE = "trainer_state.json"
_TRAINER_FILES = (_STATE_FILE, "training_args.bin")
# Saved as optimizer.pt, so that transformers' own Trainer fails instead of resetting the optimizer.
_OPTIMIZER_STUB = {"state": {}, "param_groups": [], "stored_by": "chunktide"}


def _map_optimizer_file(directory: Path) -> Any:
    return torch.load(directory / _OPTIMIZER_FILE, "cpu", weights_only=True, mmap=True)


def _has_engine_checkpoint(directory: Path) -> bool:
    """Returns False if transformers' own Trainer has since overwritten `directory`."""
    return _checkpoint.find_latest_name(directory) is not None and (
        not (directory / _OPTIMIZER_FILE).exists()
        or _map_optimizer_file(directory) == _OPTIMIZER_STUB
    )


class CheckpointingTrainer(transformers.Trainer):  # type: ignore[misc]
    """The base of chunktide.transformers.Trainer that implements its saving and loading."""

    engine: Engine | None = None
    # The checkpoint being resumed, if the CLI or an engine wrote it without a Trainer.
    _engine_checkpoint: Path | None = None
    # Taken at the end of training, on the ranks that save, if saving needs sharded masters.
    _snapshot: _pretrained.WeightSnapshot | None = None
    _snapshot_versions: list[int] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for callback in self.callback_handler.callbacks:
            # The engine cannot save before the update, so on_step_end handles the request.
            if hasattr(callback, "jit_manager"):
                callback.on_pre_optimizer_step = lambda *_args, **_kwargs: None

    def _is_model_managed(self) -> bool:
        engine = self.engine
        return engine is not None and engine.module is self.model and not engine._is_destroyed

    def _get_engine(self) -> Engine:
        if self.engine is None:
            raise RuntimeError("the Trainer has no training state before train() is called")
        return self.engine

    def _get_layout(self) -> _export.Layout:
        # PeftModel.save_pretrained puts every adapter but "default" into a subdirectory.
        is_wrapped = not isinstance(self.model, transformers.PreTrainedModel)
        is_trained = self._get_engine()._is_trained
        return _export.get_layout(self.model, is_trained, "default" if is_wrapped else None)

    def _get_weight_versions(self) -> list[int]:
        return [weight._version for weight in self.model.parameters()]

    def _get_sharded_masters(self) -> list[torch.Tensor]:
        """Returns the weights that can be read locally, but whose saved values cannot."""
        if self._get_engine().plan().stage not in (1, 2):
            return []
        saved_ids = self._get_layout().get_tensor_ids()
        return [
            weight
            for weight in self.model.parameters()
            if id(weight) in saved_ids and _native.get_export_dtype(weight) != weight.dtype
        ]

    def _snapshot_sharded_masters(self) -> None:
        """Lets rank 0 call save_model alone after training, as it may under DDP."""
        engine = self._get_engine()
        if not (weights := self._get_sharded_masters()):
            return
        if self.args.should_save:
            self._snapshot = _pretrained.WeightSnapshot(weights, self.args.output_dir)
        self._snapshot_versions = self._get_weight_versions()
        engine.barrier()

    def _discard_snapshot(self) -> None:
        self._snapshot = self._snapshot_versions = None

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if self._snapshot_versions != self._get_weight_versions():
            self._discard_snapshot()
        super().save_model(*args, **kwargs)
        if self._is_model_managed() and (
            self._get_engine().plan().stage == 3
            or (self._snapshot_versions is None and self._get_sharded_masters())
        ):
            self._get_engine().barrier()  # Peer ranks take part in rank 0's reads here.

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._is_model_managed() or state_dict is not None:
            super()._save(output_dir, state_dict)
            return
        if not self.args.should_save:
            return
        layout = self._get_layout()
        # transformers writes every file but the weights. peft needs the adapter's for that.
        state = {}
        if layout.library == "peft":
            adapter_ids = layout.get_tensor_ids()
            state = {
                name: _native.copy_to_cpu(tensor) if id(tensor) in adapter_ids else tensor
                for name, tensor in self.model.state_dict(keep_vars=True).items()
            }
        super()._save(output_dir, state)
        read = _native.copy_for_export if self._snapshot is None else self._snapshot.read
        directory = Path(output_dir or self.args.output_dir)
        _pretrained.write_weights(self.model, layout, directory, read)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        is_adapter = bool(getattr(self.model, "peft_config", None))
        self._get_engine().save_checkpoint(output_dir, exclude_frozen_parameters=is_adapter, keep=1)
        if self.args.should_save:
            torch.save(_OPTIMIZER_STUB, Path(output_dir, _OPTIMIZER_FILE))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER_FILE))

    @contextmanager
    def _open_resume_directory(self, path: Any) -> Iterator[Any]:
        """Yields a directory with a trainer_state.json for a checkpoint that no Trainer wrote."""
        is_path = path and path is not True
        is_foreign = is_path and not any(Path(path, name).exists() for name in _TRAINER_FILES)
        if not is_foreign or (name := _checkpoint.find_latest_name(path)) is None:
            yield path
            return
        checkpoint = _native.read_checkpoint(path, name)
        callbacks = [*self.callback_handler.callbacks, self.control]
        state = transformers.TrainerState(
            global_step=checkpoint.progress.steps,
            train_batch_size=self._train_batch_size,
            stateful_callbacks=[item for item in callbacks if isinstance(item, ExportableState)],
        )
        state.compute_steps(self.args, max(self.args.max_steps, 1))
        self._engine_checkpoint = checkpoint.path
        try:
            with tempfile.TemporaryDirectory() as directory:
                state.save_to_json(Path(directory, _STATE_FILE))
                yield directory
        finally:
            self._engine_checkpoint = None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """During train(), the weights load with the optimizer's state, once the engine exists."""
        if self.is_in_train:
            return
        if self.engine is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._load_weights(resume_from_checkpoint)

    def _load_weights(self, directory: str) -> None:
        if self.args.save_only_model or not _has_engine_checkpoint(Path(directory)):
            _pretrained.load_weights(self._get_engine(), self._get_layout(), Path(directory))
        else:
            self._get_engine().load_checkpoint(directory, load_module_only=True)

    def _load_best_model(self) -> None:
        self._get_engine().barrier()  # Rank 0 may still be writing it.
        self._load_weights(self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        directory = self._engine_checkpoint or Path(checkpoint)
        if _has_engine_checkpoint(directory):
            self._get_engine().load_checkpoint(directory)
        else:
            self._load_torch_checkpoint(directory)
        if self._engine_checkpoint is not None:
            self.state.compute_steps(self.args, self.state.max_steps)

    def _load_torch_checkpoint(self, directory: Path) -> None:
        """Loads a checkpoint whose optimizer state is in optimizer.pt, by mapping its files."""
        engine = self._get_engine()
        for name in (_OPTIMIZER_FILE, _SCHEDULER_FILE):
            if not (directory / name).exists():
                raise ValueError(
                    f"cannot resume from {directory}, which has no {name}. To train from its "
                    "weights with a new optimizer and schedule, load them with from_pretrained"
                )
        state = _map_optimizer_file(directory)
        if state == _OPTIMIZER_STUB:
            raise ValueError(
                f"cannot resume from {directory}: its global_step directory is missing"
            )
        if "progress" not in state:
            scale, hysteresis, clean_step_count = engine._native.get_progress().loss_scale
            if (directory / "scaler.pt").exists():
                scaler = torch.load(directory / "scaler.pt", weights_only=True)
                scale, clean_step_count = scaler["scale"], scaler["_growth_tracker"]
            step = self.state.global_step
            state["progress"] = (step, step, scale, hysteresis, clean_step_count)
        _pretrained.load_weights(engine, self._get_layout(), directory)
        self.optimizer.load_state_dict(state)
        scheduler_state = torch.load(directory / _SCHEDULER_FILE, weights_only=True)
        self.lr_scheduler.load_state_dict(scheduler_state)
        engine._record_schedule_start()

    def _load_scaler(self, checkpoint: str | None) -> None:
        """The loss scale is part of the engine's state."""
