import copy

import torch
import transformers

import chunktide

# eps is large because Adam amplifies rounding error where the exact gradient is zero.
ADAMW = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1}
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


def create_config(device_budget=None, **config_keys):
    chunktide_section = {"use_cuda": False, "device_budget": device_budget}
    return {
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "chunktide": chunktide_section,
        **config_keys,
    }


def create_llama(**overrides):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**{"vocab_size": 97, "use_cache": False, **SIZES, **overrides})
    )


def create_text_batch(seed, batch_size=1):
    tokens = torch.randint(3, 97, (batch_size, 8), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": tokens, "labels": tokens}


def train_reference(model, create_batch=create_text_batch, step_count=10):
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    torch.manual_seed(1)
    history = []
    for step in range(step_count):
        loss = model(**create_batch(step)).loss
        loss.backward()
        # clip_grad_norm_ sums in fp32, which is too imprecise for a large embedding.
        gradients = [p.grad.double() for p in model.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).float()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1, norm)
        history += [loss.item(), norm.item()]
        optimizer.step()
        optimizer.zero_grad()
    return history


def train_engine(engine, create_batch=create_text_batch, step_count=10, first_step=0):
    torch.manual_seed(1)
    history = []
    for step in range(first_step, first_step + step_count):
        loss = engine(**create_batch(step)).loss
        engine.backward(loss)
        engine.step()
        history += [loss.item(), engine.get_global_grad_norm()]
    return history


def create_evicting_engine(
    model, create_batch=create_text_batch, weight_fraction=0.6, **config_keys
):
    """Sets device_budget to the activation bytes plus `weight_fraction` of the weight bytes."""
    probe_engine, *_ = chunktide.initialize(
        model=copy.deepcopy(model), config=create_config(**config_keys)
    )
    train_engine(probe_engine, create_batch, 1)
    device_budget = probe_engine.plan().activation_bytes + weight_fraction * sum(
        p.nbytes for p in probe_engine.parameters()
    )
    probe_engine.destroy()
    return chunktide.initialize(
        model=model, config=create_config(int(device_budget), **config_keys)
    )[0]


def assert_same_weights(model, expected, tolerance=1e-5):
    weights = model.state_dict()
    assert weights.keys() == expected.state_dict().keys()
    for name, value in expected.state_dict().items():
        error = (weights[name].double() - value.double()).norm()
        # For a zero-initialized bias, the tolerance is relative to the norm of one update.
        assert error <= tolerance * max(
            value.double().norm(), ADAMW["lr"] * value.numel() ** 0.5
        ), name


def create_tiny_llama(**overrides):
    """Creates the model that the checkpoints in tests/fixtures were saved from."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return create_llama(**{**sizes, "num_attention_heads": 2, **overrides})


def create_engine(model, device_budget=None, **config_keys):
    return chunktide.initialize(model=model, config=create_config(device_budget, **config_keys))[0]


def create_trainer(trainer_class, model, directory, arguments=(), **options):
    """By default, the trainer runs 4 steps and saves a checkpoint every 2 steps."""
    arguments = {
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        **dict(arguments),
    }
    samples = [
        {key: value[0] for key, value in create_text_batch(index).items()} for index in range(16)
    ]
    return trainer_class(
        model,
        transformers.TrainingArguments(directory, use_cpu=True, disable_tqdm=True, **arguments),
        **{"train_dataset": samples, "eval_dataset": samples[:2], **options},
    )


def get_logged_values(trainer, *names):
    return [
        record[name] for record in trainer.state.log_history for name in names if name in record
    ]
