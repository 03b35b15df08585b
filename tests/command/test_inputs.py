"""Model directories, data and flags give the correct result, or an error that names the cause."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, run_cli, write_small_model_config
from safetensors.torch import load, load_file, save_file
from test_parity import GPT2, LLAMA, create_rope_config, load_pretrained_strictly, save_tiny_model
from test_train import update_json_file
from transformers import AutoConfig, AutoModelForCausalLM, BertConfig, BertForPreTraining

LONG_CONTEXT_LLAMA = {**LLAMA, "model_type": "llama", "max_position_embeddings": 256}
HAND_WRITTEN_CONFIGS = {
    "mistral-layer-types": {
        **LONG_CONTEXT_LLAMA,
        "model_type": "mistral",
        "head_dim": 16,
        "sliding_window": 4,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    },
    "top-level-original-context": {
        **LONG_CONTEXT_LLAMA,
        **create_rope_config("yarn", original_max_position_embeddings=64),
        "original_max_position_embeddings": 16,
    },
    "empty-rope-scaling": {
        **LONG_CONTEXT_LLAMA,
        **create_rope_config("linear"),
        "rope_scaling": {},
    },
    "gpt2-aliases": {
        **{key: value for key, value in GPT2.items() if "drop" in key},
        "model_type": "gpt2",
        "hidden_size": 48,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
        "max_position_embeddings": 32,
    },
    "mistral-defaults": {
        **create_rope_config("dynamic"),
        "model_type": "mistral",
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 16,
    },
}


@pytest.mark.parametrize("name", HAND_WRITTEN_CONFIGS)
def test_hand_written_config_matches_transformers_loss(name, run_training, tokens_path, tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    config_json = json.dumps(
        {**HAND_WRITTEN_CONFIGS[name], "vocab_size": 97, "initializer_range": 0.2}
    )
    (directory / "config.json").write_text(config_json)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory))
    model.save_pretrained(directory)
    (directory / "config.json").write_text(config_json)

    run = run_training(
        model=directory, data=tokens_path, no_shuffle=True, train_batch_size=4, max_steps=1
    )
    batch = torch.as_tensor(np.load(tokens_path)[:4])
    assert run.get_metric_values("loss") == pytest.approx(
        [model(batch, labels=batch).loss.item()], rel=1e-5
    )


@pytest.mark.parametrize(
    "setting", [{"is_causal": False}, {"per_layer_config": {"0": {"intermediate_size": 8}}}]
)
def test_rejects_model_setting_that_is_not_implemented(setting, run_training, tmp_path):
    process = run_training(
        model=write_small_model_config(tmp_path / "model", **setting), check=False
    ).process
    assert process.returncode == 1
    assert next(iter(setting)) in process.stderr


@pytest.mark.parametrize(
    "name",
    [
        "model.ckpt.index",
        "params.bin",
        "original/consolidated.00.pth",
        ".cache/huggingface/download/abc.incomplete",
    ],
)
def test_rejects_model_directory_with_unreadable_weights(name, run_training, small_model_flags):
    path = small_model_flags["model"] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    process = run_training(check=False, **small_model_flags).process
    assert process.returncode == 1
    assert f"has {name}, but neither" in process.stderr


def test_reads_named_weights_file_and_exports_each_stored_precision(
    run_training, tokens_path, tmp_path
):
    directory = save_tiny_model(tmp_path / "model")
    expected_weights = {
        name: weight if "norm" in name else weight.half()
        for name, weight in load_file(directory / "model.safetensors").items()
    }
    save_file(expected_weights, directory / "mixed.safetensors")
    update_json_file(directory / "config.json", transformers_weights="mixed.safetensors")
    run = run_training(
        model=directory, data=tokens_path, bf16=True, lr=0, max_steps=1, save_steps=1
    )
    run_cli("export", run.output_directory, tmp_path / "exported")
    for output_directory in (run.output_directory, tmp_path / "exported"):
        weights = load_file(output_directory / "model.safetensors")
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    load_pretrained_strictly(run.output_directory)


def test_export_preserves_untrained_bert_heads(run_training, tokens_path, tmp_path):
    config = BertConfig(vocab_size=98, hidden_size=12, intermediate_size=8, num_hidden_layers=1)
    model = BertForPreTraining(config)
    model.save_pretrained(tmp_path / "model")
    exported = load(
        run_training(model=tmp_path / "model", data=tokens_path, max_steps=1).weight_bytes
    )
    for name in ("bert.pooler.dense.weight", "cls.seq_relationship.weight"):
        assert torch.equal(exported[name], model.state_dict()[name])


@pytest.mark.parametrize("pad_token_id", [3, None])
def test_only_pad_token_embedding_is_initialized_to_zero(pad_token_id, run_training, tmp_path):
    model = write_small_model_config(
        tmp_path / "model", model_type="bert", pad_token_id=pad_token_id
    )
    embedding = load(run_training(model=model, max_steps=0).weight_bytes)[
        "bert.embeddings.word_embeddings.weight"
    ]
    zero_rows = (embedding == 0).all(dim=1).nonzero().flatten().tolist()
    assert zero_rows == ([] if pad_token_id is None else [pad_token_id])


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_padded_rows_match_loss_of_unpadded_sequences(padding_side, run_training, tmp_path):
    directory = save_tiny_model(tmp_path / "model")
    sequences = [np.random.default_rng(length).integers(6, 97, length) for length in (3, 8, 11, 12)]
    rows = [np.pad(sequence, (0, 12 - len(sequence)), constant_values=5) for sequence in sequences]
    if padding_side == "left":
        rows = [np.roll(row, -len(sequence)) for row, sequence in zip(rows, sequences, strict=True)]
    np.save(tmp_path / "rows.npy", rows)
    run = run_training(model=directory, data=tmp_path / "rows.npy", train_batch_size=4)

    model = load_pretrained_strictly(directory)
    batches = [torch.as_tensor(sequence)[None] for sequence in sequences]
    losses = [model(batch, labels=batch).loss.item() for batch in batches]
    expected_loss = np.average(losses, weights=[len(sequence) - 1 for sequence in sequences])
    assert run.get_metric_values("loss") == pytest.approx([expected_loss], rel=1e-5)


def test_rejects_raw_text_for_model_with_tokenizer(run_training, small_model_flags):
    (small_model_flags["model"] / "vocab.txt").write_text("a\n")
    process = run_training(check=False, **small_model_flags).process
    assert process.returncode == 1
    assert "tools/tokenize_text.py" in process.stderr


def test_rejects_empty_or_repeated_path(tokens_path):
    for arguments in (["--load_cp", ""], ["--data", tokens_path, "--data", tokens_path]):
        process = run_cli("train", *arguments, check=False)
        assert process.returncode != 0
        assert arguments[0].removesuffix("_cp") in process.stderr


def test_reports_each_unused_input_once(run_training, small_model_flags, tokens_path):
    flags = {"val_steps": 1, "val_samples": 1, "max_pred": 1, "rewarmup": True}
    run = run_training(
        {"gradient_cliping": 1}, data=tokens_path, max_steps=1, **flags, **small_model_flags
    )
    for text in (*(f"--{flag} has no effect" for flag in flags), "cliping", "last 8 tokens"):
        assert run.process.stderr.count(text) == 1


def test_validation_uses_val_labels(run_training, small_model_flags, tokens_path, tmp_path):
    np.save(tmp_path / "labels.npy", np.where(np.arange(24) < 8, -100, np.load(tokens_path)))
    run = run_training(
        data=tokens_path,
        labels=tmp_path / "labels.npy",
        val_data=tokens_path,
        val_labels=tmp_path / "labels.npy",
        train_batch_size=64,
        lr=0,
        **small_model_flags,
    )
    assert run.get_metric_values("val_loss") == pytest.approx(
        run.get_metric_values("loss"), rel=1e-6
    )


@pytest.mark.parametrize(
    ("model_type", "vocabulary", "message"),
    [
        ("bert", None, "no tokenizer vocabulary"),
        ("gpt2", None, "no tokenizer vocabulary"),
        ("llama", None, "tokenizer"),
        ("bert", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nx\ny\n", "2 of 2 tokens are unknown"),
    ],
)
def test_tokenizing_fails_without_usable_tokenizer(
    model_type, vocabulary, message, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    if vocabulary:
        (tmp_path / "vocab.txt").write_text(vocabulary)
    (tmp_path / "book.txt").write_text("quick fox")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--model", ".", "--output", "book.npy", "book.txt"])
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(ROOT / "tools/tokenize_text.py", run_name="__main__")
    assert not (tmp_path / "book.npy").exists()


def test_tokenizing_writes_padded_rows(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nx\ny\n")
    (tmp_path / "book.txt").write_text("x y z x")
    monkeypatch.chdir(tmp_path)
    arguments = ["--model", ".", "--output", "book.npy", "--max_seq_length", "5", "book.txt"]
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    runpy.run_path(ROOT / "tools/tokenize_text.py", run_name="__main__")
    assert np.load(tmp_path / "book.npy").tolist() == [[2, 5, 6, 1, 3], [2, 5, 3, 0, 0]]


def test_plan_accepts_budgets_above_machine_memory():
    budgets = {"device_budget": "200GiB", "host_budget": "512GiB"}
    process = run_cli("plan", model="llama-tiny", machine="h100", json=True, **budgets)
    report = json.loads(process.stdout)
    assert report["host_budget"] == 512 << 30
    assert report["device_budget"] == pytest.approx(200 << 30, rel=0.05)
    for key in budgets:
        assert f"{key} is" in process.stderr
