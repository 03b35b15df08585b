"""The workloads: AdamW with fp32 state on a Hugging Face Llama, with the norm clipped to 1."""

from dataclasses import dataclass
from typing import Any

GIB = 1 << 30
WARMUP_STEP_COUNT = 3
ADAMW: dict[str, Any] = {"lr": 1e-5, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
BASE_CONFIG: dict[str, Any] = {
    "bf16": {"enabled": True},
    "gradient_clipping": 1,
    "optimizer": {"type": "AdamW", "params": ADAMW},
}


@dataclass
class Job:
    shape: dict[str, Any]  # As in config.json.
    batch_size: int
    sequence_length: int
    device_budget: int | None = None  # None means all of the GPU's memory.
    offloads_weights: bool = False  # For baselines: whether the weights exceed the budget.
    step_count: int = 4
    host_budget: str | None = None  # For chunktide.
    retains_activations: bool = False  # For chunktide, which can then go below the floor.
    offloaded_fraction: float = 1  # For baselines: the fraction of optimizer state on the host.

    def build_chunktide_config(self) -> dict[str, Any]:
        settings = {
            "device_budget": self.device_budget,
            "host_budget": self.host_budget,
            "keep_regions": self.retains_activations,
        }
        return BASE_CONFIG | {"train_batch_size": self.batch_size, "chunktide": settings}


def make_shape(
    hidden_size: int,
    intermediate_size: int,
    layer_count: int,
    head_count: int,
    vocab_size: int = 32000,
) -> dict[str, Any]:
    return {
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        "vocab_size": vocab_size,
    }


WORKLOADS = {
    "tiny": Job(make_shape(128, 352, 4, 4, 512), 2, 64, 6 << 20, offloads_weights=True),
    "small": Job(make_shape(512, 1408, 12, 8, 4096), 1, 16, 160 << 20, offloads_weights=True),
    "1b": Job(make_shape(2048, 5632, 16, 16), 4, 2048, 6 * GIB, offloads_weights=True),
    "w1-4k": Job(make_shape(4096, 11008, 32, 32), 2, 2048),
    "w1-8k": Job(make_shape(4096, 11008, 32, 32), 4, 2048),
    "w1-16k": Job(make_shape(4096, 11008, 32, 32), 8, 2048),
    "w2": Job(make_shape(3200, 8640, 26, 25), 4, 2048, 8 * GIB, offloads_weights=True),
    "w3": Job(make_shape(5120, 13824, 40, 40), 4, 2048),
    "largest": Job(make_shape(5120, 13824, 45, 40), 4, 2048),
}
