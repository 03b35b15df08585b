"""The trainers to compare. `create_NAME` builds one with its best known settings."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch
import transformers

from job import ADAMW, BASE_CONFIG, Job

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Trainer:
    model: Any
    backward: Callable[[torch.Tensor], object]
    update: Callable[[], object]
    get_plan: Callable[[], Any] = lambda: None


def build_model(job: Job, dtype: torch.dtype = torch.bfloat16) -> Any:
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(use_cache=False, **job.shape), dtype=dtype
        )
    model.gradient_checkpointing_enable()  # The name that every transformers 5 has.
    return model.train()


def limit_device_memory(job: Job) -> None:
    """Called after the set-up, since each trainer builds its model on the GPU."""
    if job.device_budget and DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(job.device_budget / torch.cuda.mem_get_info()[1])


def create_floor(job: Job) -> Trainer:
    model = build_model(job)
    return Trainer(model, torch.Tensor.backward, model.zero_grad)


def create_chunktide(job: Job) -> Trainer:
    from chunktide import initialize, recompute_layers

    model = build_model(job)
    if job.retains_activations:
        recompute_layers(model)
    engine = initialize(model=model, config=job.build_chunktide_config())[0]
    return Trainer(engine, engine.backward, engine.step, engine.plan)


def create_deepspeed(job: Job, **zero_overrides: Any) -> Trainer:
    from deepspeed import initialize

    host = {"device": "cpu", "pin_memory": DEVICE == "cuda"}
    zero: dict[str, Any] = {
        "stage": 3,
        "overlap_comm": False,
        "reduce_bucket_size": 400_000_000,
        "sub_group_size": 200_000_000,
        "offload_optimizer": host | {"ratio": job.offloaded_fraction},
    }
    if job.offloads_weights:
        zero |= {
            "offload_param": host,
            "reduce_bucket_size": 110_000_000,
            "stage3_max_live_parameters": 300_000_000,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": 130_000_000,
        }
    config = BASE_CONFIG | {
        "train_micro_batch_size_per_gpu": job.batch_size,
        "steps_per_print": 10**6,
        "zero_optimization": zero | zero_overrides,
    }
    model = build_model(job)
    engine = initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    limit_device_memory(job)
    return Trainer(engine, engine.backward, engine.step)


def create_reflow(job: Job) -> Trainer:
    reflow = {"enable_cpu_affinity": True, "main_thread_cores": 2}
    return create_deepspeed(job, reflow=reflow, sub_group_size=10**9)


def create_fsdp2(job: Job) -> Trainer:
    from torch.distributed import fsdp

    model = build_model(job, torch.float32)
    layers = list(model.model.layers)
    for index, module in enumerate([*layers, model]):
        is_offloaded = job.offloaded_fraction == 1 or index < job.offloaded_fraction * len(layers)
        fsdp.fully_shard(
            module,
            mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16),
            offload_policy=fsdp.CPUOffloadPolicy(DEVICE == "cuda")
            if is_offloaded
            else fsdp.OffloadPolicy(),
        )
    limit_device_memory(job)
    groups: dict[torch.device, list[Any]] = {}
    for weight in model.parameters():
        groups.setdefault(weight.device, []).append(weight)
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in groups.values()], fused=True, **ADAMW
    )

    def update() -> None:
        # clip_grad_norm_ would take the CPU's norms on one thread.
        flat = [[weight.grad.to_local().view(-1) for weight in group] for group in groups.values()]
        norm = sum(torch.stack([x @ x for x in group]).sum().item() for group in flat) ** 0.5
        for group in flat if norm > 1 else ():
            torch._foreach_div_(group, norm)
        optimizer.step()
        optimizer.zero_grad()

    return Trainer(model, torch.Tensor.backward, update)


class UnusedImportMocker(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Mocks the packages that Colossal-AI imports and Gemini never calls."""

    PREFIXES = (
        "bitsandbytes",
        "colossalai.legacy",
        "colossalai.shardformer",
        "diffusers",
        "galore_torch",
        "tensornvme",
    )

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith(self.PREFIXES):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return MagicMock(__path__=[], __spec__=spec, Optimizer2State=type("Base", (), {}))

    def exec_module(self, module: ModuleType) -> None:
        pass


def create_gemini(job: Job) -> Trainer:
    """In fp16, the only dtype that its vectorized CPU update takes."""
    model = build_model(job, torch.float16)
    sys.meta_path.insert(0, UnusedImportMocker())
    from colossalai.nn.optimizer import HybridAdam
    from colossalai.zero import GeminiDDP, GeminiOptimizer

    adam = HybridAdam(model.parameters(), **ADAMW)
    wrapped = GeminiDDP(
        model,
        chunk_init_device=torch.device(DEVICE),
        shard_param_frac=float(job.offloads_weights),
        offload_param_frac=float(job.offloads_weights),
        offload_optim_frac=job.offloaded_fraction,
        hidden_dim=job.shape["hidden_size"],
        pin_memory=True,
        max_prefetch=2 if job.offloads_weights else 0,
    )
    optimizer = GeminiOptimizer(adam, wrapped, initial_scale=256, max_norm=1)
    limit_device_memory(job)
    return Trainer(wrapped, optimizer.backward, lambda: (optimizer.step(), optimizer.zero_grad()))


def create_trainstream(job: Job) -> Trainer:
    import trainstream

    model = build_model(job)
    if job.offloads_weights:
        model.cpu()
    limit_device_memory(job)
    model, optimizer = trainstream.wrap(
        model,
        torch.optim.AdamW(model.parameters(), **ADAMW),
        device=DEVICE,
        offload=True,
        moment_dtype="float32",
        quantize="none",
        max_grad_norm=1,
    )
    return Trainer(model, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad()))
