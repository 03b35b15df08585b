import argparse
import json
import random
import re

import numpy as np
import peft
import pytest
import torch
import transformers
from harness import (
    create_config,
    create_evicting_engine,
    create_llama,
    create_text_batch,
    train_engine,
)
from torch.utils.flop_counter import FlopCounterMode

import chunktide


def create_seeded_engine(seed):
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(create_llama(attention_dropout=0.1).config).train()
    model.model.embed_tokens.requires_grad_(False)
    model.register_buffer("step_counter", torch.zeros(()))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    config = create_config(bf16={"enabled": True})
    return chunktide.initialize(None, model, optimizer, lr_scheduler=scheduler, config=config)[0]


def train_on_random_batches(engine, step_count):
    for _ in range(step_count):
        engine.backward(
            engine(**create_text_batch(random.randrange(99) + np.random.randint(99))).loss
        )
        engine.step()
        engine.module.step_counter = engine.module.step_counter + 1
    return engine.state_dict(), engine.get_lr(), engine.global_steps


def test_resume_with_different_seed_is_bitwise_identical(tmp_path):
    uninterrupted = create_seeded_engine(1)
    with pytest.warns(UserWarning, match="loaded nothing"):
        assert uninterrupted.load_checkpoint(tmp_path) == (None, None)
    train_on_random_batches(uninterrupted, 3)
    client_state = {"epoch": 2, "args": argparse.Namespace(lr=1), "order": torch.arange(3)}
    uninterrupted.save_checkpoint(tmp_path, "old")
    uninterrupted.save_checkpoint(tmp_path, client_state=client_state, keep=1)
    expected = train_on_random_batches(uninterrupted, 3)

    resumed = create_seeded_engine(2)
    path, state = resumed.load_checkpoint(tmp_path)
    assert (
        [path] == [str(entry) for entry in tmp_path.glob("*/")] == [str(tmp_path / "global_step3")]
    )
    assert (state["epoch"], state["args"].lr, state["order"].tolist()) == (2, 1, [0, 1, 2])
    torch.testing.assert_close(train_on_random_batches(resumed, 3), expected, rtol=0, atol=0)

    module_only = create_seeded_engine(3)
    module_only.load_checkpoint(tmp_path, "global_step3", load_module_only=True)
    assert (module_only.global_steps, module_only.get_lr(), module_only.module.step_counter) == (
        0,
        [1e-3],
        3,
    )


def test_unsafe_client_state_and_deepspeed_checkpoint_are_rejected(tmp_path):
    engine = create_seeded_engine(1)
    with pytest.raises(TypeError, match="could not be loaded safely"):
        engine.save_checkpoint(tmp_path, client_state={"generator": random.Random()})
    (tmp_path / "global_step5").mkdir()
    (tmp_path / "global_step5/mp_rank_00_model_states.pt").touch()
    with pytest.raises(ValueError, match="DeepSpeed's checkpoints"):
        engine.load_checkpoint(tmp_path)


def test_adapter_export_omits_base_weights_and_loads_in_peft(tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    engine = create_evicting_engine(peft.get_peft_model(create_llama(), lora))
    train_engine(engine, step_count=3)
    engine.save_checkpoint(tmp_path / "checkpoints")
    chunktide.export(tmp_path / "checkpoints", tmp_path / "adapter", trainable_only=True)

    trainable_bytes = sum(weight.nbytes for weight in engine.parameters() if weight.requires_grad)
    assert (
        sum(file.stat().st_size for file in (tmp_path / "adapter").iterdir())
        < trainable_bytes + 4096
    )
    loaded = peft.PeftModel.from_pretrained(create_llama(), tmp_path / "adapter")
    assert loaded(**create_text_batch(0)).loss.item() == engine(**create_text_batch(0)).loss.item()


def test_full_model_export_loads_strictly(tmp_path):
    engine = create_evicting_engine(create_llama(tie_word_embeddings=True))
    train_engine(engine, step_count=2)
    engine.save_checkpoint(tmp_path)
    chunktide.export(tmp_path / "global_step2", tmp_path / "model", torch.float32)
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(loading_info.values())
    torch.testing.assert_close(model.state_dict(), engine.module.state_dict(), rtol=0, atol=0)


def test_profiler_writes_trace_and_counts_convolution_flops(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(4, 8, 3, stride=2, padding=1, dilation=2),
        torch.nn.ConvTranspose2d(8, 6, 3, stride=2),
        torch.nn.Linear(15, 5),
    )
    images = torch.randn(2, 4, 16, 16)
    with FlopCounterMode(display=False) as counter:
        model(images).sum().backward()

    config = create_config(flops_profiler={"enabled": True, "output_file": str(tmp_path / "flops")})
    config["chunktide"]["profile"] = str(tmp_path)
    engine = chunktide.initialize(model=model, config=config)[0]
    engine.backward(engine(images).sum())
    engine.step()
    engine.destroy()
    counts = re.findall(r"(?:forward|backward) +(\d+)", (tmp_path / "flops").read_text())
    assert sum(map(int, counts)) == counter.get_total_flops()
    assert (
        json.loads((tmp_path / "trace.json").read_text())["chunktide"]["tensors"][0]["name"]
        == "0.weight"
    )
