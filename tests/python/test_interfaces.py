"""PatrickStar's training loop, a client optimizer, and transformers' Trainer."""

import copy
import json

import pytest
import torch
import transformers
from conftest import ROOT
from harness import (
    ADAMW,
    assert_same_weights,
    create_config,
    create_llama,
    create_text_batch,
    get_logged_values,
    train_engine,
    train_reference,
)

import chunktide
from chunktide.transformers import Trainer


def test_patrickstar_training_loop_matches_plain_pytorch():
    config = json.loads((ROOT / "tests/configs/patrickstar-all-on.json").read_text())
    model, optimizer = chunktide.initialize_engine(
        create_llama, 0, config | {"chunktide": {"use_cuda": False}}
    )
    expected = create_llama()
    reference_optimizer = torch.optim.Adam(expected.parameters(), lr=1e-3, eps=1e-6)
    for step in range(6):
        optimizer.zero_grad()
        loss = model(**create_text_batch(step)).loss
        model.backward(loss)
        optimizer.step()

        reference_optimizer.zero_grad()
        (expected_loss := expected(**create_text_batch(step)).loss).backward()
        reference_optimizer.step()
        assert loss.item() == pytest.approx(expected_loss.item(), rel=2e-3)
    assert model.lm_head.weight.dtype == torch.float16
    assert model.plan().cpu == 97 * 64


def test_client_optimizer_state_is_imported_and_exported():
    expected = create_llama()
    expected_history = train_reference(expected, step_count=6)

    model = create_llama()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for step in range(3):
        model(**create_text_batch(step)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    engine, *_ = chunktide.initialize(model=model, optimizer=optimizer, config=create_config())
    assert train_engine(engine, step_count=3, first_step=3) == pytest.approx(
        expected_history[6:], rel=1e-5
    )
    reference_optimizer = torch.optim.AdamW(expected.parameters())
    reference_optimizer.load_state_dict(optimizer.state_dict())
    assert reference_optimizer.state[expected.lm_head.weight]["step"] == 6


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_resume_from_state_dicts_is_bitwise_identical(precision):
    config_keys = {
        precision: {"enabled": True, "loss_scale_window": 2},
        "scheduler": {
            "type": "OneCycle",
            "params": {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01, "cycle_first_step_size": 4},
        },
    }
    original, optimizer, _, scheduler = chunktide.initialize(
        model=create_llama(), config=create_config(**config_keys)
    )
    train_engine(original, step_count=5)
    state_dicts = copy.deepcopy(
        [component.state_dict() for component in (original, optimizer, scheduler)]
    )
    resumed, optimizer, _, scheduler = chunktide.initialize(
        model=create_llama(), config=create_config(**config_keys)
    )
    for component, state in zip((resumed, optimizer, scheduler), state_dicts, strict=True):
        component.load_state_dict(state)
    assert train_engine(resumed, step_count=4, first_step=5) == train_engine(
        original, step_count=4, first_step=5
    )
    assert resumed.last_step.loss_scale == original.last_step.loss_scale


def test_auto_cast_converts_inputs():
    config = create_config(fp16={"enabled": True, "auto_cast": True})
    engine, *_ = chunktide.initialize(model=torch.nn.Linear(2, 2), config=config)
    assert engine(torch.ones(2)).dtype == torch.float16


def test_invalid_usage_reports_its_cause(monkeypatch):
    model = create_llama()
    with pytest.raises(TypeError, match="not RMSprop"):
        chunktide.initialize(
            model=model, optimizer=torch.optim.RMSprop(model.parameters()), config={}
        )
    with pytest.raises(RuntimeError, match=r"absent\.json"):
        chunktide.initialize(model=model, config="absent.json")
    with pytest.warns(UserWarning, match="Did you mean gradient_clipping"):
        engine, optimizer, *_ = chunktide.initialize(
            model=model, config=create_config(gradient_cliping=1)
        )
    optimizer.add_param_group({"params": torch.zeros(1)})
    with pytest.raises(RuntimeError, match="no parameter group 1"):
        engine.step()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="RANK"):
        chunktide.initialize(model=create_llama(), config={})


AUTO_CONFIG = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "chunktide": {"device_budget": "1200KiB"},
}


def run_trainer(trainer_class, output_directory, checkpoint=None, arguments=(), **options):
    arguments = {
        "max_steps": 7,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "learning_rate": 2e-3,
        "adam_epsilon": 1e-4,
        "adam_beta2": 0.9,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "warmup_steps": 3,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "per_device_eval_batch_size": 2,
        "save_steps": 3,
        **dict(arguments),
    }
    # With 22 samples, an epoch ends between accumulation boundaries.
    samples = [
        {key: value[0] for key, value in create_text_batch(index).items()} for index in range(22)
    ]
    trainer = trainer_class(
        create_llama(),
        transformers.TrainingArguments(
            output_directory, use_cpu=True, disable_tqdm=True, **arguments
        ),
        train_dataset=samples,
        eval_dataset=samples[:4],
        **options,
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer


def test_trainer_matches_transformers_trainer_and_resumes(tmp_path):
    metric_names = ("loss", "grad_norm", "learning_rate", "eval_loss")
    expected = run_trainer(transformers.Trainer, tmp_path / "expected")
    trainer = run_trainer(Trainer, tmp_path / "actual", config=AUTO_CONFIG)
    assert get_logged_values(trainer, *metric_names) == pytest.approx(
        get_logged_values(expected, *metric_names), rel=1e-5
    )
    assert trainer.engine.last_step.bytes_to_device > 0
    assert_same_weights(trainer.model, expected.model)

    resumed = run_trainer(
        Trainer, tmp_path / "resumed", str(tmp_path / "actual/checkpoint-3"), config=AUTO_CONFIG
    )
    assert_same_weights(resumed.model, trainer.model, tolerance=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer_resolves_auto_optimizer_and_scheduler_values(precision, tmp_path):
    auto_params = dict.fromkeys(
        ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
    )
    config = AUTO_CONFIG | {
        "optimizer": {
            "type": "AdamW",
            "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
        },
        "scheduler": {"type": "WarmupDecayLR", "params": auto_params | {"warmup_type": "linear"}},
    }
    trainer = run_trainer(Trainer, tmp_path, arguments={precision: True}, config=config)
    assert trainer.engine.skipped_steps == 0
    assert get_logged_values(trainer, "learning_rate") == pytest.approx(
        [2e-3 * factor for factor in (0, 0, 1 / 3, 2 / 3, 1, 3 / 4, 2 / 4)]
    )
    assert trainer.optimizer.param_groups[0]["betas"] == (0.9, 0.9)
    assert trainer.model.dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    with pytest.raises(ValueError, match="differ from the TrainingArguments"):
        run_trainer(Trainer, tmp_path, config={"gradient_accumulation_steps": 2})
