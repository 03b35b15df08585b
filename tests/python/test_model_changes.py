"""A change to the model or the optimizer gives plain PyTorch's result, or an error."""

import argparse
import copy
import functools
import json
import warnings

import pytest
import torch
import transformers
from harness import create_config, create_engine, create_tiny_llama, train_engine

import chunktide
from chunktide import Part


def create_mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))


def run_step(engine, loss_factor=1.0):
    inputs = torch.linspace(-1, 1, 32, dtype=engine.module[2].weight.dtype).view(2, 16)
    engine.backward(engine(inputs).float().square().mean() * loss_factor)
    engine.step()


def read_masters(engine):
    return [engine.read(weight, Part.MASTER) for weight in engine.parameters()]


@pytest.mark.parametrize(
    ("modify_parameters", "message"),
    [
        (lambda model, _: model.__setitem__(0, torch.nn.Linear(16, 16)), r"0\.weight was added"),
        (lambda model, _: model.append(torch.nn.PReLU()), r"3\.weight was added"),
        (
            lambda model, _: torch.nn.utils.parametrizations.weight_norm(model[0]),
            "original0 was added",
        ),
        (lambda _, optimizer: optimizer.param_groups[0]["params"].pop(), "param_groups"),
    ],
)
def test_changed_parameter_set_raises_at_the_next_step(modify_parameters, message):
    engine = create_engine(create_mlp())
    run_step(engine)
    modify_parameters(engine.module, engine.optimizer)
    with pytest.raises(RuntimeError, match=message):
        run_step(engine)


def test_save_rejects_a_frozen_weight_that_the_engine_does_not_manage(tmp_path):
    engine = create_engine(create_mlp())
    engine.module[0].bias = torch.nn.Parameter(torch.zeros(16), requires_grad=False)
    run_step(engine)
    with pytest.raises(RuntimeError, match=r"0\.bias was added or replaced"):
        engine.save_checkpoint(tmp_path)


def test_step_raises_if_the_loss_reaches_no_trained_weight():
    engine = create_engine(create_mlp())
    engine.backward(create_mlp()(torch.ones(16)).sum())
    with pytest.raises(RuntimeError, match="no trained weight received a gradient"):
        engine.step()
    run_step(engine)
    assert engine.global_steps == 1


def test_adam_subclass_is_rejected_only_if_it_overrides_step():
    class AdamWSubclass(torch.optim.AdamW):
        pass

    class CustomStepAdamW(AdamWSubclass):
        @functools.wraps(torch.optim.AdamW.step)
        def step(self, closure=None):
            pass

    model = create_mlp()
    with pytest.raises(TypeError, match="CustomStepAdamW overrides step"):
        chunktide.initialize(
            model=model, optimizer=CustomStepAdamW(model.parameters()), config=create_config()
        )
    engine, *_ = chunktide.initialize(
        model=model, optimizer=AdamWSubclass(model.parameters()), config=create_config()
    )
    run_step(engine)
    assert engine.was_step_applied()


def test_optimizer_step_hooks_match_plain_pytorch():
    def add_hooks(model, optimizer):
        optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=0.1))
        optimizer.register_step_post_hook(lambda *_: model[0].weight.data.clamp_(-0.1, 0.1))

    model, expected = create_mlp(), create_mlp()
    optimizer, reference_optimizer = (
        torch.optim.AdamW(module.parameters()) for module in (model, expected)
    )
    config = create_config(gradient_clipping=0)
    engine, *_ = chunktide.initialize(model=model, optimizer=optimizer, config=config)
    add_hooks(model, optimizer)
    add_hooks(expected, reference_optimizer)
    run_step(engine)
    expected(torch.linspace(-1, 1, 32).view(2, 16)).square().mean().backward()
    reference_optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def swap_by_copy(engine, directory):
    originals = [weight.detach().clone() for weight in engine.parameters()]
    for weight in engine.parameters():
        weight.data.mul_(0.5).add_(1)
    engine.save_checkpoint(directory)
    for weight, original in zip(engine.parameters(), originals, strict=True):
        weight.data.copy_(original)


def swap_by_state_dict(engine, _directory):
    original = engine.module.state_dict()
    engine.module.load_state_dict({name: value.float() * 1.001 for name, value in original.items()})
    engine.module.load_state_dict(original)


