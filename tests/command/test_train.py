"""The output files and error messages of `chunktide train`."""

import json

import numpy as np
import pytest
from test_parity import load_pretrained_strictly, save_tiny_model


def test_default_preset_reduces_loss_while_offloading(run_training):
    run = run_training(max_steps=30)
    assert set(run.metrics[0]) == {
        "step",
        "loss",
        "grad_norm",
        "lr",
        "loss_scale",
        "skipped",
        "step_s",
        "device_peak_bytes",
        "host_peak_bytes",
        "bytes_to_device",
        "bytes_to_host",
    }
    assert run.get_metric_values("step") == list(range(1, 31))
    assert run.get_metric_values("loss")[-1] < 0.7 * run.get_metric_values("loss")[0]
    assert min(run.get_metric_values("bytes_to_host")) > 0
    assert "resident" in run.process.stdout
    assert "step 30/30" in run.process.stdout
    load_pretrained_strictly(run.output_directory)


@pytest.mark.parametrize("precision", [{}, {"bf16": {"enabled": True}}], ids=["fp32", "bf16"])
def test_saved_weights_are_bitwise_independent_of_placement(precision, run_training, tokens_path):
    def train_with_placement(**chunktide_section):
        config = {**precision, "chunktide": chunktide_section}
        return run_training(
            config, model="gpt2-tiny", data=tokens_path, max_steps=4, train_batch_size=2
        )

    resident = train_with_placement()
    state_offloaded = train_with_placement(device_budget="24MiB", chunk_size=1000, cpu_threads=3)
    weights_offloaded = train_with_placement(
        device_budget="5MiB", host_budget="64MiB", chunk_size=50000, cpu_threads=1
    )
    assert max(resident.get_metric_values("bytes_to_device")) == 0
    assert state_offloaded.metrics[-1]["bytes_to_device"] > 0
    assert weights_offloaded.metrics[-1]["bytes_to_device"] > 2 * 3_000_000
    for run in (state_offloaded, weights_offloaded):
        assert run.get_metric_values("grad_norm") == resident.get_metric_values("grad_norm")
        assert (run.output_directory / "model.safetensors").read_bytes() == (
            resident.output_directory / "model.safetensors"
        ).read_bytes()


def test_losses_depend_on_seed_but_not_on_data_format(run_training, tmp_path):
    text = (b"The quick brown fox jumps over the lazy dog. " * 20)[:800]
    ids = np.frombuffer(text, np.uint8)
    (tmp_path / "a.txt").write_bytes(text)
    ids.astype(np.uint16).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "flat.npy", ids.astype(">i4"))
    np.save(tmp_path / "rows.npy", ids.astype(np.int64).reshape(-1, 16))

    def get_losses(name, **flags):
        return run_training(
            model="llama-tiny", data=tmp_path / name, max_steps=2, max_seq_length=16, **flags
        ).get_metric_values("loss")

    assert (
        get_losses("a.txt")
        == get_losses("a.bin")
        == get_losses("flat.npy")
        == get_losses("rows.npy")
    )
    assert get_losses("a.txt") != get_losses("a.txt", seed=1)


def test_overflowing_step_is_reported_as_skipped(run_training, tokens_path):
    config = {"fp16": {"enabled": True, "initial_scale_power": 40, "hysteresis": 1}}
    run = run_training(config, model="llama-tiny", data=tokens_path, max_steps=2)
    assert run.get_metric_values("skipped") == [True, True]
    assert run.get_metric_values("grad_norm") == [None, None]
    assert run.get_metric_values("loss_scale") == [2**40, 2**39]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-100])


def update_json_file(path, **overrides):
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


# Each value is a function that corrupts an input file or returns invalid flags, and a substring of
# the expected error message.
INVALID_INPUTS = {
    "state over budget": (
        lambda model, data: {"device_budget": "400KiB", "host_budget": "1MiB"},
        "the model's state takes",
    ),
    "tensor over budget": (lambda model, data: {"device_budget": "10KiB"}, "Raise device_budget"),
    "activations over budget": (
        lambda model, data: {"device_budget": "400KiB", "train_batch_size": 64},
        "Activations take",
    ),
    "invalid size": (lambda model, data: {"device_budget": "lots"}, "is not a size"),
    "missing model": (lambda model, data: {"model": "absent"}, "neither a directory nor a preset"),
    "missing config": (
        lambda model, data: {"config-file": model / "absent.json"},
        "absent.json: No such file",
    ),
    "missing data": (lambda model, data: data.unlink(), "tokens.npy: No such file"),
    "truncated data": (
        lambda model, data: truncate_file(data),
        "tokens.npy: the file is truncated",
    ),
    "truncated weights": (
        lambda model, data: truncate_file(model / "model.safetensors"),
        "model.safetensors: the file is truncated",
    ),
    "truncated config": (
        lambda model, data: truncate_file(model / "config.json"),
        "config.json: line",
    ),
    "pickled weights": (
        lambda model, data: (
            (model / "model.safetensors").rename(model / "pytorch_model.bin") and None
        ),
        "has pytorch_model.bin",
    ),
    "token out of range": (
        lambda model, data: np.save(data, np.append(np.zeros(999, int), 97)),
        "position 999 is 97",
    ),
    "unsupported model type": (
        lambda model, data: update_json_file(model / "config.json", model_type="mamba"),
        '"mamba" is not supported',
    ),
    "shape mismatch": (
        lambda model, data: update_json_file(model / "config.json", intermediate_size=8),
        "config.json specifies",
    ),
    "fewer layers": (
        lambda model, data: update_json_file(model / "config.json", num_hidden_layers=2),
        "which the model in config.json lacks",
    ),
    "rejected key": (
        lambda model, data: {"config": {"optimizer": {"type": "Muon"}}},
        "optimizer.type",
    ),
}


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_prints_one_error_and_preserves_existing_output(
    case, run_training, tokens_path, tmp_path
):
    output_directory = tmp_path / "existing"
    output_directory.mkdir()
    existing_files = dict.fromkeys(
        ["metrics.jsonl", "model.safetensors", "config.json"], "existing"
    )
    for name, text in existing_files.items():
        (output_directory / name).write_text(text)
    model = save_tiny_model(tmp_path / "model")
    inject_error, message = INVALID_INPUTS[case]
    flags = {
        "model": model,
        "data": tokens_path,
        "max_steps": 2,
        **(inject_error(model, tokens_path) or {}),
    }

    process = run_training(
        output_dir=output_directory, overwrite_output_dir=True, check=False, **flags
    ).process
    assert process.returncode == 1
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1
    assert {file.name: file.read_text() for file in output_directory.iterdir()} == existing_files


def test_existing_run_is_replaced_only_with_overwrite_output_dir(run_training, tokens_path):
    flags = {"model": "llama-tiny", "data": tokens_path}
    original = run_training(max_steps=2, **flags)
    rejected = run_training(max_steps=1, output_dir=original.output_directory, check=False, **flags)
    assert "--overwrite_output_dir" in rejected.process.stderr
    assert len(original.metrics) == 2
    run_training(
        max_steps=1, output_dir=original.output_directory, overwrite_output_dir=True, **flags
    )
    assert len(original.metrics) == 1
