"""Two ranks share one GPU, which checks results but not speed."""

import json
import sys

import pytest
from conftest import CLI_PATH, format_flags, launch_processes, wait_for_processes
from cuda_harness import requires_real_gpu

pytestmark = requires_real_gpu

CONFIG = {
    "train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"eps": 1e-4}},
    "chunktide": {"share_gpu": True, "device_budget": "1GiB", "timeout": 60},
}

# The caller's communicator runs between layers, while the engine's gathers are in flight.
CALLER_COLLECTIVES_SCRIPT = """
import json, os, sys
os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo")
import chunktide, torch
torch.distributed.init_process_group("cuda:nccl,cpu:gloo")
total = torch.zeros(1 << 16, device="cuda")

def add_ones(*_):
    ones = torch.ones_like(total)
    torch.distributed.all_reduce(ones)
    total.add_(ones)

model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
for layer in model:
    layer.register_forward_hook(add_ones)
config = json.loads(sys.argv[1]) | {"zero_optimization": {"stage": 3}}
engine = chunktide.initialize(model=model, config=config)[0]
for _ in range(10):
    engine.backward(engine(torch.ones(2, 512, device="cuda")).sum())
    engine.step()
print(int(total[0]))
engine.destroy()
torch.distributed.destroy_process_group()
"""


def train_with_cli(working_directory, world_size, **flags):
    (working_directory / "config.json").write_text(json.dumps(CONFIG))
    flags |= {
        "cf": working_directory / "config.json",
        "max_steps": 5,
        "output_dir": working_directory / "out",
    }
    wait_for_processes(launch_processes([CLI_PATH, "train", *format_flags(flags)], world_size))
    steps = map(json.loads, (working_directory / "out/metrics.jsonl").read_text().splitlines())
    return [step[key] for step in steps for key in ("loss", "grad_norm")]


@pytest.fixture(scope="module")
def single_rank_metrics(tmp_path_factory):
    return train_with_cli(tmp_path_factory.mktemp("single_rank"), 1)


@pytest.mark.parametrize("stage", range(4))
def test_two_ranks_match_single_rank(stage, single_rank_metrics, tmp_path):
    metrics = train_with_cli(tmp_path, 2, stage=stage, optimize_on_cpu=True, save_steps=3)
    assert metrics == pytest.approx(single_rank_metrics, rel=1e-4)


def test_caller_collectives_complete_concurrently_with_engine_collectives():
    command = [sys.executable, "-c", CALLER_COLLECTIVES_SCRIPT, json.dumps(CONFIG)]
    for result in wait_for_processes(launch_processes(command, 2)):
        assert int(result.stdout.split()[-1]) == 10 * 8 * 2
