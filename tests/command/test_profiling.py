import json
import re
from xml.etree import ElementTree

import pytest
import torch
from conftest import ROOT, run_cli, write_small_model_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

POLICIES = ["ours", "belady", "fifo", "lfu", "lru", "mru", "random"]


def run_simulate(*arguments, **flags):
    return json.loads(run_cli("simulate", *arguments, json=True, **flags).stdout)


def run_plan(**flags):
    return json.loads(run_cli("plan", json=True, check=False, **flags).stdout)


@pytest.mark.parametrize("policy", POLICIES)
def test_simulated_transfer_bytes_match_measured_bytes(policy, run_training, tmp_path):
    flags = {"model": "llama-tiny", "max_seq_length": 32, "max_steps": 5, "device_budget": "9MiB"}
    measured = run_training(policy=policy, profile=tmp_path / "same_budget", **flags).metrics[-1]
    expected = {key: measured[key] for key in ("bytes_to_device", "bytes_to_host")}
    assert (
        run_simulate(tmp_path / "same_budget")[0].items() >= {"policy": policy, **expected}.items()
    )
    if policy != "ours":  # The planner's result depends on the timings in the trace.
        run_training(profile=tmp_path / "large_budget", **flags | {"device_budget": "1GiB"})
        assert (
            run_simulate(tmp_path / "large_budget", policy=policy, device_budget="9MiB")[0].items()
            >= expected.items()
        )


def test_printed_lower_bound_is_valid_with_retained_activations(run_training, tmp_path):
    run_training(
        model="llama-tiny", max_seq_length=32, max_steps=4, device_budget="1GiB", profile=tmp_path
    )
    table = run_cli("simulate", tmp_path, policy="ours,lru").stdout
    planner, lru, lower_bound = (float(line.split()[-1]) for line in table.splitlines()[2:])
    assert 0 < lower_bound <= min(planner, lru)


def test_sweep_outputs_json_table_and_plot(run_training, tmp_path):
    run_training(model="llama-tiny", max_seq_length=32, max_steps=4, profile=tmp_path)
    trace = tmp_path / "trace.json"
    sweep_flags = {"policy": "all", "device_budget": "1MiB,9MiB,14MiB", "chunk_size": "4096,65536"}
    process = run_cli("simulate", trace, plot=tmp_path / "plot.svg", **sweep_flags)
    assert process.stdout.count("lower bound") == 4
    assert "a row is omitted" in process.stderr
    assert set(POLICIES) < set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    results = run_simulate(trace, **sweep_flags)
    assert [row["policy"] for row in results] == 4 * POLICIES
    assert all(row["bytes_to_device"] >= row["least_bytes_to_device"] > 0 for row in results)

    events = json.loads(trace.read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert tracks >= {
        "compute",
        "copy to device",
        "copy to host",
        "CPU update",
        "collectives",
        "stalls",
    }
    assert not re.search(r"<script|src=|href=|url\(", (tmp_path / "report.html").read_text())

    trace.write_bytes(trace.read_bytes()[:-500])
    assert "trace.json: the trace is corrupt" in run_cli("simulate", trace, check=False).stderr


@pytest.mark.parametrize("version", [1, 2])
def test_trace_of_each_format_version_loads(version):
    assert len(run_simulate(ROOT / f"tests/fixtures/trace-v{version}.json", policy="all")) == len(
        POLICIES
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"model": "llama-tiny", "train_batch_size": 16},
        {
            "model": "llama-tiny",
            "train_batch_size": 8,
            "bf16": True,
            "max_seq_length": 32,
            "gradient_accumulation_steps": 2,
        },
        {
            "model": "llama-tiny",
            "train_batch_size": 4,
            "device_budget": "26MiB",
            "policy": "belady",
        },
        {"model": "gpt2-tiny", "train_batch_size": 8, "max_seq_length": 256},
        {"model": "bert-tiny", "train_batch_size": 8, "use_lamb": True},
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_dry_runs_predict_measured_peak_memory(flags, run_training):
    measured = run_training(max_steps=4, **flags).metrics[-1]
    predicted = run_plan(no_cuda=True, **flags)
    print(
        predicted["device_peak_bytes"] / measured["device_peak_bytes"],
        predicted["step_s"] / measured["step_s"],
    )
    for key in ("device_peak_bytes", "host_peak_bytes"):
        assert predicted[key] == pytest.approx(measured[key], rel=0.05)


def test_largest_micro_batch_fits_and_ten_percent_more_does_not(run_training):
    flags = {"model": "llama-tiny", "max_seq_length": 32, "device_budget": "24MiB"}
    max_batch_size = run_plan(no_cuda=True, **flags)["largest_micro_batch"]
    run_training(train_batch_size=max_batch_size, max_steps=3, **flags)
    rejected = run_training(
        train_batch_size=max_batch_size + max_batch_size // 10 + 1,
        max_steps=3,
        check=False,
        **flags,
    )
    assert "device budget is too small" in rejected.process.stderr


def test_plan_supports_machine_descriptions_and_models_larger_than_ram(tmp_path):
    flags = {"model": "llama-70b", "machine": "h100", "bf16": True, "max_seq_length": 2048}
    assert "the model's state takes" in run_plan(**flags)["reason"]
    sharded = run_plan(ranks=8, stage=3, **flags)
    assert sharded["fits"]
    assert sharded["largest_micro_batch"] > 1
    assert sharded["bytes_to_ranks"] == pytest.approx(6 * 69e9 * 7 / 8, rel=0.02)

    (tmp_path / "machine.json").write_text('{"flops": 1e14, "upp": 2e10}')
    error = run_cli("plan", model="llama-1b", machine=tmp_path / "machine.json", check=False).stderr
    assert "Did you mean up?" in error


def test_flop_count_matches_pytorch_and_recomputation_is_reported(run_training, tmp_path):
    directory = write_small_model_config(tmp_path / "model")
    config = {
        "flops_profiler": {
            "enabled": True,
            "profile_step": 2,
            "module_depth": 4,
            "top_modules": 2,
            "output_file": str(tmp_path / "flops.txt"),
        },
        "activation_checkpointing": {"profile": True},
    }
    run = run_training(config, model=directory, max_seq_length=64, train_batch_size=3, max_steps=2)
    assert "recomputation | regions: 2 |" in run.process.stdout
    assert "inputs: 48.00 KiB" in run.process.stdout

    model = AutoModelForCausalLM.from_pretrained(run.output_directory).train()
    model.activation_checkpointing_enable({"use_reentrant": True})
    tokens = torch.zeros(3, 64, dtype=torch.long)
    # PyTorch's counter has no formula for the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens)
    expected_flops = {
        name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()
    }
    report = (tmp_path / "flops.txt").read_text()
    assert float(re.search(r"forward +(\d+)", report)[1]) == pytest.approx(
        expected_flops["Global"], rel=0.02
    )
    attention_flops = re.search(r"(\S+) +\S+% +model.layers.1.self_attn$", report, re.M)[1]
    assert float(attention_flops) == pytest.approx(
        expected_flops["LlamaForCausalLM.model.layers.1.self_attn"], rel=0.02
    )
    assert "q_proj" not in report
