import json
import os
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
CLI_PATH = Path(os.environ.get("CHUNKTIDE", ROOT / "build" / "chunktide"))


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch_processes(command, world_size=1, variable_names=("WORLD_SIZE", "RANK"), **options):
    """Starts one process per rank on loopback. `variable_names` name the world size and rank."""
    rendezvous = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environments = [
        {
            **rendezvous,
            variable_names[0]: str(world_size),
            variable_names[1]: str(rank),
            "OMP_NUM_THREADS": "1",
        }
        for rank in range(world_size)
    ]
    return [
        subprocess.Popen(
            command, env=os.environ | (environment if world_size > 1 else {}), **pipes | options
        )
        for environment in environments
    ]


def wait_for_processes(processes, check=True):
    results = []
    try:
        for process in processes:
            output = process.communicate(timeout=600)
            results.append(subprocess.CompletedProcess(process.args, process.returncode, *output))
    finally:
        for process in processes:
            process.kill()
    assert not check or not any(result.returncode for result in results), [
        result.stderr for result in results
    ]
    return results


def format_flags(flags):
    return [
        argument
        for name, value in flags.items()
        for argument in ([f"--{name}"] if value is True else [f"--{name}", str(value)])
    ]


def run_cli(*arguments, check=True, **flags):
    return wait_for_processes(
        launch_processes([CLI_PATH, *arguments, *format_flags(flags)]), check
    )[0]


def write_small_model_config(directory, **overrides):
    """Writes the config.json of a byte-level Llama, without weights, and returns `directory`."""
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": 256, **sizes, **overrides})
    )
    return directory


@dataclass
class TrainingRun:
    output_directory: Path
    process: subprocess.CompletedProcess

    @property
    def metrics(self):
        lines = (self.output_directory / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def get_metric_values(self, name):
        return [record[name] for record in self.metrics]

    @property
    def history(self):
        """The metrics that must not depend on placement, timing or interruptions."""
        return [
            self.get_metric_values(name)
            for name in ("step", "loss", "grad_norm", "lr", "loss_scale")
        ]

    @property
    def weight_bytes(self):
        return (self.output_directory / "model.safetensors").read_bytes()


class TrainingRunner:
    """Runs `chunktide train`. Keyword arguments become flags, and `config` the config file."""

    def __init__(self, directory):
        self.directory = directory
        self.run_count = 0

    def build_command(self, config=None, **flags):
        self.run_count += 1
        flags.setdefault("output_dir", self.directory / f"out{self.run_count}")
        if config is not None:
            flags["config-file"] = self.directory / f"config{self.run_count}.json"
            flags["config-file"].write_text(json.dumps(config))
        return [CLI_PATH, "train", "--no_cuda", *format_flags(flags)], flags["output_dir"]

    def __call__(self, config=None, check=True, world_size=1, **flags):
        command, output_directory = self.build_command(config, **flags)
        return TrainingRun(
            output_directory, wait_for_processes(launch_processes(command, world_size), check)[0]
        )


@pytest.fixture
def run_training(tmp_path):
    return TrainingRunner(tmp_path)


@pytest.fixture
def small_model_flags(tmp_path):
    """Flags that select a model whose training step takes milliseconds."""
    return {"model": write_small_model_config(tmp_path / "small"), "max_seq_length": 16}


@pytest.fixture
def tokens_path(tmp_path):
    """The path of a .npy file with 64 samples of 24 token ids in [0, 97)."""
    path = tmp_path / "tokens.npy"
    np.save(path, np.random.default_rng(0).integers(97, size=(64, 24)))
    return path


@pytest.fixture
def download_model():
    """A function that returns a Hugging Face model's directory, or skips the test on failure."""
    from huggingface_hub import snapshot_download

    def download_snapshot(name):
        patterns = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.*", "merges.txt"]
        try:
            return Path(snapshot_download(name, allow_patterns=patterns))
        except Exception as error:  # huggingface_hub's errors have no common base class.
            pytest.skip(f"cannot download {name}: {error}")

    return download_snapshot
