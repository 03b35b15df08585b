"""Converts between a torch.optim.Optimizer and the engine's hyperparameters and state."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from . import _native
from ._native import Part

_TORCH_CLASSES = {
    getattr(torch.optim, spec.class_name): spec
    for spec in _native.get_optimizer_specs()
    if hasattr(torch.optim, spec.class_name)
}


def to_param_group(group: _native.Hyperparameters, spec: _native.OptimizerSpec) -> dict[str, Any]:
    """Returns `group` as the entries of a parameter group."""
    entries = {"lr": group.lr, "weight_decay": group.weight_decay, **group.options}
    adam_entries = {
        "betas": (group.beta1, group.beta2),
        "eps": group.eps,
        "decoupled_weight_decay": group.decoupled_decay,
        "bias_correction": group.bias_correction,
        "min_coeff": group.min_coeff,
        "max_coeff": group.max_coeff,
    }
    return {**entries, **adam_entries} if spec.uses_betas else entries


class ConfiguredOptimizer(torch.optim.Optimizer):
    """The parameter groups of the optimizer that the config names."""

    def __init__(self, params: ParamsT, config: _native.Config) -> None:
        self.spec = config.optimizer_spec
        super().__init__(params, to_param_group(config.optimizer, self.spec))

    def step(self, closure: Any = None) -> Any:
        """Does nothing, since the engine's step pre-hook runs the update."""


def _is_defined_in_torch(function: Any) -> bool:
    """Whether PyTorch defines `function` and every function that it wraps."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    wrapped = getattr(function, "__wrapped__", None)
    return package == "torch" and (wrapped is None or _is_defined_in_torch(wrapped))


def get_spec(optimizer: torch.optim.Optimizer) -> _native.OptimizerSpec:
    """Returns the engine's optimizer that implements the class of `optimizer`."""
    if isinstance(optimizer, ConfiguredOptimizer):
        return optimizer.spec
    for torch_class, spec in _TORCH_CLASSES.items():
        if isinstance(optimizer, torch_class):
            return spec
    names = ", ".join(torch_class.__name__ for torch_class in _TORCH_CLASSES)
    raise TypeError(
        f"chunktide runs torch.optim.AdamW, {names}, not {type(optimizer).__name__}. "
        "For LAMB, name it in the config and pass no optimizer"
    )


def check_not_overridden(optimizer: torch.optim.Optimizer) -> None:
    """Raises TypeError if a subclass of a PyTorch optimizer changes its update."""
    for method in () if isinstance(optimizer, ConfiguredOptimizer) else ("step", "_init_group"):
        if not _is_defined_in_torch(getattr(optimizer, method)):
            raise TypeError(
                f"{type(optimizer).__name__} overrides {method}, but chunktide runs its own "
                "kernels. Use PyTorch's class, with register_step_pre_hook or "
                "register_step_post_hook"
            )


def get_group_members(optimizer: torch.optim.Optimizer) -> list[set[int]]:
    """Returns the ids of each group's parameters."""
    return [set(map(id, group["params"])) for group in optimizer.param_groups]


def check_group_members(optimizer: torch.optim.Optimizer, expected: list[set[int]]) -> None:
    members = get_group_members(optimizer)
    if members == expected:
        return
    change = (
        f"the engine has no parameter group {len(expected)}, which was added"
        if len(members) > len(expected)
        else "the parameters in optimizer.param_groups were changed"
    )
    raise RuntimeError(
        f"{change} after the engine was created. Put every parameter into a group first, and "
        "select the trained ones with requires_grad"
    )


def get_hyperparameters(optimizer: torch.optim.Optimizer) -> list[_native.Hyperparameters]:
    result = []
    for group in optimizer.param_groups:
        if group.get("amsgrad") or group.get("maximize"):
            raise ValueError("chunktide supports neither amsgrad nor maximize")
        beta1, beta2 = group.get("betas", (0.9, 0.999))
        result.append(
            _native.Hyperparameters(
                group["lr"],
                beta1,
                beta2,
                group.get("eps", 1e-8),
                group["weight_decay"],
                group.get("decoupled_weight_decay", False),
                group.get("bias_correction", True),
                group.get("min_coeff", 0),
                group.get("max_coeff", 0),
                {name: float(group[name]) for name in get_spec(optimizer).option_names},
            )
        )
    return result


def _enumerate_parameters(
    optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]
) -> Iterator[tuple[int, torch.Tensor]]:
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        yield from zip(saved["params"], group["params"], strict=True)


def _get_moment_parts(optimizer: torch.optim.Optimizer) -> dict[str, Part]:
    return dict(zip(get_spec(optimizer).state_names, (Part.MOMENT1, Part.MOMENT2), strict=False))


def export_state(
    engine: _native.Engine, optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]
) -> None:
    """Fills in `optimizer.state_dict()`, in the layout of PyTorch's optimizer."""
    moments = _get_moment_parts(optimizer)
    for index, weight in _enumerate_parameters(optimizer, state_dict):
        if not _native.is_managed(weight) or not (count := engine.get_update_count(weight)):
            continue
        parts = moments if weight.dtype == torch.float32 else {**moments, "master": Part.MASTER}
        state = {name: engine.read(weight, part) for name, part in parts.items()}
        state_dict["state"][index] = {"step": torch.tensor(float(count)), **state}
    progress = engine.get_progress()
    state_dict["progress"] = (progress.steps, progress.updates, *progress.loss_scale)


def import_state(
    engine: _native.Engine, optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]
) -> dict[str, Any]:
    """Writes the state in `state_dict` to `engine`, and returns `state_dict` without that state."""
    for index, weight in list(_enumerate_parameters(optimizer, state_dict)):
        state = state_dict["state"].get(index, {})
        if not state and not (_native.is_managed(weight) and engine.get_update_count(weight)):
            continue
        for name, part in _get_moment_parts(optimizer).items():
            engine.write(weight, part, state[name] if state else torch.zeros(weight.shape))
        if "master" in state:
            engine.write(weight, Part.MASTER, state["master"])
        # torch.optim.SGD has no step count, and tests only whether its buffer exists.
        engine.set_update_count(weight, int(state.get("step", bool(state))))
    if "progress" in state_dict:
        steps, updates, *loss_scale = state_dict["progress"]
        engine.set_progress(_native.Progress(steps, updates, tuple(loss_scale)))
    return {**state_dict, "state": {}}
