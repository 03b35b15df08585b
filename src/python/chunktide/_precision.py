"""Runs a model's forward in the engine's compute precision."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from . import _native


def run_forward(
    forward: Callable[..., Any],
    device_type: str,
    input_dtype: torch.dtype | None,
    autocast_dtype: torch.dtype | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Casts floating-point inputs to `input_dtype` and enables autocast, unless they are None."""
    if input_dtype is not None:
        args, kwargs = tree_map_only(
            torch.Tensor,
            lambda x: x.to(input_dtype) if x.is_floating_point() else x,
            (args, kwargs),
        )
    if autocast_dtype is None:
        return forward(*args, **kwargs)
    # Autocast's cached copies of the weights would not be planned, and would become stale.
    with torch.autocast(device_type, autocast_dtype, cache_enabled=False):
        return forward(*args, **kwargs)


def check_fp32_modules(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Raises if a transformers model requires fp32 for an fp32 weight that would be cast."""
    attributes = {
        torch.float32: [],
        torch.bfloat16: ["_keep_in_fp32_modules_strict"],
        torch.float16: ["_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"],
    }[dtype]
    for prefix, module in model.named_modules():
        for attribute in attributes:
            if not (globs := getattr(module, attribute, None)):
                continue
            pattern = re.compile("|".join(glob.replace("*", ".*") for glob in globs))
            for name, weight in module.named_parameters():
                if _native.get_export_dtype(weight) == torch.float32 and pattern.search(name):
                    raise ValueError(
                        f"{type(module).__name__}.{attribute} requires fp32 for "
                        f"{f'{prefix}.{name}'.lstrip('.')}, but chunktide casts every weight "
                        f"to {dtype}. Train in another precision, or to cast it anyway, set "
                        '"data_types": {"keep_in_fp32_modules": []} in the config'
                    )
