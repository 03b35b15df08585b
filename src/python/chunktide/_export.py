"""The files and tensor names with which transformers, peft and diffusers load a model."""

import ctypes
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from . import _native

_PEFT_PREFIX = "base_model.model."


def export(
    checkpoint: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    *,
    trainable_only: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes a checkpoint, or a directory's latest, as a Hugging Face model or a PEFT adapter."""
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype is {dtype}, expected float32, bfloat16 or float16")
    _native.export(checkpoint, output_directory, dtype, trainable_only, overwrite)


@dataclass
class Output:
    """One safetensors file. `tensors` has the model's own parameters and buffers, not copies."""

    tensors: dict[str, torch.Tensor]
    subdirectory: str = ""
    adapter_name: str = ""
    adapter_config: str = ""


@dataclass
class Layout:
    library: str  # "transformers", "diffusers" or "peft".
    outputs: list[Output]

    def get_tensor_ids(self) -> set[int]:
        return {id(tensor) for output in self.outputs for tensor in output.tensors.values()}


def unwrap_compiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def _get_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _strip_compile_prefixes(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}


def _get_model_tensors(model: Any, library: str | None) -> dict[str, torch.Tensor]:
    """A tied weight keeps every name that `library` would not tie again when it loads the model."""
    state = _strip_compile_prefixes(_get_state(model))
    if library is None:
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        return {name: tensor for name, tensor in state.items() if first_names[id(tensor)] == name}
    tied: dict[str, str] = getattr(model, "all_tied_weights_keys", {})
    return {
        name: tensor
        for name, tensor in state.items()
        if state.get(tied.get(name, "")) is not tensor
    }


def _serialize_adapter_config(config: Any) -> str:
    return json.dumps({**config.to_dict(), "inference_mode": True}, default=sorted, indent=2)


def _get_active_adapter(model: Any) -> str:
    active = getattr(model, "active_adapters", [])
    names = active() if callable(active) else active
    return str(next(iter(names or model.peft_config)))


def _get_changed_base_tensors(
    model: Any, is_trained: Callable[[torch.Tensor], bool]
) -> dict[str, torch.Tensor]:
    """Returns the base model's tensors that training changes. peft loads them by their names."""
    changed: dict[str, torch.Tensor] = {
        name: weight for name, weight in model.named_parameters() if is_trained(weight)
    }
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            changed.update(module.named_buffers(name, recurse=False))
    return {
        name: tensor
        for name, tensor in changed.items()
        if model.peft_config.keys().isdisjoint(name.split("."))
    }


def _get_adapter_outputs(
    model: Any, is_trained: Callable[[torch.Tensor], bool], root_adapter: str | None
) -> list[Output]:
    import peft

    state = _get_state(model)
    changed_base = _get_changed_base_tensors(model, is_trained)
    # transformers' and diffusers' add_adapter inject the layers without a PeftModel around them.
    prefix = "" if isinstance(model, (peft.PeftModel, peft.PeftMixedModel)) else _PEFT_PREFIX
    outputs = []
    for name, config in model.peft_config.items():
        with torch.no_grad():
            tensors = peft.get_peft_model_state_dict(model, dict(state), name)
        if not tensors:
            continue
        # peft runs the prompt encoder, which would round the masters of a plain embedding.
        weights = list(model.prompt_encoder[name].parameters()) if config.is_prompt_learning else []
        if len(weights) == 1 and weights[0].shape == tensors["prompt_embeddings"].shape:
            tensors["prompt_embeddings"] = weights[0]
        tensors = _strip_compile_prefixes(changed_base | tensors)
        tensors = {prefix + key: tensor for key, tensor in tensors.items()}
        subdirectory = "" if name == (root_adapter or _get_active_adapter(model)) else name
        outputs.append(Output(tensors, subdirectory, name, _serialize_adapter_config(config)))
    return outputs


def get_layout(
    model: Any, is_trained: Callable[[torch.Tensor], bool], root_adapter: str | None = None
) -> Layout:
    """`root_adapter`, by default the active one, is not exported to a subdirectory."""
    model = unwrap_compiled(model)
    if getattr(model, "peft_config", None) and (
        outputs := _get_adapter_outputs(model, is_trained, root_adapter)
    ):
        return Layout("peft", outputs)
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    library = next((name for name in ("diffusers", "transformers") if name in packages), None)
    return Layout(library or "transformers", [Output(_get_model_tensors(model, library))])


def get_model_files(model: Any) -> dict[str, bytes]:
    """Returns the model's configuration files, keyed as a checkpoint's caller state."""
    model = unwrap_compiled(model)
    files = {}
    for owner in (model, getattr(model, "config", None)):
        if owner is not None and hasattr(owner, "to_json_string"):
            files["config.json"] = owner.to_json_string()
    if getattr(model, "peft_config", None):
        config = model.peft_config[_get_active_adapter(model)]
        files["adapter_config.json"] = _serialize_adapter_config(config)
    elif hasattr(getattr(model, "generation_config", None), "to_json_string"):
        files["generation_config.json"] = model.generation_config.to_json_string()
    return {f"model/{name}": text.encode() for name, text in files.items()}


def serialize_layout(
    layout: Layout, weight_names: Mapping[int, str], buffers: list[tuple[str, torch.Tensor]]
) -> dict[str, bytes]:
    """Returns the caller state that src/checkpoint/export_layout.cc reads.

    `weight_names` is keyed by id. A tensor that is neither a weight nor a buffer is stored here.
    """
    buffer_names = {id(buffer): name for name, buffer in buffers}
    state: dict[str, bytes] = {}

    def describe_tensor(tensor: torch.Tensor) -> dict[str, Any]:
        if id(tensor) in buffer_names:
            source = f"buffer/{buffer_names[id(tensor)]}"
        else:
            key = f"export/{len(state)}"
            values = _native.copy_to_cpu(tensor).contiguous()
            state[key] = ctypes.string_at(values.data_ptr(), values.nbytes)
            source = f"caller/{key}"
        dtype = _native.get_safetensors_dtype(tensor)
        return {"state": source, "dtype": dtype, "shape": tensor.shape}

    outputs = []
    for output in layout.outputs:
        weights, tensors = {}, {}
        for name, tensor in output.tensors.items():
            if id(tensor) in weight_names:
                weights[name] = weight_names[id(tensor)]
            else:
                tensors[name] = describe_tensor(tensor)
        entry = {"subdirectory": output.subdirectory, "adapter_config": output.adapter_config}
        outputs.append({**entry, "weights": weights, "tensors": tensors})
    return {**state, "export": json.dumps({"library": layout.library, "outputs": outputs}).encode()}
