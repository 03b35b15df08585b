import json
import random
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    TrainingRun,
    launch_processes,
    run_cli,
    wait_for_processes,
    write_small_model_config,
)
from safetensors.torch import load_file
from test_parity import load_pretrained_strictly, save_tiny_model

FIXTURES = ROOT / "tests/fixtures"
# Each step depends on restored state: the loss scale decreases and then increases, and the lr warms
# up. dropout_model_flags adds a dependency on the RNG state.
STATEFUL_CONFIG = {
    "fp16": {"enabled": True, "initial_scale_power": 20, "loss_scale_window": 4, "hysteresis": 1},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 1000}},
    "train_batch_size": 4,
    "gradient_accumulation_steps": 2,
}


@pytest.fixture
def dropout_model_flags(tmp_path):
    return {
        "model": write_small_model_config(tmp_path / "model", attention_dropout=0.1),
        "max_seq_length": 16,
    }


def list_checkpoints(run):
    return sorted(path.name for path in (run.output_directory / "checkpoints").iterdir())


def count_completed_steps(output_directory):
    path = output_directory / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def wait_until(condition, processes):
    while not condition():
        assert all(process.poll() is None for process in processes), wait_for_processes(processes)
        time.sleep(0.0002)


def test_resume_with_different_budget_is_bitwise_identical(run_training, dropout_model_flags):
    uninterrupted = run_training(STATEFUL_CONFIG, max_steps=20, **dropout_model_flags)
    assert len(set(uninterrupted.get_metric_values("loss_scale")[10:])) > 1
    resumed = run_training(
        STATEFUL_CONFIG, max_steps=10, save_steps=3, keep_checkpoints=3, **dropout_model_flags
    )
    assert list_checkpoints(resumed) == ["step-10", "step-6", "step-9"]
    run_training(
        STATEFUL_CONFIG,
        max_steps=20,
        resume=True,
        output_dir=resumed.output_directory,
        device_budget="300KiB",
        **dropout_model_flags,
    )
    assert resumed.get_metric_values("bytes_to_host")[-1] > 0
    assert (resumed.history, resumed.weight_bytes) == (
        uninterrupted.history,
        uninterrupted.weight_bytes,
    )


def test_resume_after_repeated_sigkill_is_bitwise_identical(run_training, dropout_model_flags):
    flags = {"max_steps": 400, **dropout_model_flags}
    uninterrupted = run_training(STATEFUL_CONFIG, **flags)
    command, output_directory = run_training.build_command(
        STATEFUL_CONFIG, save_steps=2, resume=True, **flags
    )

    def has_temporary_directory():
        return any(output_directory.glob("checkpoints/.draft-*"))

    generator = random.Random(0)
    interrupted_save_count = 0
    for kill_index in range(50):
        processes = launch_processes(command)
        target_step = count_completed_steps(output_directory) + generator.randint(1, 4)
        if kill_index % 10 == 0:
            time.sleep(generator.random() * 0.5)
        else:
            wait_until(lambda: count_completed_steps(output_directory) >= target_step, processes)  # noqa: B023
            if kill_index % 2:
                wait_until(has_temporary_directory, processes)
            time.sleep(generator.random() * 0.004)
        processes[0].kill()
        assert wait_for_processes(processes, check=False)[0].returncode == -signal.SIGKILL
        interrupted_save_count += has_temporary_directory()
    assert interrupted_save_count >= 5

    resumed = TrainingRun(output_directory, wait_for_processes(launch_processes(command))[0])
    assert "from random weights" not in resumed.process.stdout
    assert (resumed.history, resumed.weight_bytes) == (
        uninterrupted.history,
        uninterrupted.weight_bytes,
    )
    assert list_checkpoints(resumed) == ["step-398", "step-400"]


