"""transformers' Trainer, training through chunktide."""

import functools
from collections.abc import Callable
from typing import Any

import accelerate
import torch

from . import _native, _optimizer, _precision
from ._config import ConfigSource, allows_casting_fp32_modules, load_config
from ._engine import Engine
from ._optimizer import ConfiguredOptimizer
from ._scheduler import ConfiguredScheduler
from ._trainer_checkpoint import CheckpointingTrainer


class _Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Delegates placement, precision, clipping and the loss scale to the engine."""

    engine: Engine

    def prepare_model(self, model: torch.nn.Module, *_args: Any, **_kwargs: Any) -> torch.nn.Module:
        return model

    def prepare_optimizer(self, optimizer: Any, *_args: Any, **_kwargs: Any) -> Any:
        return optimizer

    def backward(self, loss: torch.Tensor, **_kwargs: Any) -> None:
        self.engine.backward(loss, scale_wrt_gas=False)

    def clip_grad_norm_(self, *_args: Any, **_kwargs: Any) -> float:
        return self.engine.pending_grad_norm()

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return not self.engine.was_step_applied()


def _run_mixed_precision(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return accelerate.utils.convert_to_fp32(_precision.run_forward(forward, *args, **kwargs))


def _compile_layers(model: torch.nn.Module, options: dict[str, Any]) -> None:
    """Compiles the items of the outermost ModuleLists, since a graph acquires all its weights."""
    pending = [model]
    layers: list[torch.nn.Module] = []
    while pending:
        module = pending.pop()
        (layers if isinstance(module, torch.nn.ModuleList) else pending).extend(module.children())
    for layer in layers or [model]:
        layer.compile(**options)


class Trainer(CheckpointingTrainer):
    """Takes the DeepSpeed config as `config`, instead of TrainingArguments' `deepspeed`.

    TrainingArguments supply the config's "auto" and absent values. An explicit value in the config
    takes precedence, except that the batch sizes must be equal.
    """

    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *args: Any, config: ConfigSource | None = None, **kwargs: Any) -> None:
        self._config_source = config or {}
        self._engine_settings: list[Any] = []  # The inputs that `engine` was created from.
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled or self.args.n_gpu > 1:
            raise ValueError(
                "chunktide takes one GPU for each process, and its config as Trainer(config=)"
            )

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        parallelism = self.accelerator.parallelism_config
        is_model_parallel = parallelism and parallelism.non_data_parallel_size > 1
        if self.args.fsdp or self.is_fsdp_enabled or is_model_parallel:
            raise ValueError(
                "chunktide supports neither fsdp nor model parallelism. To shard the model, set "
                "zero_optimization.stage in Trainer(config=)"
            )
        self.accelerator.__class__ = _Accelerator
        self.accelerator.native_amp = False
        self.accelerator.scaler = None

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Does nothing, since the engine places the weights within the device budget."""

    def _get_config_defaults(self, step_count: int, for_training: bool = True) -> dict[str, Any]:
        args = self.args
        bf16, fp16 = args.bf16, args.fp16
        if not for_training and (args.bf16_full_eval or args.fp16_full_eval):
            bf16, fp16 = args.bf16_full_eval, args.fp16_full_eval
        return {
            "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "gradient_clipping": args.max_grad_norm or 0,
            "optimizer.params.lr": args.learning_rate,
            "optimizer.params.betas": [args.adam_beta1, args.adam_beta2],
            "optimizer.params.eps": args.adam_epsilon,
            "optimizer.params.weight_decay": args.weight_decay,
            "scheduler.params.warmup_num_steps": args.get_warmup_steps(step_count),
            "scheduler.params.total_num_steps": step_count,
            "bf16.enabled": bool(bf16),
            "fp16.enabled": bool(fp16),
            "chunktide.use_cuda": args.device.type == "cuda",
        }

    def _load_config(self, step_count: int, for_training: bool = True) -> _native.Config:
        return load_config(self._config_source, self._get_config_defaults(step_count, for_training))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._discard_snapshot()
        with self._open_resume_directory(resume_from_checkpoint) as directory:
            output = super().train(directory, *args, **kwargs)
        engine = self._get_engine()
        # The engine's own check needs more steps. In fp16, early skips only lower the loss scale.
        if not engine.fp16_enabled() and 2 * engine.skipped_steps > engine.global_steps:
            raise RuntimeError(
                f"{engine.skipped_steps} of {engine.global_steps} steps were skipped because "
                "their gradients were not finite. Look for inf or NaN in the data and the model"
            )
        self._snapshot_sharded_masters()
        return output

    def create_optimizer(self, model: torch.nn.Module | None = None) -> Any:
        config = self._load_config(self.state.max_steps)
        if self.optimizer is None and config.names_optimizer:
            weights = [weight for weight in self.model.parameters() if weight.requires_grad]
            self.optimizer = ConfiguredOptimizer(weights, config)
        return super().create_optimizer()

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        schedule = self._load_config(num_training_steps).schedule
        if schedule is not None and self.lr_scheduler is None:
            self.lr_scheduler = ConfiguredScheduler(self.optimizer, schedule)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._get_engine()._record_schedule_start()
        return prepared

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        """transformers calls this once the optimizer exists, whichever method created it."""
        if training:
            self._ensure_training_engine()
        return model

    def _get_engine(self) -> Engine:
        engine = super()._get_engine()
        if engine.optimizer is self.optimizer:
            engine.lr_scheduler = self.lr_scheduler
        return engine

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_train and self.engine is not None:
            return super().evaluation_loop(*args, **kwargs)
        engine = self._ensure_evaluation_engine()
        bf16, fp16 = self.args.bf16_full_eval, self.args.fp16_full_eval
        # An fp32 training engine keeps its state, so autocast replaces the cast.
        is_fp32 = not (engine.bfloat16_enabled() or engine.fp16_enabled())
        autocast = torch.autocast(
            engine.device.type,
            torch.float16 if fp16 else torch.bfloat16,
            enabled=is_fp32 and (bf16 or fp16),
            cache_enabled=False,
        )
        # With either flag, transformers would copy the whole model to the device.
        self.args.bf16_full_eval = self.args.fp16_full_eval = False
        try:
            with autocast:
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self.args.bf16_full_eval, self.args.fp16_full_eval = bf16, fp16

    def _get_engine_settings(self, optimizer: Any, for_training: bool) -> list[Any]:
        defaults = self._get_config_defaults(0, for_training)
        optimizer_sections = ("optimizer.", "scheduler.")
        return [
            id(self.model),
            [id(weight) for weight in self.model.parameters()],
            None if optimizer is None else (id(optimizer), _optimizer.get_group_members(optimizer)),
            {key: defaults[key] for key in defaults if not key.startswith(optimizer_sections)},
        ]

    def _ensure_training_engine(self) -> None:
        settings = self._get_engine_settings(self.optimizer, for_training=True)
        if self.engine is not None and settings == self._engine_settings:
            return
        is_continuing = self.engine is not None and self.engine.optimizer is self.optimizer
        state = self.optimizer.state_dict() if is_continuing else None
        self._create_engine(self.optimizer, self._load_config(self.state.max_steps), settings)
        if state is not None:
            self.optimizer.load_state_dict(state)

    def _ensure_evaluation_engine(self) -> Engine:
        """Before training, creates an engine without an optimizer, which train() then replaces."""
        settings = self._get_engine_settings(None, for_training=False)
        engine = self.engine
        if (
            engine is not None
            and engine.module is self.model
            and (engine.optimizer is self.optimizer or settings == self._engine_settings)
        ):
            return engine
        optimizer = torch.optim.AdamW([{"params": []}])
        return self._create_engine(optimizer, self._load_config(0, for_training=False), settings)

    def _check_config(self, config: _native.Config) -> None:
        sizes = (config.micro_batch_size, config.gradient_accumulation_steps)
        if sizes != (self.args.per_device_train_batch_size, self.args.gradient_accumulation_steps):
            raise ValueError(
                f"the config's micro-batch size and accumulation steps, {sizes}, "
                'differ from the TrainingArguments. Set them to "auto"'
            )
        if config.world_size != self.args.world_size:
            raise ValueError(
                f"chunktide finds {config.world_size} ranks, but the TrainingArguments' "
                f"world_size is {self.args.world_size}, so all would train on the same batches. "
                "Start the processes with torchrun or accelerate launch"
            )
        if not allows_casting_fp32_modules(self._config_source):
            _precision.check_fp32_modules(self.model, config.dtype)

    def _create_engine(
        self, optimizer: torch.optim.Optimizer, config: _native.Config, settings: list[Any]
    ) -> Engine:
        self._check_config(config)
        if self._engine_settings:
            config.warnings = []  # The previous engine has reported them.
        previous, self.engine = self.engine, None
        if previous is not None:
            self._discard_snapshot()
            previous.destroy()
        engine = Engine(
            self.model, optimizer, None, config, clip_all_gradients=optimizer is self.optimizer
        )
        self.engine = self.accelerator.engine = engine
        self._engine_settings = settings

        if (dtype := config.dtype) != torch.float32:
            # As accelerate does for mixed precision.
            forward, input_dtype = self.model.forward, dtype if config.cast_inputs else None
            wrapper = functools.partial(
                _run_mixed_precision, forward, engine.device.type, input_dtype, dtype
            )
            functools.update_wrapper(wrapper, forward)
            engine._patch_until_destroyed(self.model, "forward", wrapper)
        plugin = self.accelerator.state.dynamo_plugin
        if plugin.backend != accelerate.utils.DynamoBackend.NO:
            _compile_layers(self.model, plugin.to_kwargs())
        return engine
