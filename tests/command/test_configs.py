import json
import subprocess

import pytest
from conftest import CLI_PATH, ROOT

CONFIGS = {path.stem: path for path in sorted((ROOT / "tests/configs").glob("*.json"))}


def run_check_config(path, *flags):
    return subprocess.run([CLI_PATH, "check-config", path, *flags], capture_output=True, text=True)


@pytest.mark.parametrize("name", CONFIGS)
def test_third_party_config_trains_unchanged(name, run_training):
    report = json.loads(run_check_config(CONFIGS[name], "--json").stdout)
    assert report["format"] == ("patrickstar" if "patrickstar" in name else "deepspeed")
    assert set(report["keys"].values()) <= {"applied", "planned"}

    run = run_training(
        cf=CONFIGS[name], model="llama-tiny", max_steps=8, max_seq_length=16, no_shuffle=True
    )
    assert run.get_metric_values("skipped").count(False) >= 3
    assert run.metrics[-1]["lr"] > 0
    warnings = run.process.stderr.splitlines()
    assert len(warnings) == len(set(warnings))


def test_rejected_key_is_reported_with_status_of_all_keys(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(CONFIGS["openfold-onebit-fp16"].read_text().replace("OneBitAdam", "OneBitLamb"))
    process = run_check_config(path, "--json")
    assert process.returncode == 1
    assert 'line 3: optimizer.type is "OneBitLamb"' in process.stderr
    key_statuses = json.loads(process.stdout)["keys"]
    assert key_statuses["optimizer.type"] == "refused"
    assert key_statuses["zero_optimization.overlap_comm"] == "planned"


def test_check_config_reports_one_bit_adam_replication_and_applies_world_size(tmp_path):
    process = run_check_config(CONFIGS["openfold-onebit-fp16"], "--json", "--ranks", "4")
    assert "replicated on every rank" in process.stderr
    assert json.loads(process.stdout)["resolved"]["distribution"]["stage"] == 0

    path = tmp_path / "config.json"
    path.write_text('{"train_batch_size": 16, "train_micro_batch_size_per_gpu": 2}')
    resolved = json.loads(run_check_config(path, "--json", "--ranks", "4").stdout)["resolved"]
    assert resolved["gradient_accumulation_steps"] == 2
    assert "the number of ranks (3)" in run_check_config(path, "--ranks", "3").stderr


def test_check_config_prints_key_statuses_and_resolved_settings(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(
        '{"Gradient_Cliping": 2, "train_batch_size": "6", "gradient_accumulation_steps": 3}'
    )
    process = run_check_config(path)
    assert process.returncode == 0
    assert "unknown  Gradient_Cliping" in process.stdout
    assert "Did you mean gradient_clipping?" in process.stderr
    assert json.loads(run_check_config(path, "--json").stdout)["resolved"]["micro_batch_size"] == 2


def test_auto_total_num_steps_resolves_to_step_count_of_run(run_training, tokens_path):
    auto_params = {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}
    config = {
        "optimizer": {"params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": auto_params},
    }
    run = run_training(config, model="llama-tiny", data=tokens_path, train_batch_size=8, lr=0.006)
    assert run.get_metric_values("lr") == pytest.approx(
        [0, 0, 0.006, 0.006, 0.005, 0.004, 0.003, 0.002]
    )
