"""The flags of `chunktide train`, except those in test_checkpoints.py and test_ranks.py."""

import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, launch_processes, wait_for_processes
from safetensors.torch import load
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_parity import load_pretrained_strictly, save_tiny_model
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertConfig, BertForMaskedLM


def read_tensorboard_scalars(directory, tag):
    return {
        event.step: event.value for event in EventAccumulator(str(directory)).Reload().Scalars(tag)
    }


def test_flag_matches_and_overrides_its_config_key(run_training, small_model_flags):
    """Each case is (flags, an equivalent config, a config that the flags must override)."""
    lamb_config = {"optimizer": {"type": "Lamb"}}
    base_flags = {"max_steps": 3, **small_model_flags}
    for flags, equivalent_config, overridden_config in [
        ({"train_batch_size": 4}, {"train_batch_size": 4}, {"train_batch_size": 2}),
        ({"gradient_accumulation_steps": 3}, {"gradient_accumulation_steps": 3}, {}),
        ({"max_grad_norm": 0}, {"gradient_clipping": 0}, {"gradient_clipping": 1e-9}),
        ({"fp16": True}, {"fp16": {"enabled": True}}, {"bf16": {"enabled": True}}),
        (
            {"loss_scale": 8},
            {"fp16": {"enabled": True, "loss_scale": 8}},
            {"fp16": {"enabled": True}},
        ),
        ({"use_lamb": True}, lamb_config, {"optimizer": {"type": "AdamW"}}),
        (
            {"max_lamb": 0.02},
            {"optimizer": {"type": "Lamb", "params": {"max_coeff": 0.02}}},
            lamb_config,
        ),
        ({"min_lamb": 5}, {"optimizer": {"type": "Lamb", "params": {"min_coeff": 5}}}, lamb_config),
    ]:
        history = run_training(overridden_config, **base_flags, **flags).history
        assert history == run_training(equivalent_config, **base_flags).history, flags
        assert history != run_training(overridden_config, **base_flags).history, flags


def test_placement_and_logging_flags_do_not_change_results(run_training, small_model_flags):
    baseline = run_training(max_steps=6, **small_model_flags)
    run = run_training(
        max_steps=6,
        optimize_on_cpu=True,
        print_steps=3,
        wall_clock_breakdown=True,
        local_rank=-1,
        do_lower_case=True,
        refresh_bucket_size=1,
        loss_scale=4,
        **small_model_flags,
    )
    assert run.history == baseline.history
    assert re.search(r"cpu +100.0%", run.process.stdout)
    assert re.findall(r"^step (\d)/6 .* tokens/s .* left$", run.process.stdout, re.M) == [
        "1",
        "3",
        "6",
    ]
    assert len(re.findall(r"forward: [\d.]+ \| backward: [\d.]+ \| step", run.process.stdout)) == 2
    assert "\x1b" not in run.process.stdout
    for flag in ("--do_lower_case", "--refresh_bucket_size", "--loss_scale"):
        assert f"{flag} has no effect" in run.process.stderr
    assert (
        "chunktide.gpu"
        in run_training(local_rank=-2, check=False, **small_model_flags).process.stderr
    )
    assert (
        "has no weights"
        in run_training(use_pretrain=True, check=False, **small_model_flags).process.stderr
    )
    assert (
        "from its weights"
        in run_training(
            model=baseline.output_directory, use_pretrain=True, max_steps=1
        ).process.stdout
    )


def test_max_steps_per_epoch_truncates_epoch(run_training, small_model_flags, tokens_path):
    flags = {"data": tokens_path, "lr": 0, "max_steps_per_epoch": 3, **small_model_flags}
    assert len(run_training(**flags).metrics) == 3
    losses = run_training(no_shuffle=True, max_steps=6, **flags).get_metric_values("loss")
    assert losses[:3] == losses[3:]
    assert len(set(run_training(max_steps=6, **flags).get_metric_values("loss"))) > 3


def test_progress_bar_is_printed_on_terminal(run_training, small_model_flags):
    reader, writer = pty.openpty()
    wait_for_processes(
        launch_processes(
            run_training.build_command(max_steps=4, print_steps=100, **small_model_flags)[0],
            stdout=writer,
        )
    )
    assert re.search(
        rb"\[#{10} {10}\] 2/4  \d+ tokens/s  0:00:\d\d left\r", os.read(reader, 1 << 16)
    )


