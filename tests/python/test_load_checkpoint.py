"""A checkpoint saved through any interface restores the complete state in any other."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import (
    create_config,
    create_engine,
    create_tiny_llama,
    create_trainer,
    get_logged_values,
    train_engine,
)

import chunktide
from chunktide.transformers import Trainer

SCHEDULE = {
    "type": "WarmupLR",
    "params": {"warmup_num_steps": 10, "warmup_max_lr": 0.01, "warmup_type": "linear"},
}


def get_scheduled_lr(step):
    """Returns SCHEDULE's lr for the 1-based `step`."""
    return pytest.approx(0.01 * max(step - 2, 0) / 10)


@pytest.mark.filterwarnings("ignore:.*other parameter groups")
def test_checkpoint_round_trips_between_cli_engine_and_trainer(run_training, tokens_path, tmp_path):
    create_tiny_llama().save_pretrained(tmp_path / "model")
    flags = {
        "config": create_config(scheduler=SCHEDULE),
        "model": tmp_path / "model",
        "data": tokens_path,
    }
    flags["config"].pop("chunktide")
    run = run_training(**flags, max_steps=3, save_steps=3)

    engine = create_engine(create_tiny_llama(), scheduler=SCHEDULE)
    engine.load_checkpoint(run.output_directory / "checkpoints")
    train_engine(engine, step_count=1)
    assert (engine.global_steps, engine.last_step.lr) == (4, get_scheduled_lr(4))
    engine.save_checkpoint(tmp_path / "python")
    run = run_training(**flags, max_steps=5, load_cp=tmp_path / "python")
    assert run.get_metric_values("lr") == [get_scheduled_lr(5)]

    arguments = {"max_steps": 6, "max_grad_norm": 1}
    config = create_config(scheduler=SCHEDULE)
    trainer = create_trainer(
        Trainer, create_tiny_llama(), tmp_path / "hf", arguments, config=config
    )
    trainer.train(tmp_path / "python")
    assert get_logged_values(trainer, "learning_rate") == [get_scheduled_lr(5), get_scheduled_lr(6)]
    assert trainer.optimizer.state_dict()["state"][0]["step"] == 6

    run = run_training(**flags, max_steps=7, load_cp=tmp_path / "hf/checkpoint-6")
    assert run.get_metric_values("lr") == [get_scheduled_lr(7)]
    engine.load_checkpoint(tmp_path / "hf/checkpoint-6")
    assert engine.get_lr() == [get_scheduled_lr(7)]
    torch.testing.assert_close(
        engine.optimizer.state_dict()["state"], trainer.optimizer.state_dict()["state"]
    )
    with pytest.raises(ValueError, match="checkpoint-6 does"):
        engine.load_checkpoint(tmp_path / "hf")


def test_scheduler_without_saved_state_is_stepped_to_the_checkpoint(tmp_path):
    source = create_engine(create_tiny_llama(), scheduler=SCHEDULE)
    train_engine(source, step_count=3)
    source.save_checkpoint(tmp_path)
    engine, *_ = chunktide.initialize(
        model=create_tiny_llama(),
        config=create_config(),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )
    engine.load_checkpoint(tmp_path)
    assert engine.get_lr() == [1e-3 / 8]


def test_latest_file_selects_the_default_checkpoint(tmp_path):
    engine = create_engine(torch.nn.Linear(2, 2))
    engine.save_checkpoint(tmp_path, "snapshot", save_latest=False)
    with pytest.warns(UserWarning, match="has no latest checkpoint"):
        assert engine.load_checkpoint(tmp_path) == (None, None)
    for tag in ("first", "second"):
        engine.save_checkpoint(tmp_path, tag)
    engine.save_checkpoint(tmp_path, "best", save_latest=False, keep=1)
    assert (tmp_path / "latest").read_text() == "second"
    assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "second")

    (tmp_path / "latest").write_text("first\n")
    assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "second")
    engine.save_checkpoint(tmp_path, "latest")
    assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "latest")


