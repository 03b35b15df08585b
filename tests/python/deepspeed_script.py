"""A DeepSpeed script. Arguments: the module to import as `deepspeed`, a checkpoint directory."""

import importlib
import json
import sys

import torch
from harness import create_llama, create_text_batch

deepspeed = importlib.import_module(sys.argv[1])


def train_llama(config, optimizer_class):
    model = create_llama()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1]},
        {
            "params": [p for p in model.parameters() if p.dim() == 1],
            "weight_decay": 0.0,
            "lr": 0.01,
        },
    ]
    optimizer = scheduler = None
    if optimizer_class:
        optimizer = optimizer_class(groups, lr=2e-3, eps=1e-4, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    engine, optimizer, _, scheduler = deepspeed.initialize(
        model=model,
        model_parameters=groups,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        config=config,
    )
    history = []
    for step in range(16):
        loss = engine(**create_text_batch(step, engine.train_micro_batch_size_per_gpu())).loss
        engine.backward(loss)
        is_boundary = engine.is_gradient_accumulation_boundary()
        engine.step()
        history += [loss.item(), is_boundary, engine.global_steps, *engine.get_lr()]
        if is_boundary:
            history.append(float(engine.get_global_grad_norm()))
    return history


def create_linear_engine(stage, **config_keys):
    model = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "sub_group_size"], 64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step // 2)),
        config=BASE_CONFIG | {"zero_optimization": {"stage": stage, **buckets}, **config_keys},
    )[0]


def run_micro_batches(engine, micro_batch_count, before_each=lambda: None):
    history = []
    for index in range(micro_batch_count):
        before_each()
        loss = engine(torch.full((4,), index + 1.0)).square().sum()
        engine.backward(loss)
        engine.step()
        history += [loss.item(), engine.was_step_applied(), engine.global_steps, *engine.get_lr()]
    return [*history, float(engine.get_global_grad_norm())]


def call_zero_grad_for_each_micro_batch():
    history = []
    for stage in range(4):
        engine = create_linear_engine(stage)
        for owner in (engine, engine.module, engine.optimizer):
            history += run_micro_batches(engine, 2, owner.zero_grad)
    return history


def load_checkpoint_with_each_option():
    source = create_linear_engine(2)
    run_micro_batches(source, 2)
    source.save_checkpoint(sys.argv[2], client_state={"epoch": 5})
    run_micro_batches(source, 2)
    source.save_checkpoint(sys.argv[2], "best", save_latest=False)
    history = []
    for options in (
        {},
        {"tag": "best"},
        {"tag": "best", "load_module_only": True},
        {"tag": "best", "load_lr_scheduler_states": False},
        {"load_optimizer_states": False},
    ):
        engine = create_linear_engine(2)
        client_state = engine.load_checkpoint(sys.argv[2], **options)[1]
        history += [client_state.get("epoch", 0), *run_micro_batches(engine, 6)]
    return history


BASE_CONFIG = {
    "train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "zero_optimization": {"stage": 2},
    "chunktide": {"device_budget": "1MiB", "use_cuda": False},
}
OPTIMIZER_AND_SCHEDULER = {
    "optimizer": {"type": "Adam", "params": {"lr": 2e-3, "eps": 1e-4, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}},
}
results = (
    train_llama(BASE_CONFIG | OPTIMIZER_AND_SCHEDULER, None)
    + train_llama(BASE_CONFIG, torch.optim.AdamW)
    + train_llama(BASE_CONFIG, torch.optim.Adam)
)
results += call_zero_grad_for_each_micro_batch() + load_checkpoint_with_each_option()
print("RESULTS", json.dumps(results))