def test_validation_loss_matches_transformers_and_does_not_affect_training(
    run_training, tokens_path, tmp_path
):
    model = save_tiny_model(tmp_path / "model", "gpt2")
    config_path = model / "config.json"
    config_path.write_text(
        config_path.read_text().replace('"resid_pdrop": 0', '"resid_pdrop": 0.2')
    )
    rows = np.load(tokens_path)
    np.save(tmp_path / "first.npy", rows[:57])
    np.save(tmp_path / "last.npy", rows[57:])
    flags = {"model": model, "max_steps": 5, "train_batch_size": 4}

    run = run_training(data=tokens_path, val_fraction=0.1, val_steps=2, **flags)
    losses = {record["step"]: record["val_loss"] for record in run.metrics if "val_loss" in record}
    validation_batch = torch.as_tensor(rows[57:])
    expected = (
        load_pretrained_strictly(run.output_directory)
        .eval()(validation_batch, labels=validation_batch)
        .loss.item()
    )
    assert (list(losses), losses[5]) == ([2, 4, 5], pytest.approx(expected, rel=1e-5))
    assert run.weight_bytes == run_training(data=tmp_path / "first.npy", **flags).weight_bytes
    val_data_run = run_training(
        data=tmp_path / "first.npy", val_data=tmp_path / "last.npy", **flags
    )
    assert val_data_run.metrics[-1]["val_loss"] == losses[5]
    assert read_tensorboard_scalars(
        run.output_directory / "tensorboard", "validation/loss"
    ) == pytest.approx(losses)


def test_tensorboard_log_of_resumed_job_contains_each_step_once(
    run_training, small_model_flags, tmp_path
):
    flags = {"output_dir": tmp_path, "job_name": "job", "resume": True, **small_model_flags}
    config = {
        "tensorboard": {"enabled": True, "output_path": str(tmp_path), "job_name": "config_job"}
    }
    run = run_training(config, max_steps=5, save_steps=2, train_batch_size=3, **flags)
    run.output_directory = tmp_path / "job"
    loss_by_sample_count = dict(zip(range(3, 18, 3), run.get_metric_values("loss"), strict=True))
    assert read_tensorboard_scalars(
        tmp_path / "config_job", "Train/Samples/train_loss"
    ) == pytest.approx(loss_by_sample_count)

    (run.output_directory / "checkpoints/step-5/manifest.json").unlink()
    run_training(max_steps=7, **flags)
    events = (
        EventAccumulator(str(run.output_directory / "tensorboard")).Reload().Scalars("train/loss")
    )
    assert [event.step for event in events] == run.get_metric_values("step") == list(range(1, 8))
    assert [event.value for event in events] == pytest.approx(run.get_metric_values("loss"))


def mask_tokens(rows, mask_token_id, generator):
    is_masked = (generator.random(rows.shape) < 0.15) & (
        rows > 102 if mask_token_id == 103 else rows > 0
    )
    return np.where(is_masked, mask_token_id, rows), np.where(
        is_masked, rows.astype(np.int64), -100
    )


def compute_masked_lm_loss(model, inputs, labels):
    inputs = torch.as_tensor(inputs.astype(np.int64))
    return model(inputs, attention_mask=inputs != 0, labels=torch.as_tensor(labels)).loss


