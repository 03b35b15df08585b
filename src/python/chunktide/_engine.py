import functools
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from . import _distributed, _hooks, _native, _optimizer, _precision, _save_pretrained
from ._engine_checkpoint import CheckpointMixin
from ._native import Part

# An lr of zero, for weights whose gradients only count in the norm.
_NORM_ONLY_GROUP = _native.Hyperparameters(0, 0, 0, 1, 0, True, False, 1, 1, {})


def _get_current_weights(
    reference: weakref.ref[torch.nn.Module],
) -> list[tuple[str, torch.Tensor]] | None:
    model = reference()
    return None if model is None else list(model.named_parameters())


class Engine(CheckpointMixin, torch.nn.Module):
    """Wraps a model for training, with the methods of DeepSpeed's engine. See `initialize`."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        lr_scheduler: LRScheduler | None,
        config: _native.Config,
        process_group: torch.distributed.ProcessGroup | None = None,
        *,
        clip_all_gradients: bool = False,
    ) -> None:
        """With `clip_all_gradients`, the norm also covers weights that `optimizer` lacks."""
        super().__init__()
        config.optimizer_spec = _optimizer.get_spec(optimizer)
        _optimizer.check_not_overridden(optimizer)
        _optimizer.get_hyperparameters(optimizer)
        self.module = model
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.last_step: _native.StepReport | None = None
        self._config = config
        self._boundary_override: bool | None = None
        self._was_step_applied = False
        self._is_destroyed = False
        self._group_members = _optimizer.get_group_members(optimizer)
        self._weight_names = {
            id(weight): name
            for name, weight in model.named_parameters()
            if weight.is_floating_point()
        }
        groups = [group["params"] for group in optimizer.param_groups]
        grouped_ids = set().union(*self._group_members)
        clipped_weights = model.parameters() if clip_all_gradients else ()
        self._norm_only_weights = [
            weight for weight in clipped_weights if id(weight) not in grouped_ids
        ]
        if self._norm_only_weights:
            groups.append(self._norm_only_weights)
        self._native = _native.Engine(
            list(model.named_parameters()),
            list(model.named_buffers()),
            [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Embedding)],
            functools.partial(_get_current_weights, weakref.ref(model)),
            config,
            groups,
            _distributed.get_process_group(process_group) if config.world_size > 1 else None,
        )
        self.device = self._native.get_device()
        self.global_rank, self.world_size = self._native.get_rank(), config.world_size
        self.local_rank = _distributed.get_launcher_local_rank() or self.device.index or 0
        if self.world_size > 1:
            _distributed.register_leave_at_exit(self._native)

        # In these modes DeepSpeed accumulates outside `grad`, where resetting that has no effect.
        self._accumulates_outside_grad = config.stage >= 2 or (
            config.stage == 1 and config.dtype == torch.bfloat16 and config.has_fp32_gradients
        )
        # Each weight with its `grad` marker, from the end of one micro-batch to the next backward.
        self._retained_gradients: list[tuple[torch.Tensor, torch.Tensor]] = []

        _optimizer.import_state(self._native, optimizer, optimizer.state_dict())
        optimizer.state.clear()
        self._step_hook = optimizer.register_step_pre_hook(self._on_optimizer_step)
        self._hooks = ExitStack()
        self._install_hooks()

    def _install_hooks(self) -> None:
        """Installs the hooks and patches that `destroy` removes by closing `_hooks`."""
        model, optimizer, config = self.module, self.optimizer, self._config
        export_state = functools.partial(_optimizer.export_state, self._native)
        import_state = functools.partial(_optimizer.import_state, self._native)
        for hook in (
            *_hooks.install_hooks(model),
            optimizer.register_state_dict_post_hook(export_state),
            optimizer.register_load_state_dict_pre_hook(import_state),
        ):
            self._hooks.enter_context(hook)
        if self._accumulates_outside_grad and config.stage != 2:
            self._patch_until_destroyed(optimizer, "zero_grad", self._zero_optimizer_gradients)
        # At stages 1 and 2 one rank may save alone, and it cannot read its peers' masters.
        if config.dtype != torch.float32 and self.plan().stage not in (1, 2):
            module: Any
            for module in model.modules():
                if hasattr(type(module), "save_pretrained"):
                    save = functools.partial(
                        _save_pretrained.save_in_original_dtypes, module, module.save_pretrained
                    )
                    self._patch_until_destroyed(module, "save_pretrained", save)

    def _patch_until_destroyed(self, owner: object, name: str, method: object) -> None:
        attributes = vars(owner)
        if name in attributes:
            self._hooks.callback(attributes.update, {name: attributes[name]})
        self._hooks.callback(attributes.pop, name, None)
        attributes[name] = method

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        input_dtype = self._config.dtype if self._config.cast_inputs else None
        autocast_dtype = self._config.dtype if self._config.autocast else None
        return _precision.run_forward(
            self.module, self.device.type, input_dtype, autocast_dtype, *args, **kwargs
        )

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds the gradient of `loss`, over gradient_accumulation_steps if `scale_wrt_gas`."""
        if retain_graph:
            raise ValueError("chunktide does not support retain_graph. Sum the losses instead")
        micro_batch_count = self._config.gradient_accumulation_steps
        self._restore_retained_gradients()
        self._retained_gradients.clear()
        self._native.backward(
            loss if scale_wrt_gas or micro_batch_count == 1 else loss.float() * micro_batch_count
        )
        # The update must follow any pre-hook that the caller has registered meanwhile.
        self._step_hook.remove()
        self._step_hook = self.optimizer.register_step_pre_hook(self._on_optimizer_step)
        loss = loss.detach()
        return loss / micro_batch_count if scale_wrt_gas and micro_batch_count > 1 else loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """At an accumulation boundary, updates the weights and steps the scheduler."""
        self._was_step_applied = False
        if not self.is_gradient_accumulation_boundary():
            self._native.step(is_boundary=False)
            if self._accumulates_outside_grad:
                self._restore_retained_gradients()
                self._retained_gradients = [
                    (weight, weight.grad)
                    for weight in self.module.parameters()
                    if weight.grad is not None
                ]
            return
        self.optimizer.step()
        if self._was_step_applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**(lr_kwargs or {}))

    def _on_optimizer_step(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Runs the update. The optimizer's own step then finds no gradients, and does nothing."""
        if any(args[1:]) or kwargs.get("closure"):
            raise ValueError("chunktide does not support a closure in optimizer.step")
        self._was_step_applied = False
        self._sync_hyperparameters()
        self._restore_retained_gradients()
        self._retained_gradients.clear()
        self.last_step = self._native.step(is_boundary=True)
        self._was_step_applied = not self.last_step.skipped

    def _sync_hyperparameters(self) -> None:
        _optimizer.check_group_members(self.optimizer, self._group_members)
        groups = _optimizer.get_hyperparameters(self.optimizer)
        if self._norm_only_weights:
            # While all are frozen, use group 0's values, so that a checkpoint stores no others.
            is_active = any(
                weight.requires_grad or weight.grad is not None
                for weight in self._norm_only_weights
            )
            groups.append(_NORM_ONLY_GROUP if is_active else groups[0])
        self._native.set_groups(groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As DeepSpeed's, which keeps the accumulated gradient at ZeRO stages 2 and 3."""
        if not self._accumulates_outside_grad:
            super().zero_grad(set_to_none)

    def _zero_optimizer_gradients(self, set_to_none: bool = True) -> None:
        """Except at stage 2, DeepSpeed's optimizers do drop the accumulated gradient."""
        self._retained_gradients.clear()
        type(self.optimizer).zero_grad(self.optimizer, set_to_none)

    def _restore_retained_gradients(self) -> None:
        for weight, marker in self._retained_gradients:
            if weight.grad is None:
                weight.grad = marker

    def is_gradient_accumulation_boundary(self) -> bool:
        at_boundary = self._native.is_at_boundary()
        return at_boundary if self._boundary_override is None else self._boundary_override

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary_override = bool(is_boundary)

    def get_global_grad_norm(self) -> float | None:
        """Returns the gradient norm of the last step, before clipping."""
        return None if self.last_step is None else self.last_step.grad_norm

    def pending_grad_norm(self) -> float:
        """Returns the norm of the accumulated gradients, which the next step will apply."""
        self._restore_retained_gradients()
        return self._native.compute_gradient_norm()

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    @property
    def global_steps(self) -> int:
        return self._native.get_progress().steps

    @property
    def skipped_steps(self) -> int:
        progress = self._native.get_progress()
        return progress.steps - progress.updates

    def was_step_applied(self) -> bool:
        """Whether the latest call of `step` updated the weights."""
        return self._was_step_applied

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._config.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._config.gradient_accumulation_steps

    def train_batch_size(self) -> int:
        return self._config.train_batch_size

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def gradient_clipping(self) -> float:
        return self._config.gradient_clipping

    def steps_per_print(self) -> int:
        return self._config.steps_per_print

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16

    def read(self, weight: torch.Tensor, part: Part) -> torch.Tensor:
        """Returns an fp32 copy on the CPU."""
        self._restore_retained_gradients()
        return self._native.read(weight, part)

    def write(self, weight: torch.Tensor, part: Part, values: torch.Tensor) -> None:
        self._restore_retained_gradients()
        self._native.write(weight, part, values)

    def barrier(self) -> None:
        """Waits for all ranks, and takes part in collectives of a rank that reads or evaluates."""
        self._native.barrier()

    def plan(self) -> _native.PlanReport:
        return self._native.get_plan()

    def synchronize(self) -> None:
        """Waits for the deferred update. Only timing measurements need this."""
        self._native.synchronize()

    def destroy(self) -> None:
        """Restores the model's weights as ordinary tensors, and frees the engine's other state."""
        self._step_hook.remove()
        self._hooks.close()
        self._retained_gradients.clear()
        self._is_destroyed = True
        self._native.close()
