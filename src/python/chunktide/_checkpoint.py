"""The Python state in a checkpoint: client state, RNG states and modules' extra state."""

import argparse
import io
import os
import pickle
import random
import stat
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from . import _native

_CALLER_STATE_KEY = "python"


def find_latest_name(directory: str | os.PathLike[str]) -> str | None:
    """Returns "" if `directory` is itself a checkpoint, and None if it has no latest one.

    Raises if it has DeepSpeed's checkpoints, so that training does not silently restart at step 0.
    """
    path = Path(directory)
    try:
        is_directory = stat.S_ISDIR(path.stat().st_mode)
    except FileNotFoundError:
        return None
    if not is_directory:
        raise NotADirectoryError(f"{path} is not a directory of checkpoints")
    if not any(path.glob("*/manifest.json")) and any(path.glob("*/*model_states.pt")):
        raise ValueError(
            f"{path} has DeepSpeed's checkpoints. Convert one with its zero_to_fp32.py, "
            "and load the result into the model"
        )
    return _native.find_latest_name(path)


def report_no_checkpoint(directory: str | os.PathLike[str]) -> None:
    """Warns as DeepSpeed does, or raises if `directory` has nested checkpoints or optimizer.pt."""
    path = Path(directory)
    for manifest in path.glob("[!.]*/[!.]*/manifest.json"):
        raise ValueError(f"{path} contains no checkpoint itself, but {manifest.parents[1]} does")
    for optimizer_file in (*path.glob("optimizer.pt"), *path.glob("checkpoint-*/optimizer.pt")):
        raise ValueError(
            f"{optimizer_file.parent} has its state in optimizer.pt. Resume it with "
            "chunktide.transformers.Trainer, whose next checkpoint loads here"
        )
    reason = "has no latest checkpoint" if path.exists() else "does not exist"
    warnings.warn(f"load_checkpoint loaded nothing: {path} {reason}", stacklevel=3)


def get_saved_buffers(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Omits non-persistent buffers. Call it for each save or load: modules may replace buffers."""
    buffers = []
    for name, buffer in model.named_buffers():
        module_name, _, attribute = name.rpartition(".")
        if attribute not in model.get_submodule(module_name)._non_persistent_buffers_set:
            buffers.append((name, buffer))
    return _native.get_unmanaged_tensors(list(model.named_parameters()), buffers)


def _load_state(data: bytes) -> dict[str, Any]:
    with torch.serialization.safe_globals([argparse.Namespace]):
        state: dict[str, Any] = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    return state


def serialize_state(state: Mapping[str, Any]) -> dict[str, bytes]:
    data = io.BytesIO()
    torch.save(dict(state), data)
    try:
        _load_state(data.getvalue())
    except pickle.UnpicklingError as error:
        raise TypeError(
            "client_state, the scheduler's state or a module's extra state has an object that "
            "could not be loaded safely. Use plain values and tensors, or "
            "torch.serialization.add_safe_globals"
        ) from error
    return {_CALLER_STATE_KEY: data.getvalue()}


def deserialize_state(checkpoint: _native.Checkpoint) -> dict[str, Any]:
    """Returns an empty dict for a checkpoint that Python did not write."""
    data = checkpoint.get_state(_CALLER_STATE_KEY)
    return _load_state(data) if data else {}


def get_random_state(rank: int) -> dict[str, Any]:
    state: dict[str, Any] = {"rank": rank, "random": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        generator_name, keys, *rest = numpy.random.get_state()
        state["numpy"] = (generator_name, keys.tolist(), *rest)
    return state


def restore_random_state(state: Mapping[str, Any], rank: int) -> None:
    """Skips a rank that was added since the save, whose `state` would duplicate rank 0's RNG."""
    if state.get("rank") != rank:
        return
    random.setstate(state["random"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


def _get_stateful_modules(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state
    }


def get_extra_state(model: torch.nn.Module) -> dict[str, Any]:
    modules = _get_stateful_modules(model)
    return {"extra_state": {name: module.get_extra_state() for name, module in modules.items()}}


def check_extra_state(path: Path, state: Mapping[str, Any], model: torch.nn.Module) -> None:
    """Raises if the set of modules with extra state differs between `model` and `state`."""
    names = _get_stateful_modules(model).keys()
    if "extra_state" not in state:
        if names:
            warnings.warn(f"{path} has no extra state for the modules {list(names)}", stacklevel=3)
    elif mismatched_names := names ^ state["extra_state"].keys():
        raise RuntimeError(
            f"{path} is another model's checkpoint: only one of the two has extra state for the "
            f"modules {sorted(mismatched_names)}"
        )


def restore_extra_state(state: Mapping[str, Any], model: torch.nn.Module) -> None:
    for name, module in _get_stateful_modules(model).items():
        if name in state.get("extra_state", {}):
            module.set_extra_state(state["extra_state"][name])
