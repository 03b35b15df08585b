"""The tests in this directory run on a GPU, or under tools/null-gpu."""

import ctypes
import os

import pytest
import torch
import transformers

import chunktide

MIB = 1 << 20
IS_NULL_GPU = hasattr(ctypes.CDLL(None), "null_gpu_get_pin_call_count")
requires_cuda = pytest.mark.skipif(
    not torch.cuda.is_available() and "CHUNKTIDE_REQUIRE_GPU" not in os.environ,
    reason="CUDA is unavailable",
)
requires_real_gpu = [requires_cuda, pytest.mark.skipif(IS_NULL_GPU, reason="needs a real GPU")]


def get_pin_call_count():
    """Returns the number of host pin and unpin calls on the null GPU, and 0 on a real GPU."""
    return ctypes.CDLL(None).null_gpu_get_pin_call_count() if IS_NULL_GPU else 0


def get_retry_count():
    return torch.cuda.memory_stats()["num_alloc_retries"]


def build_llama(hidden_size=768, layer_count=8, vocab_size=32000, dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=hidden_size,
        intermediate_size=hidden_size * 11 // 4,
        num_hidden_layers=layer_count,
        num_attention_heads=hidden_size // 64,
        vocab_size=vocab_size,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.gradient_checkpointing_enable()
    return model.train()


def create_engine(model, device_budget, **config_entries):
    config = {
        "bf16": {"enabled": model.dtype == torch.bfloat16},
        "chunktide": {"device_budget": device_budget},
    }
    return chunktide.initialize(model=model, config=config | config_entries)[0]


def make_batch(length, seed=0):
    tokens = torch.randint(256, (2, length), generator=torch.Generator().manual_seed(seed)).cuda()
    return {"input_ids": tokens, "labels": tokens}


def train_step(engine, length=512, seed=0):
    loss = engine(**make_batch(length, seed)).loss
    engine.backward(loss)
    engine.step()
    return loss.item()
