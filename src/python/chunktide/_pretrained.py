"""Saves and loads Hugging Face model files one layer at a time, in the weights' original dtypes."""

import functools
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.core_model_loading import revert_weight_conversion

from . import _export, _native
from ._engine import Engine
from ._native import Part, get_export_dtype
from ._save_pretrained import correct_config_dtype

Tensors = dict[str, torch.Tensor]
TensorReader = Callable[[torch.Tensor], torch.Tensor]

_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_ADAPTER_FILE = "adapter_model.safetensors"


class WeightSnapshot:
    """A temporary file of weights' exported values, which a rank can read without collectives."""

    def __init__(self, weights: Iterable[torch.Tensor], directory: str) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._offsets = {}
        for weight in weights:
            self._offsets[id(weight)] = self._file.tell()
            for values in (_native.copy_to_cpu(weight), _native.copy_for_export(weight)):
                self._file.write(values.flatten().view(torch.uint8).numpy().data)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """An element that has been overwritten since the snapshot has its current value."""
        current = _native.copy_to_cpu(tensor)
        if id(tensor) not in self._offsets:
            return current
        self._file.seek(self._offsets[id(tensor)])
        previous = torch.empty(tensor.shape, dtype=tensor.dtype)
        saved = torch.empty(tensor.shape, dtype=get_export_dtype(tensor))
        for values in (previous, saved):
            self._file.readinto(values.flatten().view(torch.uint8).numpy().data)
        return torch.where(current == previous, saved, current.to(saved.dtype))


def _group_by_layer(tensors: Tensors) -> list[Tensors]:
    groups: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        layer = re.match(r".*?\.\d+\.", name)
        groups[layer.group() if layer else ".".join(name.split(".")[:-2])][name] = tensor
    return list(groups.values())


def _write_tensors(
    path: Path, tensors: Tensors, read: TensorReader, convert: Callable[[Tensors], Tensors] = dict
) -> None:
    """`convert` may rename, split and merge tensors. If possible, it gets one layer at a time."""
    meta_tensors = {
        name: torch.empty(tensor.shape, dtype=get_export_dtype(tensor), device="meta")
        for name, tensor in tensors.items()
    }
    specs = [spec for group in _group_by_layer(meta_tensors) for spec in convert(group).items()]
    full_specs = convert(meta_tensors)
    groups = _group_by_layer(tensors)
    if sorted((name, spec.shape) for name, spec in specs) != sorted(
        (name, spec.shape) for name, spec in full_specs.items()
    ):
        groups, specs = [tensors], list(full_specs.items())

    def generate_values() -> Iterator[torch.Tensor]:
        for group in groups:
            yield from convert({name: read(tensor) for name, tensor in group.items()}).values()

    _native.write_safetensors(path, specs, generate_values().__next__)


def write_weights(model: Any, layout: _export.Layout, directory: Path, read: TensorReader) -> None:
    """Writes the weight files into a directory that `save_pretrained` has otherwise filled."""
    model = _export.unwrap_compiled(model)
    if layout.library == "peft":
        for output in layout.outputs:
            (directory / output.subdirectory).mkdir(exist_ok=True)
            _write_tensors(directory / output.subdirectory / _ADAPTER_FILE, output.tensors, read)
        return
    tensors = layout.outputs[0].tensors
    if not isinstance(model, transformers.PreTrainedModel):
        _write_tensors(directory / _WEIGHTS_FILE, tensors, read)
        return
    convert = functools.partial(revert_weight_conversion, model)
    _write_tensors(directory / _WEIGHTS_FILE, tensors, read, convert)
    (directory / _INDEX_FILE).unlink(missing_ok=True)
    correct_config_dtype(model, directory)


@contextmanager
def _load_into_masters(engine: Engine) -> Iterator[None]:
    """In this context, load_state_dict does not round values to the compute dtype."""

    def write_masters(module: torch.nn.Module, state: Tensors, prefix: str, *_: Any) -> None:
        for name, weight in module.named_parameters(recurse=False):
            values = state.get(prefix + name)
            if values is None or not _native.is_managed(weight):
                continue
            if values.dtype != weight.dtype and values.shape == weight.shape:
                engine.write(weight, Part.MASTER, values)
                state[prefix + name] = weight

    with ExitStack() as hooks:
        for module in engine.module.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(write_masters))
        yield


def _check_names(directory: Path, missing: Iterable[str], unexpected: Iterable[str]) -> None:
    for name in missing:
        raise RuntimeError(f"{directory} is another model's checkpoint: it lacks {name}")
    for name in unexpected:
        raise RuntimeError(
            f"{directory} is another model's checkpoint: it has {name}, which this model lacks"
        )


def _load_adapters(model: Any, layout: _export.Layout, directory: Path) -> None:
    import peft

    for output in layout.outputs:
        state = load_file(directory / output.subdirectory / _ADAPTER_FILE)
        name = output.adapter_name
        # peft itself saves only the adapter's tensors, without trained ones of the base model.
        adapter_ids = {
            id(weight) for key, weight in model.named_parameters() if name in key.split(".")
        }
        required = [key for key, tensor in output.tensors.items() if id(tensor) in adapter_ids]
        _check_names(directory, [key for key in required if key not in state], [])
        result: Any = peft.set_peft_model_state_dict(model, state, name)
        _check_names(directory, [], result.unexpected_keys)


def _read_state(directory: Path) -> Tensors:
    """Returns memory-mapped tensors, which use no memory until they are read."""
    if (directory / _WEIGHTS_FILE).exists() or not (directory / _INDEX_FILE).exists():
        return load_file(directory / _WEIGHTS_FILE)
    names = set(json.loads((directory / _INDEX_FILE).read_text())["weight_map"].values())
    return {key: tensor for name in names for key, tensor in load_file(directory / name).items()}


def load_weights(engine: Engine, layout: _export.Layout, directory: Path) -> None:
    """Loads weight files that `write_weights` or transformers' Trainer wrote."""
    model = _export.unwrap_compiled(engine.module)
    with _load_into_masters(engine):
        if layout.library == "peft":
            _load_adapters(model, layout, directory)
            return
        state: Mapping[str, torch.Tensor] = _read_state(directory)
        model_state = model.state_dict(keep_vars=True)
        if isinstance(model, transformers.PreTrainedModel) and state.keys() - model_state.keys():
            # The files have the names and layout of the original release, which only this converts.
            converted, info = type(model).from_pretrained(directory, output_loading_info=True)
            _check_names(directory, info["missing_keys"], info["unexpected_keys"])
            state = converted.state_dict()
        loaded_ids = {id(model_state[name]) for name in state.keys() & model_state.keys()}
        ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
        unloaded = [name for name, value in model_state.items() if id(value) not in loaded_ids]
        missing = [name for name in unloaded if name not in ignored]
        _check_names(directory, missing, state.keys() - model_state.keys())
        model.load_state_dict(state, strict=False)