def test_path_without_a_checkpoint_warns_or_raises(tmp_path):
    engine = create_engine(torch.nn.Linear(2, 2))
    engine.save_checkpoint(tmp_path, "tag")
    with pytest.warns(UserWarning, match="absent does not exist"):
        assert engine.load_checkpoint(tmp_path / "absent") == (None, None)
    with pytest.raises(NotADirectoryError):
        engine.load_checkpoint(tmp_path / "tag/manifest.json")
    with pytest.raises(RuntimeError, match="no checkpoint named other"):
        engine.load_checkpoint(tmp_path, "other")
    with pytest.raises(ValueError, match="non-empty"):
        engine.save_checkpoint("")


class CountingLinear(torch.nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_extra_state_is_restored_and_must_match(tmp_path):
    source, target = (create_engine(torch.nn.Sequential(CountingLinear(2, 2))) for _ in range(2))
    source.module[0].count = 3
    source.save_checkpoint(tmp_path)
    target.load_checkpoint(tmp_path, load_module_only=True)
    assert target.module[0].count == 3
    with pytest.raises(RuntimeError, match=r"extra state for the modules \['0'\]"):
        create_engine(torch.nn.Sequential(torch.nn.Linear(2, 2))).load_checkpoint(tmp_path)


def test_different_architecture_with_same_shapes_is_rejected(tmp_path):
    create_engine(create_tiny_llama()).save_checkpoint(tmp_path)
    with pytest.raises(RuntimeError, match="hidden_act is 'silu' in the checkpoint and 'relu'"):
        create_engine(create_tiny_llama(hidden_act="relu")).load_checkpoint(tmp_path)
    long_context_engine = create_engine(create_tiny_llama(rope_parameters={"rope_theta": 5e5}))
    with pytest.raises(RuntimeError, match=r"rope_parameters\.rope_theta"):
        long_context_engine.load_checkpoint(tmp_path)
    assert long_context_engine.load_checkpoint(tmp_path, load_module_only=True)[0]
    assert create_engine(create_tiny_llama(attention_dropout=0.5)).load_checkpoint(tmp_path)[0]


def test_non_strict_load_matches_load_state_dict(tmp_path):
    source = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.PReLU())
    target = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh(), torch.nn.BatchNorm1d(2))
    expected = copy.deepcopy(target.state_dict() | source[:1].state_dict())
    create_engine(source).save_checkpoint(tmp_path)
    engine = create_engine(target)
    with pytest.raises(RuntimeError, match=r"it lacks 2\.weight"):
        engine.load_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path, load_module_strict=False)
    torch.testing.assert_close(target.state_dict(), expected)


def test_excluded_frozen_weights_are_not_stored_and_stay_unchanged(tmp_path):
    source, target = (
        torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2))
        for _ in range(2)
    )
    expected = source.state_dict() | target[:1].state_dict()
    create_engine(source).save_checkpoint(tmp_path, "tag", exclude_frozen_parameters=True)
    manifest = json.loads((tmp_path / "tag/manifest.json").read_text())
    assert list(manifest["weights"]) == ["1.bias", "1.weight"]
    create_engine(target).load_checkpoint(tmp_path)
    torch.testing.assert_close(target.state_dict(), expected)
    with pytest.raises(RuntimeError, match="without the frozen weight"):
        chunktide.export(tmp_path, tmp_path / "export")


def test_concurrent_saves_to_one_directory_all_load(tmp_path):
    engines = [create_engine(torch.nn.Linear(64, 64)) for _ in range(2)]

    def save_repeatedly(index):
        for step in range(10):
            engines[index].save_checkpoint(tmp_path, f"{index}-{step}", {"index": index})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save_repeatedly, range(2)))
    for index in range(2):
        for step in range(10):
            assert engines[0].load_checkpoint(tmp_path, f"{index}-{step}")[1] == {"index": index}
    assert engines[0].load_checkpoint(tmp_path)[0].endswith("-9")
