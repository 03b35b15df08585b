"""Compares chunktide with DeepSpeed as the reference implementation."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import chunktide

os.environ["DS_ACCELERATOR"] = "cpu"
schedules = pytest.importorskip("deepspeed.runtime.lr_schedules")
scalers = pytest.importorskip("deepspeed.runtime.fp16.loss_scaler")


def test_script_gives_same_results_with_deepspeed_and_chunktide(tmp_path):
    def run_script(module):
        script = Path(__file__).with_name("deepspeed_script.py")
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
        ]
        # DeepSpeed compiles an extension with the ninja that is installed in the same environment.
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        output = subprocess.check_output(
            [*launcher, script, module, tmp_path / module],
            text=True,
            timeout=600,
            env={**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo"},
        )
        return json.loads(output.partition("RESULTS")[2].splitlines()[0])

    assert run_script("chunktide") == pytest.approx(run_script("deepspeed"), rel=1e-5)


def sample_scheduler_params(scheduler_type, rng):
    """Omits each optional parameter with probability 0.5, and favors boundary values."""
    sample_step_count = lambda: rng.choice([1, 2, 3, 7, 20, 33])  # noqa: E731
    sample_lr = lambda: rng.choice([0.0, 1e-4, 0.02, [0.001, 0.003]])  # noqa: E731
    warmup = {"warmup_num_steps": sample_step_count(), "warmup_type": rng.choice(["log", "linear"])}
    total = {"total_num_steps": sample_step_count()}
    required, optional = {
        "WarmupLR": ({}, {**warmup, "warmup_min_lr": sample_lr(), "warmup_max_lr": sample_lr()}),
        "WarmupDecayLR": (
            total,
            {**warmup, "warmup_min_lr": sample_lr(), "warmup_max_lr": sample_lr()},
        ),
        "WarmupCosineLR": (
            total,
            {**warmup, "warmup_min_ratio": rng.random(), "cos_min_ratio": rng.choice([0, 0.1, 1])},
        ),
        "LRRangeTest": (
            {},
            {
                "lr_range_test_min_lr": sample_lr(),
                "lr_range_test_step_size": sample_step_count(),
                "lr_range_test_step_rate": rng.random(),
                "lr_range_test_staircase": True,
            },
        ),
        "OneCycle": (
            {"cycle_min_lr": sample_lr(), "cycle_max_lr": sample_lr()},
            {
                "cycle_first_step_size": sample_step_count(),
                "cycle_second_step_size": rng.choice([0, 1, 9]),
                "cycle_first_stair_count": sample_step_count(),
                "cycle_second_stair_count": rng.choice([0, 4]),
                "decay_step_size": sample_step_count(),
                "decay_lr_rate": rng.random(),
                "decay_mom_rate": 0.001,
                "cycle_momentum": False,
                "cycle_min_mom": [0.5, 0.6],
                "cycle_max_mom": 0.7,
            },
        ),
    }[scheduler_type]
    optional["last_batch_iteration"] = rng.choice([-1, 0, 5])
    return required | {key: value for key, value in optional.items() if rng.random() < 0.5}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "scheduler_type", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "LRRangeTest", "OneCycle"]
)
def test_scheduler_matches_deepspeed_at_every_step(scheduler_type):
    for seed in range(100):
        params = sample_scheduler_params(scheduler_type, random.Random(seed))
        model = torch.nn.Linear(1, 1)
        groups = [{"params": model.weight, "lr": 0.5}, {"params": model.bias, "lr": 0.25}]
        reference_optimizer = torch.optim.Adam([dict(group) for group in groups])
        reference = getattr(schedules, scheduler_type)(reference_optimizer, **params)
        config = {
            "scheduler": {"type": scheduler_type, "params": params},
            "chunktide": {"use_cuda": False},
        }
        engine, optimizer, _, scheduler = chunktide.initialize(
            model=model, model_parameters=groups, config=config
        )
        engine.destroy()
        for step in range(4100 if seed < 5 else 80):
            actual, expected = (
                [value for group in owner.param_groups for value in (group["lr"], *group["betas"])]
                for owner in (optimizer, reference_optimizer)
            )
            assert actual == pytest.approx(expected, rel=1e-9, abs=1e-17), (params, step)
            reference.step()
            scheduler.step()


@pytest.mark.filterwarnings("ignore:step .* was skipped")
def test_loss_scale_matches_deepspeed_exactly(monkeypatch):
    monkeypatch.setattr(scalers.dist, "get_rank", lambda: 1)
    for seed in range(60):
        rng = random.Random(seed)
        initial_scale_power, window, min_scale, hysteresis = (
            rng.randint(4, 12),
            rng.randint(1, 6),
            rng.choice([1, 3]),
            rng.randint(1, 3),
        )
        is_consecutive, overflow_probability = rng.random() < 0.5, rng.random() / 2
        reference = scalers.DynamicLossScaler(
            2**initial_scale_power, window, min_scale, hysteresis, is_consecutive
        )
        fp16 = {
            "enabled": True,
            "initial_scale_power": initial_scale_power,
            "loss_scale_window": window,
            "min_loss_scale": min_scale,
            "hysteresis": hysteresis,
            "consecutive_hysteresis": is_consecutive,
        }
        engine, *_ = chunktide.initialize(
            model=torch.nn.Linear(1, 1), config={"fp16": fp16, "chunktide": {"use_cuda": False}}
        )
        for _ in range(80):
            overflow, expected_scale = rng.random() < overflow_probability, reference.cur_scale
            engine.backward(engine.weight.float().sum() * (float("inf") if overflow else 0))
            try:
                reference.update_scale(overflow)
            except Exception:  # DeepSpeed raises the base class.
                with pytest.raises(RuntimeError, match="lowest loss scale"):
                    engine.step()
                break
            engine.step()
            assert (engine.last_step.loss_scale, engine.last_step.skipped) == (
                expected_scale,
                overflow,
            ), seed
