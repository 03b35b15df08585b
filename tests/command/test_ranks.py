import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import (
    TrainingRun,
    find_free_port,
    launch_processes,
    wait_for_processes,
    write_small_model_config,
)
from safetensors.torch import load
from test_checkpoints import count_completed_steps, wait_until

# eps is large because Adam amplifies rounding error where the exact gradient is zero.
ADAMW = {"optimizer": {"params": {"eps": 1e-4, "weight_decay": 0.1}}, "train_batch_size": 24}


def assert_runs_close(run, expected, step_slice=slice(None)):
    for name in ("loss", "grad_norm"):
        assert run.get_metric_values(name) == pytest.approx(
            expected.get_metric_values(name)[step_slice], rel=1e-5
        )
    weights = load(run.weight_bytes)
    for name, value in load(expected.weight_bytes).items():
        assert torch.dist(weights[name], value) <= 1e-5 * value.norm(), name


@pytest.mark.parametrize(
    ("world_size", "extra_flags"),
    [(2, {}), (3, {"use_lamb": True, "gradient_accumulation_steps": 2}), (4, {})],
    ids=["2", "3-lamb-accumulated", "4"],
)
def test_each_stage_matches_single_rank_and_is_bitwise_independent_of_budget(
    world_size, extra_flags, run_training, small_model_flags
):
    flags = {**small_model_flags, "max_steps": 3, **extra_flags}
    single_rank = run_training(ADAMW, **flags)
    moment_bytes = 2 * len(single_rank.weight_bytes)
    recompute_config = ADAMW | {"chunktide": {"keep_regions": False}}
    for stage in range(4):
        resident = run_training(recompute_config, world_size=world_size, stage=stage, **flags)
        budget = resident.get_metric_values("device_peak_bytes")[-1] - 3 * moment_bytes // (
            4 * world_size if stage else 4
        )
        offloaded = run_training(
            ADAMW, world_size=world_size, stage=stage, device_budget=budget, **flags
        )
        assert (
            resident.get_metric_values("bytes_to_host")[-1]
            == 0
            < offloaded.get_metric_values("bytes_to_host")[-1]
        )
        assert (offloaded.history, offloaded.weight_bytes) == (
            resident.history,
            resident.weight_bytes,
        )
        assert_runs_close(offloaded, single_rank)
    retaining = run_training(ADAMW, world_size=world_size, stage=3, **flags)
    assert "2 of 2 regions keep" in retaining.process.stdout
    assert (retaining.history, retaining.weight_bytes) == (resident.history, resident.weight_bytes)


def test_masks_and_validation_loss_are_independent_of_world_size(run_training, tmp_path):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = write_small_model_config(
        tmp_path / "model", model_type="bert", vocab_size=257, **no_dropout
    )
    flags = {
        "model": model,
        "max_seq_length": 32,
        "max_steps": 3,
        "val_fraction": 0.01,
        "val_samples": 9,
    }
    single_rank, multi_rank = (
        run_training(ADAMW, **flags),
        run_training(ADAMW, world_size=3, stage=3, **flags),
    )
    for name in ("loss", "grad_norm"):
        assert multi_rank.get_metric_values(name) == pytest.approx(
            single_rank.get_metric_values(name), rel=1e-5
        )
    assert multi_rank.metrics[-1]["val_loss"] == pytest.approx(
        single_rank.metrics[-1]["val_loss"], rel=1e-5
    )


def test_two_rank_checkpoint_resumes_with_any_world_size(run_training, small_model_flags):
    uninterrupted = run_training(
        ADAMW, world_size=2, stage=3, max_steps=6, save_steps=3, **small_model_flags
    )
    flags = {
        "load_cp": uninterrupted.output_directory,
        "load_cp_id": 3,
        "max_steps": 6,
        **small_model_flags,
    }
    assert (
        run_training(ADAMW, world_size=2, stage=3, **flags).weight_bytes
        == uninterrupted.weight_bytes
    )
    for world_size, stage in [(1, 0), (3, 0), (3, 2), (3, 3)]:
        assert_runs_close(
            run_training(ADAMW, world_size=world_size, stage=stage, **flags),
            uninterrupted,
            slice(3, None),
        )