def test_bert_matches_transformers_with_padding_and_uneven_micro_batches(
    run_training, tokens_path, tmp_path
):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    overrides = {
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
        "initializer_range": 0.2,
    }
    model = BertForMaskedLM(BertConfig(vocab_size=98, **sizes, **overrides))
    model.save_pretrained(tmp_path / "model")
    rows = np.load(tokens_path)
    rows[::3, 10:] = 0
    inputs, labels = mask_tokens(rows, 97, np.random.default_rng(0))
    labels[1] = -100
    np.save(tmp_path / "inputs.npy", inputs)
    np.save(tmp_path / "labels.npy", labels)

    adamw = {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1}
    run = run_training(
        {"optimizer": {"params": adamw}, "train_batch_size": 4, "gradient_accumulation_steps": 4},
        model=tmp_path / "model",
        data=tmp_path / "inputs.npy",
        labels=tmp_path / "labels.npy",
        no_shuffle=True,
        max_steps=6,
        device_budget="200KiB",
    )
    optimizer = torch.optim.AdamW(model.parameters(), **adamw)
    for step, record in enumerate(run.metrics):
        loss = compute_masked_lm_loss(model, inputs[4 * step :][:4], labels[4 * step :][:4])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        assert (record["loss"], record["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-4
        )
        optimizer.step()
        optimizer.zero_grad()
    trained_model, loading_info = AutoModelForMaskedLM.from_pretrained(
        run.output_directory, output_loading_info=True
    )
    assert not any(loading_info.values())
    torch.testing.assert_close(trained_model.state_dict(), model.state_dict(), rtol=0, atol=1e-4)


def test_max_predictions_limits_masked_token_count(run_training):
    """The output bias increases only for token ids that occur as labels."""

    def count_increased_biases(**flags):
        run = run_training(model="bert-tiny", max_steps=1, **flags)
        return (load(run.weight_bytes)["cls.predictions.bias"] > 0).sum()

    assert (
        count_increased_biases(max_pred=2)
        <= 2
        < count_increased_biases(max_predictions_per_seq=80)
        <= 19
    )


def test_pretrained_bert_matches_transformers_loss_and_trains_with_lamb(
    run_training, download_model, tmp_path
):
    source, directory = download_model("google-bert/bert-base-uncased"), tmp_path / "bert"
    text, data = tmp_path / "text.txt", tmp_path / "tokens.npy"
    # About one epoch for the 12 steps below, so that they cover the validation rows.
    text.write_text((ROOT / "tools/data/built_in_text.txt").read_text()[:12_000])
    command = [sys.executable, ROOT / "tools/tokenize_text.py", "--model", source, "--output", data]
    subprocess.run([*command, "--max_seq_length", "64", text], check=True)
    rows = np.load(data)
    assert re.match(
        r"\[CLS\] # chunktide.*\[SEP\]$", AutoTokenizer.from_pretrained(source).decode(rows[0])
    )

    directory.mkdir()
    for file in source.iterdir():
        if file.name != "config.json":
            (directory / file.name).symlink_to(file)
    (directory / "config.json").write_text(
        (source / "config.json").read_text().replace('prob": 0.1', 'prob": 0')
    )
    inputs, labels = mask_tokens(rows[-4:], 103, np.random.default_rng(0))
    np.save(tmp_path / "inputs.npy", inputs)
    np.save(tmp_path / "labels.npy", labels)
    model = AutoModelForMaskedLM.from_pretrained(source)
    device_budget = 16 * model.num_parameters() // 3
    flags = {
        "use_pretrain": True,
        "use_lamb": True,
        "train_batch_size": 4,
        "device_budget": device_budget,
    }
    single_step_run = run_training(
        model=directory, data=tmp_path / "inputs.npy", labels=tmp_path / "labels.npy", **flags
    )
    expected = compute_masked_lm_loss(model, inputs, labels).item()
    print("losses", single_step_run.get_metric_values("loss")[0], expected)
    assert single_step_run.get_metric_values("loss")[0] == pytest.approx(expected, rel=1e-5)

    run = run_training(
        model=source, data=data, val_data=data, val_samples=16, val_steps=1, max_steps=12, **flags
    )
    print("validation", run.get_metric_values("val_loss"))
    assert run.get_metric_values("val_loss")[-1] < 0.95 * run.get_metric_values("val_loss")[0]
    assert max(run.get_metric_values("device_peak_bytes")) <= device_budget


def test_tokenize_text_applies_do_lower_case(download_model, tmp_path):
    directory = download_model("distilbert/distilgpt2")
    (tmp_path / "text").write_text("Hello")
    command = [
        sys.executable,
        ROOT / "tools/tokenize_text.py",
        "--model",
        directory,
        "--do_lower_case",
    ]
    subprocess.run([*command, "--output", tmp_path / "ids.npy", tmp_path / "text"], check=True)
    assert AutoTokenizer.from_pretrained(directory).decode(np.load(tmp_path / "ids.npy")) == "hello"
