"""Compares chunktide.transformers.Trainer with transformers.Trainer."""

import copy
import re
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from conftest import ROOT
from harness import (
    assert_same_weights,
    create_llama,
    create_tiny_llama,
    create_trainer,
    get_logged_values,
)
from test_export import assert_same_logits, create_mixtral, load_pretrained_strictly

from chunktide import Part
from chunktide.transformers import Trainer

METRICS = ("loss", "grad_norm", "learning_rate")


def create_lora(dtype=torch.float32):
    model = peft.get_peft_model(create_tiny_llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    return model.to(dtype)


def assert_same_training(run_trainer, tmp_path, create_model=create_tiny_llama, arguments=()):
    """Calls `run_trainer` with a trainer of each class, then compares metrics and weights."""
    trainers = [
        create_trainer(trainer_class, create_model(), tmp_path / str(index), arguments)
        for index, trainer_class in enumerate((Trainer, hf.Trainer))
    ]
    for trainer in trainers:
        run_trainer(trainer)
    actual, expected = trainers
    assert get_logged_values(actual, *METRICS) == pytest.approx(
        get_logged_values(expected, *METRICS), rel=1e-4
    )
    assert_same_weights(actual.model, expected.model, 1e-4)


def test_model_and_arguments_may_change_between_evaluate_and_train(tmp_path):
    def run_trainer(trainer):
        trainer.model.model.layers.requires_grad_(False)
        trainer.evaluate()
        trainer.model.model.layers.requires_grad_(True)
        trainer.model.lm_head = copy.deepcopy(create_tiny_llama().lm_head)
        trainer.args.learning_rate = 0.05
        trainer.train()

    assert_same_training(run_trainer, tmp_path)


def test_second_train_preserves_moments_and_applies_new_arguments(tmp_path):
    def run_trainer(trainer):
        trainer.train()
        trainer.args.max_grad_norm = 0.01
        trainer.train()

    assert_same_training(run_trainer, tmp_path)


def test_overridden_create_optimizer_with_parameter_subset_matches_transformers(tmp_path):
    def run_trainer(trainer):
        def create_optimizer():
            trainer.optimizer = torch.optim.AdamW(trainer.model.lm_head.parameters(), eps=1e-4)

        trainer.create_optimizer = create_optimizer
        trainer.train()

    assert_same_training(run_trainer, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_resumes_bitwise_after_evaluate_and_after_train(dtype, tmp_path):
    expected, actual = (
        create_trainer(Trainer, create_lora(dtype), tmp_path / name, {"bf16": True})
        for name in ("uninterrupted", "resumed")
    )
    expected.train()
    checkpoint = tmp_path / "uninterrupted/checkpoint-2"
    stored_weights = safetensors.torch.load_file(checkpoint / "global_step2/weights-0.safetensors")
    assert all("lora_" in name for name in stored_weights)
    actual.evaluate()
    for _ in range(2):
        actual.train(str(checkpoint))
        assert get_logged_values(actual, *METRICS) == get_logged_values(expected, *METRICS)


@pytest.mark.parametrize("create_model", [create_tiny_llama, create_lora, create_mixtral])
def test_checkpoint_of_transformers_trainer_resumes(create_model, tmp_path):
    expected, actual = (
        create_trainer(trainer_class, create_model(), tmp_path)
        for trainer_class in (hf.Trainer, Trainer)
    )
    expected.train()
    actual.train(str(tmp_path / "checkpoint-2"))
    assert get_logged_values(actual, *METRICS) == pytest.approx(
        get_logged_values(expected, *METRICS), rel=1e-4
    )
    assert actual.engine.global_steps == 4


def test_checkpoint_of_version_0_2_resumes(tmp_path):
    trainer = create_trainer(Trainer, create_tiny_llama(), tmp_path, {"bf16": True})
    checkpoint_directory = ROOT / "tests/fixtures/trainer-checkpoint-0.2"
    expected_state = torch.load(checkpoint_directory / "optimizer.pt")["state"]

    class StateCheck(hf.TrainerCallback):
        def on_train_begin(self, *_args, optimizer, **_kwargs):
            torch.testing.assert_close(
                optimizer.state_dict()["state"], expected_state, rtol=0, atol=0
            )

    trainer.add_callback(StateCheck)
    trainer.train(str(checkpoint_directory))
    # The original run's METRICS for steps 3 and 4.
    expected = [4.59501, 1.02489, 0.005, 4.55106, 1.08163, 0.0025]
    assert get_logged_values(trainer, *METRICS)[6:] == pytest.approx(expected, rel=5e-3)


def test_checkpoint_without_optimizer_state_or_of_another_model_is_rejected(tmp_path):
    create_trainer(Trainer, create_tiny_llama(), tmp_path).train()
    checkpoint = tmp_path / "checkpoint-2"

    def resume_training(trainer_class=Trainer, **overrides):
        create_trainer(trainer_class, create_tiny_llama(**overrides), tmp_path).train(
            str(checkpoint)
        )

    with pytest.raises(RuntimeError, match="another model's checkpoint"):
        resume_training(num_hidden_layers=2)
    with pytest.raises(ValueError, match="parameter groups"):
        resume_training(hf.Trainer)
    shutil.rmtree(checkpoint / "global_step2")
    with pytest.raises(ValueError, match="global_step directory is missing"):
        resume_training()
    (checkpoint / "optimizer.pt").unlink()
    with pytest.raises(ValueError, match=r"has no optimizer\.pt"):
        resume_training()
    (checkpoint / "global_step2").mkdir()
    (checkpoint / "global_step2/mp_rank_00_model_states.pt").touch()
    with pytest.raises(ValueError, match="DeepSpeed's checkpoints"):
        resume_training()


@pytest.mark.parametrize("create_model", [create_tiny_llama, create_mixtral])
def test_save_model_writes_master_weights_under_transformers_names(create_model, tmp_path):
    create_model().save_pretrained(tmp_path / "expected")
    trainer = create_trainer(Trainer, create_model(), tmp_path / "actual", {"bf16": True})
    trainer.train()
    trainer.save_model()
    actual_names, expected_names = (
        safetensors.torch.load_file(tmp_path / name / "model.safetensors").keys()
        for name in ("actual", "expected")
    )
    assert actual_names == expected_names
    trainer.engine.destroy()
    loaded = load_pretrained_strictly(tmp_path / "actual")
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_best_adapter_is_loaded_and_saved_in_fp32(save_only_model, tmp_path):
    arguments = {
        "bf16": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "metric_for_best_model": "remaining",
        "save_only_model": save_only_model,
    }
    trainer = create_trainer(
        Trainer,
        create_lora(),
        tmp_path,
        arguments,
        compute_metrics=lambda _: {"remaining": 4 - trainer.state.global_step},
    )
    trainer.train()
    trainer.save_model()
    trainer.model.save_pretrained(tmp_path / "direct")
    final, direct, best = (
        safetensors.torch.load_file(tmp_path / name / "adapter_model.safetensors")
        for name in (".", "direct", "checkpoint-2")
    )
    torch.testing.assert_close([final, direct], [best, best], rtol=0, atol=0)
    trainer.engine.destroy()
    assert_same_logits(peft.PeftModel.from_pretrained(create_tiny_llama(), tmp_path), trainer.model)


def test_jit_checkpoint_requested_during_backward_is_saved_after_the_update(tmp_path):
    arguments = {"enable_jit_checkpoint": True, "save_strategy": "no"}
    trainer = create_trainer(Trainer, create_tiny_llama(), tmp_path, arguments)
    callbacks = trainer.callback_handler.callbacks
    (manager,) = (
        callback.jit_manager for callback in callbacks if hasattr(callback, "jit_manager")
    )
    trainer.model.register_forward_hook(
        lambda *_: setattr(manager, "is_checkpoint_requested", True)
    )
    trainer.train()
    assert (tmp_path / "checkpoint-1/latest").read_text() == "global_step1"


def get_peak_rss():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_saving_and_loading_add_under_two_bytes_per_parameter(tmp_path):
    model = create_llama(hidden_size=512, intermediate_size=1024, num_hidden_layers=12)
    arguments = {"bf16": True, "max_steps": 2, "save_strategy": "no"}
    config = {"chunktide": {"device_budget": "64MiB"}}
    trainer = create_trainer(Trainer, model, tmp_path, arguments, config=config)
    trainer.train()
    trainer.engine.synchronize()
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    initial_peak_rss = get_peak_rss()
    trainer._save_checkpoint(model, None)
    trainer._load_optimizer_and_scheduler(tmp_path / "checkpoint-2")
    assert (get_peak_rss() - initial_peak_rss) / model.num_parameters() < 2


def create_resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    samples = [{"pixel_values": torch.randn(3, 16, 16), "labels": index % 2} for index in range(8)]
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes)), samples