def test_stage_three_shards_state_and_sends_six_bytes_per_parameter(run_training, tmp_path):
    model = write_small_model_config(
        tmp_path / "model", hidden_size=128, intermediate_size=256, num_hidden_layers=24
    )
    flags = {"model": model, "max_seq_length": 4, "max_steps": 4, "bf16": True}
    single_rank = run_training(**flags)
    sizes = [weight.numel() for weight in load(single_rank.weight_bytes).values()]
    # One rank's activations, one layer's unsharded weights, and in-flight gathers and reductions.
    working_set_bytes = single_rank.metrics[-1]["device_peak_bytes"] - 14 * sum(sizes)
    working_set_bytes += 2 * sum(sizes) // 24 + 4 * 2 * max(sizes)
    for world_size in (2, 4):
        last_metrics = run_training(world_size=world_size, stage=3, **flags).metrics[-1]
        peak_bytes = last_metrics["device_peak_bytes"] + last_metrics["host_peak_bytes"]
        print(
            world_size,
            "ranks:",
            peak_bytes / (14 * sum(sizes) / world_size + working_set_bytes),
            last_metrics["bytes_to_ranks"] / sum(sizes),
        )
        assert peak_bytes <= 1.1 * (14 * sum(sizes) / world_size + working_set_bytes)
        assert last_metrics["bytes_to_ranks"] <= 6 * sum(sizes)


def test_comms_logger_delay_allreduce_and_communication_data_type_take_effect(
    run_training, small_model_flags, tmp_path
):
    flags = {"world_size": 2, "stage": 2, "max_steps": 3, **small_model_flags}
    logged = run_training(
        {"comms_logger": {"enabled": True, "verbose": True}},
        profile=tmp_path / "overlapped",
        **flags,
    )
    assert re.search(
        r"collectives \| reduce \| calls: 21 \| sent: [\d.]+ KiB", logged.process.stdout
    )
    assert "collective: gather, " in logged.process.stdout

    delayed = run_training(delay_allreduce=True, profile=tmp_path / "delayed", **flags)
    assert delayed.weight_bytes == logged.weight_bytes
    for name, overlaps in (("overlapped", True), ("delayed", False)):
        trace_json = (tmp_path / name / "trace.json").read_text()
        reduce_times = re.findall(r'"tid":6,"name":"gradients of [^"]*","ts":([\d.]+)', trace_json)
        backward_times = re.findall(r'"name":"backward[^"]*","ts":([\d.]+)', trace_json)
        assert (float(reduce_times[-21]) < float(backward_times[-1])) == overlaps

    bf16_run = run_training({"communication_data_type": "bf16"}, **flags)
    assert bf16_run.get_metric_values("bytes_to_ranks")[-1] == pytest.approx(
        0.75 * logged.get_metric_values("bytes_to_ranks")[-1], rel=0.03
    )
    assert bf16_run.get_metric_values("loss") == pytest.approx(
        logged.get_metric_values("loss"), rel=1e-3
    )


def test_ranks_on_one_machine_split_its_budgets(run_training, small_model_flags):
    config = {
        "use_fake_dist": True,
        "release_after_init": True,
        "client": {"opts": {"with_mem_saving_comm": True}},
    }
    run = run_training(
        config,
        world_size=2,
        max_steps=2,
        device_budget="8MiB",
        host_budget="64MiB",
        **small_model_flags,
    )
    assert re.search(r"stage 3.*of 4.00 MiB .* of 32.00 MiB", run.process.stdout, re.S)