def swap_by_reference(engine, directory):
    originals = [weight.data for weight in engine.parameters()]
    for weight in engine.parameters():
        weight.data = torch.ones_like(weight)
    engine.save_checkpoint(directory)
    for weight, original in zip(engine.parameters(), originals, strict=True):
        weight.data = original


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("swap_weights", [swap_by_copy, swap_by_state_dict, swap_by_reference])
def test_reverted_swap_preserves_master_weights(swap_weights, precision, tmp_path):
    engines = []
    for is_swapped in (True, False):
        model = create_mlp()
        model[0].bias.requires_grad_(False)
        engine = create_engine(model, **{precision: {"enabled": True, "loss_scale": 8}})
        for _ in range(3):
            run_step(engine)
            model[0].weight.data.clamp_(-0.2, 0.2)
            if is_swapped:
                swap_weights(engine, tmp_path)
        engines.append(engine)
    torch.testing.assert_close(*map(read_masters, engines), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_frozen_fp32_weights_are_preserved_by_resume_unfreeze_and_destroy(precision, tmp_path):
    config_keys = {precision: {"enabled": True, "loss_scale": 8}}
    expected = create_mlp()[0].state_dict()
    source, target = create_mlp(), create_mlp()
    torch.nn.init.zeros_(target[0].weight)
    for model in (source, target):
        model[0].requires_grad_(False)
    engine, resumed = create_engine(source, **config_keys), create_engine(target, **config_keys)
    run_step(engine)
    engine.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    target[0].weight.requires_grad_(True)
    resumed.optimizer.param_groups[0]["lr"] = 0
    run_step(resumed)
    resumed.destroy()
    torch.testing.assert_close(target[0].state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("keep_regions", [False, True])
def test_recompute_under_autocast_matches_plain_pytorch(keep_regions):
    model, expected = create_mlp(), create_mlp()
    config = create_config(gradient_clipping=0)
    config["chunktide"]["keep_regions"] = keep_regions
    optimizer, reference_optimizer = (
        torch.optim.AdamW(module.parameters(), 0.01) for module in (model, expected)
    )
    engine, *_ = chunktide.initialize(model=model, optimizer=optimizer, config=config)
    inputs = torch.randn(2, 16, requires_grad=True)
    for _ in range(5):
        with torch.autocast("cpu", torch.bfloat16):
            loss = chunktide.recompute(model, inputs).float().square().mean()
            expected_loss = expected(inputs).float().square().mean()
        assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-3)
        engine.backward(loss)
        engine.step()
        reference_optimizer.zero_grad()
        expected_loss.backward()
        reference_optimizer.step()


def test_skipped_step_warns_and_majority_of_skipped_steps_raises():
    engine = create_engine(create_mlp(), bf16={"enabled": True})
    with pytest.warns(UserWarning, match="step 1 was skipped.*1 of 1"):
        run_step(engine, float("nan"))
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="most steps are skipped"):
        for step in range(200):
            run_step(engine, float("inf") if step % 3 else 1)
    assert engine.skipped_steps == 100


def test_config_warning_is_reported_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        create_engine(create_mlp(), gradient_cliping=1)
    assert ["gradient_cliping" in str(warning.message) for warning in caught] == [True]


def test_weights_that_require_fp32_are_cast_only_on_request(tmp_path):
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=97, **sizes))
    create_engine(copy.deepcopy(model), bf16={"enabled": True})
    with pytest.raises(ValueError, match=r"requires fp32 for .*\.wo\.weight"):
        create_engine(model, fp16={"enabled": True})
    config = create_config(fp16={"enabled": True}, data_types={"keep_in_fp32_modules": []})
    (tmp_path / "ds.json").write_text("// A comment.\n" + json.dumps(config))
    chunktide.initialize(model=model, config=tmp_path / "ds.json")
    assert model.dtype == torch.float16


def test_initialize_sets_local_rank_and_drops_the_last_batch(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    args = argparse.Namespace(local_rank=-1)
    for drop_last, expected in ((False, [4, 4, 2]), (True, [4, 4])):
        config = create_config(train_batch_size=4, dataloader_drop_last=drop_last)
        loader = chunktide.initialize(args, create_mlp(), training_data=range(10), config=config)[2]
        assert [len(batch) for batch in loader] == expected
    assert args.local_rank == 3


def test_was_step_applied_is_false_within_an_accumulation():
    engine = create_engine(create_tiny_llama(), gradient_accumulation_steps=2)
    results = []
    for _ in range(3):
        train_engine(engine, step_count=1)
        results.append(engine.was_step_applied())
    assert results == [False, True, False]
