import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from . import _native


def _flatten_tensors(tree: Any) -> tuple[list[torch.Tensor], Callable[[list[torch.Tensor]], Any]]:
    """Returns the tensors in `tree`, and a function that rebuilds `tree` with other tensors."""
    leaves, spec = tree_flatten(tree)
    is_tensor = [isinstance(leaf, torch.Tensor) for leaf in leaves]
    other_leaves = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]

    def unflatten(tensors: list[torch.Tensor]) -> Any:
        sources = {True: iter(tensors), False: iter(other_leaves)}
        return tree_unflatten([next(sources[flag]) for flag in is_tensor], spec)

    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)], unflatten


def recompute(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Activation checkpointing that the engine plans for.

    The inputs may be offloaded to the host. If device memory allows, the activations are retained
    and `function` is not rerun. Gradients flow only through its arguments, results and weights.
    """
    if isinstance(function, functools.partial):
        return recompute(function.func, *function.args, *args, **function.keywords | kwargs)
    inputs, unflatten_inputs = _flatten_tensors((args, kwargs))
    unflatten_outputs: Callable[[list[torch.Tensor]], Any] = list

    def run_region(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        nonlocal unflatten_outputs
        positional, named = unflatten_inputs(tensors)
        outputs, unflatten_outputs = _flatten_tensors(function(*positional, **named))
        return outputs

    outputs = _native.recompute(run_region, inputs)
    return unflatten_outputs(outputs)


def recompute_layers(model: torch.nn.Module) -> None:
    """Makes a transformers model's activation checkpointing use `recompute`."""
    name = "_gradient_checkpointing_func"
    layers = [module for module in model.modules() if name in vars(module)]
    if not layers:
        raise ValueError("enable the model's activation checkpointing first")
    for layer in layers:
        setattr(layer, name, recompute)