def test_one_bit_adam_reduces_traffic_tenfold_and_matches_adam_loss(run_training, tmp_path):
    model = write_small_model_config(tmp_path / "model", hidden_size=64, intermediate_size=128)
    data = tmp_path / "chain.npy"
    # A Markov chain in which each token has four possible successors.
    generator = np.random.default_rng(0)
    successors = generator.integers(256, size=(256, 4))
    tokens = [0]
    for choice in generator.integers(4, size=200_000):
        tokens.append(successors[tokens[-1], choice])
    np.save(data, tokens)

    def train_with_optimizer(optimizer_type):
        config = {
            "optimizer": {"type": optimizer_type, "params": {"lr": 2e-3, "freeze_step": 100}},
            "scheduler": {
                "type": "WarmupDecayLR",
                "params": {
                    "warmup_num_steps": 50,
                    "warmup_max_lr": "auto",
                    "total_num_steps": "auto",
                },
            },
        }
        return run_training(
            config,
            world_size=2,
            model=model,
            data=data,
            max_seq_length=32,
            train_batch_size=16,
            max_steps=300,
            bf16=True,
        )

    adam, one_bit = train_with_optimizer("Adam"), train_with_optimizer("OneBitAdam")
    sent_bytes = one_bit.get_metric_values("bytes_to_ranks")
    losses = [np.mean(result.get_metric_values("loss")[-20:]) for result in (adam, one_bit)]
    print(
        "bytes",
        adam.get_metric_values("bytes_to_ranks")[-1],
        sent_bytes[99],
        sent_bytes[100],
        "losses",
        losses,
        one_bit.get_metric_values("loss")[99],
    )
    assert 10 * max(sent_bytes[100:]) <= min(
        sent_bytes[99], adam.get_metric_values("bytes_to_ranks")[-1]
    )
    assert losses[1] <= 1.05 * losses[0]


@pytest.mark.parametrize("killed_rank", [0, 2])
def test_peers_report_killed_rank(killed_rank, run_training, small_model_flags):
    command, output_directory = run_training.build_command(
        {"chunktide": {"timeout": 20}}, stage=3, max_steps=10**6, **small_model_flags
    )
    processes = launch_processes(command, 3)
    wait_until(lambda: count_completed_steps(output_directory) > 2, processes)
    processes[killed_rank].kill()
    for rank, result in enumerate(wait_for_processes(processes, check=False)):
        assert rank == killed_rank or (
            result.returncode == 1 and f"ranks: rank {killed_rank}" in result.stderr
        ), result.stderr


@pytest.mark.parametrize(
    "variable_names",
    [
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
        ("PMI_SIZE", "PMI_RANK"),
        ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ],
    ids=["open-mpi", "mpich", "srun"],
)
def test_mpi_and_slurm_environment_variables_are_recognized(
    variable_names, run_training, small_model_flags
):
    results = wait_for_processes(
        launch_processes(
            run_training.build_command(max_steps=1, **small_model_flags)[0], 2, variable_names
        )
    )
    assert "one of 2 ranks" in results[0].stdout
    assert "step 1/1" not in results[1].stdout


def test_restarted_ranks_rendezvous_in_store_with_stale_keys(run_training, small_model_flags):
    """Each torchrun agent counts only its own restarts, and the store outlives the ranks."""
    store = torch.distributed.TCPStore("127.0.0.1", find_free_port(), is_master=True)
    environment = os.environ | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    for restart_counts in ("00", "10"):
        command, output_directory = run_training.build_command(
            {"chunktide": {"timeout": 30}}, max_steps=1, **small_model_flags
        )
        processes = [
            subprocess.Popen(
                command, env=environment | {"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": count}
            )
            for rank, count in enumerate(restart_counts)
        ]
        wait_for_processes(processes)
        assert count_completed_steps(output_directory) == 1


def test_one_run_spans_two_torchrun_launchers(run_training, small_model_flags, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    flags = {"stage": 3, "max_steps": 3, **small_model_flags}
    command, output_directory = run_training.build_command(ADAMW, **flags)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=2",
        "--no-python",
    ]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    results = wait_for_processes(
        [launch_processes([*torchrun, f"--node-rank={node}", *command])[0] for node in range(2)]
    )
    assert (
        TrainingRun(output_directory, results[0]).weight_bytes
        == run_training(ADAMW, world_size=4, **flags).weight_bytes
    )
