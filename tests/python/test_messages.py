"""Error and log messages, which name Python calls instead of C++ ones."""

import os
import re
import subprocess
import sys

import pytest
import torch
from conftest import launch_processes, wait_for_processes

import chunktide

CONFIG = {"gradient_accumulation_steps": 2, "chunktide": {"use_cuda": False}}
CPP_NAME = re.compile(r"::|\b(Backward|Step|Save|Load|HeldWeights|Placeholder)\b")


@pytest.fixture
def engine():
    engine = chunktide.initialize(model=torch.nn.Linear(4, 4), config=CONFIG)[0]
    yield engine
    engine.destroy()


def compute_loss(engine):
    return engine(torch.ones(4)).sum()


def assert_error_names(python_name, function, *args, **kwargs):
    with pytest.raises(RuntimeError, match=re.escape(python_name)) as error:
        function(*args, **kwargs)
    assert not CPP_NAME.search(str(error.value))


def test_loss_backward_error_names_engine_backward(engine):
    assert_error_names("engine.backward", compute_loss(engine).backward)


def test_non_scalar_loss_error_names_engine_backward(engine):
    assert_error_names("engine.backward", engine.backward, engine(torch.ones(4)))


def test_step_without_gradients_error_names_engine_step(engine):
    assert_error_names("engine.step", engine.optimizer.step)


def test_save_during_accumulation_error_names_save_checkpoint(engine, tmp_path):
    engine.backward(compute_loss(engine))
    assert_error_names("engine.save_checkpoint", engine.save_checkpoint, tmp_path)


def test_grad_access_error_names_engine_read(engine):
    engine.backward(compute_loss(engine))
    assert_error_names("engine.read", engine.module.weight.grad.norm)


def test_data_ptr_error_names_held(engine):
    assert_error_names("chunktide.held", engine.module.weight.data_ptr)


def test_meta_weight_error_names_a_working_placeholder():
    model = torch.nn.Linear(4, 4, bias=False, device="meta")
    assert_error_names(
        "torch.zeros(()).expand(shape)", chunktide.initialize, model=model, config=CONFIG
    )
    model.weight = torch.nn.Parameter(torch.zeros(()).expand(4, 4))
    engine = chunktide.initialize(model=model, config=CONFIG)[0]
    assert engine.read(model.weight, chunktide.Part.MASTER).equal(torch.zeros(4, 4))
    engine.destroy()


def test_plan_before_first_backward_names_engine_backward(engine):
    assert "engine.backward" in repr(engine.plan())


@pytest.mark.parametrize("level", ["INFO", "WARNING"])
def test_fallback_is_logged_only_at_info_level(level):
    script = "import chunktide, torch; chunktide.initialize(model=torch.nn.Linear(4, 4), config={})"
    environment = os.environ | {"TORCH_CPP_LOG_LEVEL": level, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert ("the device is emulated in RAM" in result.stderr) == (level == "INFO")


MISMATCH_SCRIPT = """
import chunktide, os, pytest, torch
rank = int(os.environ["RANK"])
config = {"chunktide": {"use_cuda": False}}
with pytest.raises(RuntimeError, match=r"model differs.*bias.4.* on rank 1 and null on rank 0"):
    chunktide.initialize(model=torch.nn.Linear(4, 4, bias=rank == 1), config=config)
with pytest.raises(RuntimeError, match="gradient_clipping is 0.5 on rank 1 and 1.0 on rank 0"):
    chunktide.initialize(
        model=torch.nn.Linear(4, 4), config=config | {"gradient_clipping": 1 / (rank + 1)}
    )
"""


def test_mismatch_between_ranks_names_the_key_and_both_values():
    wait_for_processes(launch_processes([sys.executable, "-c", MISMATCH_SCRIPT], 2))
