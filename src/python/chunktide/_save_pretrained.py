"""Makes a managed model's `save_pretrained` write the weights in their original dtypes."""

import json
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import _hooks, _native


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    config["dtype"] = dtype
    for section in config.values():
        if isinstance(section, dict) and "model_type" in section:
            _set_dtype(section, dtype)


def correct_config_dtype(model: torch.nn.Module, directory: Path) -> None:
    """transformers records the compute dtype, to which `from_pretrained` would round."""
    element_counts: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        dtype = _native.get_export_dtype(weight)
        element_counts[dtype] += weight.numel() * weight.is_floating_point()
    path = directory / "config.json"
    config = json.loads(path.read_text())
    if "transformers_version" in config:
        _set_dtype(config, str(element_counts.most_common(1)[0][0]).removeprefix("torch."))
        path.write_text(json.dumps(config, indent=2) + "\n")


def save_in_original_dtypes(
    model: torch.nn.Module,
    save_pretrained: Callable[..., Any],
    /,
    save_directory: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls `save_pretrained`, the model's own method."""
    if kwargs.get("state_dict") is not None:
        return save_pretrained(save_directory, *args, **kwargs)
    adapter_names = set(getattr(model, "peft_config", ()))
    # peft copies the frozen base model too, and then discards the copy.
    saved_ids = {
        id(weight)
        for name, weight in model.named_parameters()
        if not adapter_names or weight.requires_grad or adapter_names.intersection(name.split("."))
    }
    token = _hooks.exported_weight_ids.set(saved_ids)
    try:
        result = save_pretrained(save_directory, *args, **kwargs)
    finally:
        _hooks.exported_weight_ids.reset(token)
    is_main_process = kwargs.get("is_main_process", True) and not (
        torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
    )
    if is_main_process and not adapter_names and Path(save_directory, "config.json").exists():
        correct_config_dtype(model, Path(save_directory))
    return result
