"""The CLI resumes compatible checkpoints exactly, and rejects incompatible ones."""

import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT, TrainingRun, write_small_model_config
from test_parity import load_pretrained_strictly, save_tiny_model
from test_train import update_json_file

import chunktide

SCHEDULED_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "eps": 1e-4}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
    "train_batch_size": 2,
    "chunktide": {"use_cuda": False},
}


def test_resume_rejects_other_weights_and_any_changed_token(run_training, tmp_path):
    tokens = np.random.default_rng(0).integers(1, 97, size=200_000)
    np.save(tmp_path / "tokens.npy", tokens)
    tokens[2000] = 0
    np.save(tmp_path / "changed.npy", tokens)
    model = save_tiny_model(tmp_path / "model")
    flags = {"model": model, "data": tmp_path / "tokens.npy", "max_seq_length": 8, "resume": True}
    run = run_training(max_steps=1, **flags)
    flags |= {"output_dir": run.output_directory, "max_steps": 2}

    other_model = shutil.copytree(model, tmp_path / "other")
    shutil.copy(run.output_directory / "model.safetensors", other_model)
    for overrides, message in [
        ({"model": other_model}, "--model with different weights"),
        ({"data": tmp_path / "changed.npy"}, "a different --data"),
    ]:
        assert message in run_training(check=False, **flags | overrides).process.stderr
    resharded = save_tiny_model(tmp_path / "resharded", max_shard_size="100KB")
    assert run_training(**flags | {"model": resharded}).get_metric_values("step") == [1, 2]


def test_load_rejects_other_architecture_with_same_shapes(run_training, small_model_flags):
    run = run_training(max_steps=1, save_steps=1, **small_model_flags)
    update_json_file(small_model_flags["model"] / "config.json", num_attention_heads=4)
    flags = {"load_cp": run.output_directory, "max_steps": 2, **small_model_flags}
    assert "num_attention_heads" in run_training(check=False, **flags).process.stderr
    assert run_training(finetune=True, **flags).get_metric_values("step") == [1, 2]


@pytest.mark.parametrize("flag", ["resume", "load_cp"])
def test_cli_resumes_python_checkpoint_with_matching_results(
    flag, run_training, tokens_path, tmp_path
):
    directory = save_tiny_model(tmp_path / "model")
    model = load_pretrained_strictly(directory).train()
    model.model.norm.weight.requires_grad_(False)
    engine, *_ = chunktide.initialize(model=model, config=SCHEDULED_CONFIG)
    losses, lrs = [], []
    for step, batch in enumerate(torch.as_tensor(np.load(tokens_path)).split(2)[:6]):
        if step == 3:
            engine.save_checkpoint(tmp_path / "run/checkpoints")
        if step == 4:
            engine.save_checkpoint(tmp_path / "run/checkpoints", "snapshot", save_latest=False)
        labels = batch.masked_fill(batch == model.config.pad_token_id, -100)
        loss = engine(input_ids=batch, labels=labels).loss
        losses.append(loss.item())
        lrs.append(engine.get_lr()[0])
        engine.backward(loss)
        engine.step()
    engine.destroy()

    source_flags = {"resume": True, "output_dir": tmp_path / "run"}
    if flag == "load_cp":
        source_flags = {"load_cp": tmp_path / "run", "load_cp_id": 3}
    run = run_training(
        SCHEDULED_CONFIG,
        model=directory,
        data=tokens_path,
        no_shuffle=True,
        max_steps=6,
        **source_flags,
    )
    assert run.get_metric_values("lr") == pytest.approx(lrs[3:])
    assert run.get_metric_values("loss") == pytest.approx(losses[3:], rel=1e-5)
    torch.testing.assert_close(
        load_pretrained_strictly(run.output_directory).state_dict(),
        model.state_dict(),
        rtol=0,
        atol=1e-4,
    )


def test_lr_set_in_python_is_restored_unless_flag_overrides_it(run_training, tokens_path, tmp_path):
    directory = save_tiny_model(tmp_path / "model")
    config = {"chunktide": {"use_cuda": False}}
    engine, *_ = chunktide.initialize(model=load_pretrained_strictly(directory), config=config)
    engine.optimizer.param_groups[0]["lr"] = 0.25
    batch = torch.as_tensor(np.load(tokens_path)[:1])
    engine.backward(engine(input_ids=batch, labels=batch).loss)
    engine.step()
    engine.save_checkpoint(tmp_path / "saved")
    engine.destroy()
    flags = {"model": directory, "data": tokens_path, "load_cp": tmp_path / "saved", "max_steps": 2}
    run = run_training(**flags)
    assert run.get_metric_values("lr") == [0.25]
    assert "the lr stays at 0.25" in run.process.stderr
    assert run_training(lr=0.5, **flags).get_metric_values("lr") == [0.5]


def test_rejects_checkpoint_with_parameter_groups_or_in_output_directory(run_training, tmp_path):
    directory = save_tiny_model(tmp_path / "model")
    model = load_pretrained_strictly(directory)
    first_weight, *other_weights = model.parameters()
    optimizer = torch.optim.AdamW(
        [{"params": [first_weight], "weight_decay": 0}, {"params": other_weights}]
    )
    engine, *_ = chunktide.initialize(
        model=model, optimizer=optimizer, config={"chunktide": {"use_cuda": False}}
    )
    engine.save_checkpoint(tmp_path / "saved")
    engine.destroy()
    np.save(tmp_path / "tokens.npy", np.arange(97))
    flags = {"model": directory, "data": tmp_path / "tokens.npy", "max_seq_length": 8}
    for source_flags, message in [
        ({"load_cp": tmp_path / "saved"}, "2 parameter groups"),
        ({"resume": True, "output_dir": tmp_path / "saved"}, "Pass that directory to --load_cp"),
    ]:
        assert message in run_training(check=False, **flags, **source_flags).process.stderr


def test_run_of_version_0_2_on_built_in_text_resumes(run_training, tmp_path):
    """The fixture has a checkpoint of step 2, and metrics for steps 1 to 4."""
    output_directory = shutil.copytree(ROOT / "tests/fixtures/run-v0.2", tmp_path / "run")
    expected_losses = TrainingRun(output_directory, None).get_metric_values("loss")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    model = write_small_model_config(tmp_path / "model", **sizes)
    run = run_training(
        model=model, max_seq_length=16, max_steps=4, resume=True, output_dir=output_directory
    )
    assert "step-2: 2 steps" in run.process.stdout
    assert run.get_metric_values("loss") == pytest.approx(expected_losses, rel=1e-6)
