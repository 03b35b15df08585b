"""Detects the checkpoint of another model whose weights have the same names and shapes."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from . import _native

# Config keys that change a model's function without changing a weight's shape.
_ARCHITECTURE_KEY = re.compile(
    r"model_type|_class_name|(.*_)?heads?|.*head_dim|.*_act|act_fn|(.*_)?activation(_function|_fn)?"
    r"|.*_eps|.*_epsilon|is_causal|is_decoder|num_experts_per_tok|scale_attn.*|.*_multiplier"
    r"|.*_softcapping|peft_type|lora_alpha|alpha_pattern|use_rslora"
)
# Such keys that may differ when only weights are loaded, to extend the context length.
_CONTEXT_KEY = re.compile(r"rope_.*|rotary_.*|sliding_window|layer_types")


def _find_differences(
    saved: Mapping[str, Any], current: Mapping[str, Any], patterns: list[re.Pattern[str]]
) -> Iterator[str]:
    """Skips keys that either config lacks or leaves null, since those select defaults."""
    for key, value in current.items():
        saved_value = saved.get(key)
        if value is None or saved_value is None:
            continue
        is_compared = any(pattern.fullmatch(key) for pattern in patterns)
        if isinstance(value, dict) and isinstance(saved_value, dict):
            nested_patterns = [re.compile(".*")] if is_compared else patterns
            for difference in _find_differences(saved_value, value, nested_patterns):
                yield f"{key}.{difference}"
        elif is_compared and value != saved_value:
            yield f"{key} is {saved_value!r} in the checkpoint and {value!r} in this model"


def check_model_config(
    checkpoint: _native.Checkpoint, model_files: Mapping[str, bytes], weights_only: bool
) -> None:
    patterns = [_ARCHITECTURE_KEY] if weights_only else [_ARCHITECTURE_KEY, _CONTEXT_KEY]
    for name, text in model_files.items():
        saved = json.loads(checkpoint.get_state(name) or "{}")
        for difference in _find_differences(saved, json.loads(text), patterns):
            raise RuntimeError(
                f"{checkpoint.path} is another model's checkpoint: {difference}. To load it "
                "anyway, pass load_module_strict=False to load_checkpoint"
            )