@pytest.mark.parametrize(("signal_number", "world_size"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_signal_to_any_rank_saves_checkpoint_and_exits(
    signal_number, world_size, run_training, dropout_model_flags
):
    command, output_directory = run_training.build_command(
        STATEFUL_CONFIG, max_steps=10**6, **dropout_model_flags
    )
    processes = launch_processes(command, world_size)
    wait_until(lambda: count_completed_steps(output_directory) >= 3, processes)
    processes[-1].send_signal(signal_number)
    assert [result.returncode for result in wait_for_processes(processes, check=False)] == [
        128 + signal_number
    ] * world_size

    last_step = count_completed_steps(output_directory)
    flags = {"max_steps": last_step + 3, "world_size": world_size, **dropout_model_flags}
    resumed = run_training(STATEFUL_CONFIG, resume=True, output_dir=output_directory, **flags)
    assert f"step-{last_step}: 3 steps" in resumed.process.stdout
    assert resumed.weight_bytes == run_training(STATEFUL_CONFIG, **flags).weight_bytes


def test_resume_skips_corrupt_checkpoint_and_fails_if_all_are_corrupt(
    run_training, small_model_flags
):
    run = run_training(max_steps=4, save_steps=2, **small_model_flags)
    expected_history = run.history
    flags = {
        "max_steps": 4,
        "resume": True,
        "output_dir": run.output_directory,
        **small_model_flags,
    }

    def corrupt_checkpoint(name):
        path = run.output_directory / "checkpoints" / name / "moment2-0.safetensors"
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")

    corrupt_checkpoint("step-4")
    assert "Falling back to step-2" in run_training(**flags).process.stderr
    assert run.history == expected_history
    corrupt_checkpoint("step-2")
    corrupt_checkpoint("step-4")
    process = run_training(check=False, **flags).process
    assert process.returncode == 1
    assert "error: the checkpoint is corrupt" in process.stderr
    assert (list_checkpoints(run), run.history) == (["step-2", "step-4"], expected_history)


def test_different_run_is_neither_resumed_nor_overwritten(
    run_training, small_model_flags, tmp_path
):
    checkpointed_run = run_training(max_steps=2, save_steps=1, **small_model_flags)
    uncheckpointed_run = run_training(max_steps=2, **small_model_flags)
    wider_model = write_small_model_config(tmp_path / "wider", intermediate_size=96)
    for run, overrides, message in [
        (checkpointed_run, {"resume": True, "seed": 1}, "a different --seed"),
        (checkpointed_run, {"resume": True, "model": wider_model}, "a different intermediate_size"),
        (checkpointed_run, {}, "--resume or --overwrite_output_dir"),
        (uncheckpointed_run, {"resume": True, "lr": 0.5}, "of another run"),
    ]:
        expected_history = run.history
        flags = {
            "max_steps": 2,
            "output_dir": run.output_directory,
            **small_model_flags,
            **overrides,
        }
        assert message in run_training(check=False, **flags).process.stderr
        assert run.history == expected_history

    run_training(
        max_steps=1,
        seed=1,
        output_dir=checkpointed_run.output_directory,
        overwrite_output_dir=True,
        **small_model_flags,
    )
    assert list_checkpoints(checkpointed_run) == []


def test_concurrent_runs_cannot_share_output_directory(run_training, small_model_flags):
    command, output_directory = run_training.build_command(
        max_steps=10**6, resume=True, **small_model_flags
    )
    processes = launch_processes(command)
    try:
        wait_until(lambda: count_completed_steps(output_directory) > 0, processes)
        assert (
            "another run is writing"
            in wait_for_processes(launch_processes(command), check=False)[0].stderr
        )
    finally:
        processes[0].kill()


def test_load_cp_supports_id_rewarmup_and_finetune(run_training, small_model_flags):
    config = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}}}
    original = run_training(config, max_steps=6, save_steps=3, **small_model_flags)
    resumed = run_training(
        config, max_steps=6, load_cp=original.output_directory, load_cp_id=3, **small_model_flags
    )
    assert resumed.history == [values[3:] for values in original.history]

    flags = {
        "load_training_checkpoint": original.output_directory,
        "rewarmup": True,
        "resume": True,
        **small_model_flags,
    }
    rewarmed = run_training(config, max_steps=9, **flags)
    run_training(config, max_steps=11, output_dir=rewarmed.output_directory, **flags)
    assert rewarmed.get_metric_values("step") == [7, 8, 9, 10, 11]
    assert rewarmed.get_metric_values("lr") == original.get_metric_values("lr")[:5]

    finetuned = run_training(
        config, max_steps=3, load_cp=original.output_directory, finetune=True, **small_model_flags
    )
    assert (
        finetuned.history
        == run_training(
            config, max_steps=3, **small_model_flags | {"model": original.output_directory}
        ).history
    )
    assert (
        "already at step 6"
        in run_training(
            max_steps=3, load_cp=original.output_directory, check=False, **small_model_flags
        ).process.stderr
    )


def test_export_of_tied_evicted_weights_loads_strictly_in_each_dtype(
    run_training, tokens_path, tmp_path
):
    model = save_tiny_model(tmp_path / "model", "gpt2")
    run = run_training(
        model=model, data=tokens_path, bf16=True, max_steps=3, save_steps=3, device_budget="350KiB"
    )
    assert run.get_metric_values("bytes_to_device")[-1] > 0
    masters = load_pretrained_strictly(run.output_directory).state_dict()
    for name, dtype in [("fp32", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16)]:
        run_cli("export", run.output_directory, tmp_path / name, dtype=name)
        exported = load_pretrained_strictly(tmp_path / name)
        assert exported.dtype == dtype
        torch.testing.assert_close(
            {key: value.float() for key, value in exported.state_dict().items()},
            masters,
            rtol=0 if name == "fp32" else torch.finfo(dtype).eps / 2,
            atol=0 if name == "fp32" else 1e-7,
        )
    assert (
        "already contains"
        in run_cli("export", run.output_directory, tmp_path / "bf16", check=False).stderr
    )
    assert "contains no checkpoint" in run_cli("export", model, tmp_path / "x", check=False).stderr


def test_format_version_1_checkpoint_exports_and_resumes(run_training, tmp_path):
    """The fixture is from two ranks at stage 3. The expected losses are their next two steps'."""
    checkpoint_directory = shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "stored")
    run_cli("export", checkpoint_directory, tmp_path / "model", dtype="fp32")
    shards = [load_file(checkpoint_directory / f"weights-{rank}.safetensors") for rank in range(2)]
    for name, weight in load_file(tmp_path / "model/model.safetensors").items():
        assert torch.equal(weight.flatten(), torch.cat([shard[name] for shard in shards]))
    assert json.loads((tmp_path / "model/config.json").read_text())["hidden_size"] == 8

    config = {
        "fp16": {"enabled": True},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
        "train_batch_size": 4,
    }
    run = run_training(
        config,
        model=tmp_path / "model",
        data=FIXTURES / "tokens.npy",
        load_cp=checkpoint_directory,
        max_steps=5,
    )
    assert run.get_metric_values("loss") == pytest.approx([3.179456, 3.190818], rel=1e-4)
    assert run.get_metric_values("lr") == pytest.approx(1e-3 * np.log10([3, 4]))
    assert run.get_metric_values("loss_scale") == [256, 256]