class Regressor(torch.nn.Module):
    """A model whose labels (5001) cannot be represented exactly in a 16-bit dtype."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 1))

    def forward(self, features, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layers(features)[:, 0], labels - 5000)}


def create_regressor():
    return Regressor(), [{"features": torch.randn(4), "labels": 5001.0} for _ in range(8)]


@pytest.mark.parametrize("create_task", [create_resnet, create_regressor])
def test_bf16_with_fp32_inputs_matches_transformers(create_task, tmp_path):
    losses = []
    for trainer_class in (Trainer, hf.Trainer):
        torch.manual_seed(0)
        model, samples = create_task()
        trainer = create_trainer(
            trainer_class, model, tmp_path, {"bf16": True}, train_dataset=samples
        )
        trainer.train()
        losses.append(get_logged_values(trainer, "loss"))
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_bf16_full_eval_preserves_managed_master_weights(tmp_path):
    actual, expected = (
        create_trainer(trainer_class, create_tiny_llama(), tmp_path, {"bf16_full_eval": True})
        for trainer_class in (Trainer, hf.Trainer)
    )
    expected_loss = pytest.approx(expected.evaluate()["eval_loss"], rel=1e-3)
    assert (actual.evaluate()["eval_loss"], actual.model.dtype) == (expected_loss, torch.bfloat16)
    master = actual.engine.read(actual.model.lm_head.weight, Part.MASTER)
    assert torch.equal(master, create_tiny_llama().lm_head.weight)
    actual.train()
    actual.evaluate()
    assert actual.engine.read(actual.model.lm_head.weight, Part.MOMENT2).any()


def test_torch_compile_compiles_each_layer(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda *args, **kw: compiled.append((*args, kw))
    )
    arguments = {"torch_compile_backend": "aot_eager", "max_steps": 1}
    trainer = create_trainer(Trainer, create_tiny_llama(num_hidden_layers=2), tmp_path, arguments)
    trainer.train()
    assert [(layer, options["backend"]) for layer, options in compiled] == [
        (layer, "aot_eager") for layer in trainer.model.model.layers
    ]


def test_fsdp_and_world_size_mismatch_are_rejected(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="neither fsdp"):
        create_trainer(Trainer, create_tiny_llama(), tmp_path, {"fsdp": True})
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "0")
    with pytest.raises(ValueError, match=r"finds 2 ranks, but .* world_size is 1"):
        create_trainer(Trainer, create_tiny_llama(), tmp_path).train()


def test_short_run_with_majority_of_skipped_steps_raises(tmp_path):
    trainer = create_trainer(
        Trainer,
        create_tiny_llama(),
        tmp_path,
        {"save_strategy": "no"},
        compute_loss_func=lambda outputs, *_args, **_kwargs: outputs.logits.sum() * float("nan"),
    )
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="4 of 4 steps were skipped"):
        trainer.train()
