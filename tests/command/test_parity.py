"""Compares the CLI with transformers models trained by torch.optim.AdamW."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

ADAMW = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-6, "weight_decay": 0.1}
NO_DROPOUT = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
GPT2 = {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 32, **NO_DROPOUT}
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16,
}


def create_rope_config(rope_type, **parameters):
    return {
        "rope_parameters": {
            "rope_type": rope_type,
            "rope_theta": 500.0,
            "factor": 4.0,
            **parameters,
        }
    }


FAMILIES = {
    "gpt2": ("gpt2", GPT2),
    "gpt2-untied": (
        "gpt2",
        {
            **GPT2,
            "tie_word_embeddings": False,
            "n_inner": 80,
            "scale_attn_by_inverse_layer_idx": True,
            "activation_function": "gelu",
        },
    ),
    "llama": ("llama", {**LLAMA, "pad_token_id": 5}),
    "llama-tied-biased": (
        "llama",
        {
            **LLAMA,
            "tie_word_embeddings": True,
            "attention_bias": True,
            "mlp_bias": True,
            "head_dim": 8,
        },
    ),
    "rope-linear": ("llama", {**LLAMA, **create_rope_config("linear")}),
    "rope-dynamic": ("llama", {**LLAMA, **create_rope_config("dynamic")}),
    "rope-llama3": (
        "llama",
        {
            **LLAMA,
            "max_position_embeddings": 256,
            **create_rope_config(
                "llama3",
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=64,
            ),
        },
    ),
    "rope-yarn": (
        "llama",
        {
            **LLAMA,
            "max_position_embeddings": 256,
            **create_rope_config("yarn", original_max_position_embeddings=64),
        },
    ),
    "mistral": ("mistral", {**LLAMA, "sliding_window": 7}),
    "qwen2": (
        "qwen2",
        {**LLAMA, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    ),
    "qwen3": ("qwen3", {**LLAMA, "head_dim": 32}),
}


def save_tiny_model(directory, family="llama", dtype=torch.float32, **save_options):
    model_type, settings = FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, vocab_size=97, bos_token_id=0, eos_token_id=0, **settings
    )
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # The noise makes every bias nonzero, and is large enough for attention to affect the loss.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    model.to(dtype).save_pretrained(directory, **save_options)
    return directory


def train_reference(directory, batches, adamw=ADAMW):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), **adamw)
    losses, norms = [], []
    for batch in torch.as_tensor(batches.astype(np.int64)):
        # Excludes padding from the loss, as DataCollatorForLanguageModeling does.
        pad_token_id = model.config.pad_token_id
        labels = batch if pad_token_id is None else batch.masked_fill(batch == pad_token_id, -100)
        loss = model(input_ids=batch, labels=labels).loss
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return model, losses, norms


def load_pretrained_strictly(directory):
    model, loading_info = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values()), loading_info
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_model_family_matches_transformers(family, run_training, tokens_path, tmp_path):
    directory = save_tiny_model(tmp_path / "model", family, max_shard_size="200KB")
    config = {"optimizer": {"type": "AdamW", "params": ADAMW}, "train_micro_batch_size_per_gpu": 2}
    run = run_training(
        config,
        model=directory,
        data=tokens_path,
        max_steps=8,
        train_batch_size=4,
        no_shuffle=True,
        device_budget="900KiB",
    )

    model, expected_losses, expected_norms = train_reference(
        directory, np.load(tokens_path).reshape(-1, 4, 24)[:8]
    )
    assert run.get_metric_values("loss") == pytest.approx(expected_losses, rel=1e-5)
    assert run.get_metric_values("grad_norm") == pytest.approx(expected_norms, rel=1e-4)
    assert min(run.get_metric_values("bytes_to_device")[1:]) > 0
    torch.testing.assert_close(
        load_pretrained_strictly(run.output_directory).state_dict(),
        model.state_dict(),
        rtol=0,
        atol=1e-4,
    )


def test_legacy_rope_scaling_matches_rope_parameters(run_training, tokens_path, tmp_path):
    directory = save_tiny_model(tmp_path / "model", "rope-linear")
    expected = run_training(model=directory, data=tokens_path, max_steps=2).get_metric_values(
        "loss"
    )
    config = json.loads((directory / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}}
    (directory / "config.json").write_text(json.dumps(config))
    assert (
        run_training(model=directory, data=tokens_path, max_steps=2).get_metric_values("loss")
        == expected
    )


@pytest.mark.parametrize(
    ("stored_dtype", "precision", "expected_dtype"),
    [
        (torch.bfloat16, "bf16", torch.bfloat16),
        (torch.float32, "bf16", torch.float32),
        (torch.float16, "fp16", torch.float16),
    ],
)
def test_16_bit_training_approximates_fp32_and_preserves_stored_bits(
    stored_dtype, precision, expected_dtype, run_training, tokens_path, tmp_path
):
    directory = save_tiny_model(tmp_path / "model", dtype=stored_dtype)
    config = {
        "optimizer": {"type": "AdamW", "params": ADAMW},
        precision: {"enabled": True, "loss_scale": 64},
    }
    flags = {
        "model": directory,
        "data": tokens_path,
        "train_batch_size": 4,
        "no_shuffle": True,
        "device_budget": "900KiB",
    }
    _, expected_losses, _ = train_reference(directory, np.load(tokens_path).reshape(-1, 4, 24)[:8])
    assert run_training(config, max_steps=8, **flags).get_metric_values("loss") == pytest.approx(
        expected_losses, rel=1e-2
    )

    zero_lr_model = load_pretrained_strictly(
        run_training(config, max_steps=2, lr=0, **flags).output_directory
    )
    assert zero_lr_model.dtype == expected_dtype
    torch.testing.assert_close(
        zero_lr_model.state_dict(), load_pretrained_strictly(directory).state_dict(), rtol=0, atol=0
    )


def test_pretrained_gpt2_fine_tuning_matches_transformers(run_training, download_model, tmp_path):
    source, directory = download_model("openai-community/gpt2"), tmp_path / "gpt2"
    directory.mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            (directory / file.name).symlink_to(file)
    (directory / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | NO_DROPOUT)
    )

    data, text_paths = tmp_path / "manual.npy", sorted((ROOT / "docs").glob("*.md"))
    subprocess.run(
        [
            sys.executable,
            ROOT / "tools/tokenize_text.py",
            "--model",
            directory,
            "--output",
            data,
            *text_paths,
        ],
        check=True,
    )
    ids = np.load(data)
    assert AutoTokenizer.from_pretrained(directory).decode(ids).split("<|endoftext|>") == [
        path.read_text() for path in text_paths
    ]

    adamw = {"lr": 5e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    device_budget = 512 << 20
    run = run_training(
        {"optimizer": {"type": "AdamW", "params": adamw}},
        model=directory,
        data=data,
        max_steps=20,
        max_seq_length=128,
        no_shuffle=True,
        device_budget=device_budget,
    )
    _, losses, norms = train_reference(directory, ids[: 20 * 128].reshape(20, 1, 128), adamw)
    for name, expected in (("loss", losses), ("grad_norm", norms)):
        print(
            name,
            "differs by at most",
            np.abs(np.array(run.get_metric_values(name)) / expected - 1).max(),
        )
        assert run.get_metric_values(name) == pytest.approx(expected, rel=1e-3)
    assert max(run.get_metric_values("device_peak_bytes")) <= device_budget
    load_pretrained_strictly(run.output_directory)
    assert AutoTokenizer.from_pretrained(run.output_directory)("Hello")["input_ids"] == [15496]
