import copy

import pytest
import torch
import transformers
from harness import (
    assert_same_weights,
    create_config,
    create_evicting_engine,
    create_llama,
    create_text_batch,
    create_tiny_llama,
    create_trainer,
    train_engine,
)

import chunktide
import chunktide.transformers

MOMENTUM = {"lr": 0.1, "momentum": 0.9}


def train_with_torch(model, optimizer, step_count=6, first_step=0, scheduler=None):
    for step in range(first_step, first_step + step_count):
        model(**create_text_batch(step)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()


def create_sgd_engine(model, optimizer=None, **arguments):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), **MOMENTUM)
    return chunktide.initialize(
        model=model, optimizer=optimizer, config=create_config(), **arguments
    )[0]


@pytest.mark.parametrize(
    "params",
    [
        {"lr": 0.1},
        {**MOMENTUM, "dampening": 0.3, "weight_decay": 0.01},
        {**MOMENTUM, "nesterov": True},
    ],
)
def test_config_matches_torch_under_eviction(params):
    expected, model = create_llama(), create_llama()
    train_with_torch(expected, torch.optim.SGD(expected.parameters(), **params))
    engine = create_evicting_engine(model, optimizer={"type": "SGD", "params": params})
    train_engine(engine, step_count=6)
    assert engine.last_step.bytes_to_device > 0
    assert_same_weights(model, expected)


def test_optimizer_object_matches_torch_with_groups_and_cycled_momentum():
    def create_optimizer(model):
        weights = list(model.parameters())
        groups = [{"params": weights[:3], "weight_decay": 0.1}, {"params": weights[3:]}]
        optimizer = torch.optim.SGD(groups, **MOMENTUM)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=8)

    expected, model = create_tiny_llama(), create_tiny_llama()
    optimizer, scheduler = create_optimizer(expected)
    train_with_torch(expected, optimizer, scheduler=scheduler)
    optimizer, scheduler = create_optimizer(model)
    train_engine(create_sgd_engine(model, optimizer, lr_scheduler=scheduler), step_count=6)
    assert_same_weights(model, expected)


def test_state_dict_moves_between_torch_and_engine():
    params = {**MOMENTUM, "dampening": 0.5}
    expected, model = create_tiny_llama(), create_tiny_llama()
    train_with_torch(expected, torch.optim.SGD(expected.parameters(), **params))

    optimizer = torch.optim.SGD(model.parameters(), **params)
    train_with_torch(model, optimizer, step_count=2)
    engine = create_sgd_engine(model, optimizer)
    train_engine(engine, step_count=2, first_step=2)
    state = copy.deepcopy(optimizer.state_dict())
    resumed = create_tiny_llama()
    resumed.load_state_dict(model.state_dict())
    optimizer = torch.optim.SGD(resumed.parameters(), **params)
    optimizer.load_state_dict(state)
    train_with_torch(resumed, optimizer, step_count=2, first_step=4)
    assert_same_weights(resumed, expected)


def test_resume_is_bitwise_identical_and_adam_rejects_the_state(tmp_path):
    expected, model = create_tiny_llama(), create_tiny_llama()
    engine = create_sgd_engine(expected)
    train_engine(engine, step_count=3)
    engine.save_checkpoint(tmp_path)
    train_engine(engine, step_count=3, first_step=3)
    resumed = create_sgd_engine(model)
    resumed.load_checkpoint(tmp_path)
    train_engine(resumed, step_count=3, first_step=3)
    assert_same_weights(model, expected, tolerance=0)

    adam_engine, *_ = chunktide.initialize(model=create_tiny_llama(), config=create_config())
    with pytest.raises(RuntimeError, match="state of the optimizer sgd, which adam cannot resume"):
        adam_engine.load_checkpoint(tmp_path)
    assert adam_engine.load_checkpoint(tmp_path, load_module_only=True)[0] is not None


def test_trainer_matches_transformers(tmp_path):
    models = []
    for index, trainer_class in enumerate((transformers.Trainer, chunktide.transformers.Trainer)):
        models.append(create_tiny_llama())
        create_trainer(trainer_class, models[-1], tmp_path / str(index), {"optim": "sgd"}).train()
    assert_same_weights(models[1], models[0])
