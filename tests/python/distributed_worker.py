"""The per-rank program of test_distributed.py. argv[1] lists the functions to call."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist

import chunktide

ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}


class MixtureOfExperts(torch.nn.Module):
    """Each batch uses two of five experts and an optional branch. The last expert is unused."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.input_layer, self.branch, self.output_layer, *experts = (
            torch.nn.Linear(48, 48) for _ in range(8)
        )
        self.experts = torch.nn.ModuleList(experts)
        self.register_buffer("shift", torch.randn(48))

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        x = self.input_layer(torch.randn(2, 48, generator=generator) + self.shift).tanh()
        for expert in torch.randperm(4, generator=generator)[:2].sort().values:
            x = x + self.experts[expert](x).tanh()
        return self.output_layer(self.branch(x) if seed % 3 == 0 else x).square().mean()


def create_engine(
    model,
    stage,
    optimizer_type="AdamW",
    device_budget="80KiB",
    group=None,
    params=ADAMW,
    **config_keys,
):
    config = {
        "optimizer": {"type": optimizer_type, "params": params},
        "zero_optimization": {"stage": stage},
        "chunktide": {"use_cuda": False, "device_budget": device_budget, "timeout": 30},
        **config_keys,
    }
    return chunktide.initialize(model=model, config=config, process_group=group)[0]


def train_micro_batch(engine, index):
    engine.backward(engine(index * engine.world_size + engine.global_rank))
    engine.step()


def assert_matches_reference(engine, step_count):
    reference = MixtureOfExperts()
    optimizer = torch.optim.AdamW(reference.parameters(), **ADAMW)
    batches_per_step = engine.world_size * engine.gradient_accumulation_steps()
    for step_index in range(step_count):
        for micro_batch_index in range(engine.gradient_accumulation_steps()):
            train_micro_batch(
                engine, step_index * engine.gradient_accumulation_steps() + micro_batch_index
            )
        (
            sum(reference(step_index * batches_per_step + i) for i in range(batches_per_step))
            / batches_per_step
        ).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
        assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-5)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(
        engine.module.state_dict(), reference.state_dict(), rtol=1e-5, atol=1e-5
    )
    return reference


def check_expert_routing_and_single_rank_reads():
    for stage in range(4):
        for micro_batch_count in (1, 2):
            engine = create_engine(
                MixtureOfExperts(seed=dist.get_rank()),
                stage,
                gradient_accumulation_steps=micro_batch_count,
            )
            reference = assert_matches_reference(engine, 8)
            assert engine.last_step.bytes_to_host > 0
            if engine.global_rank == 0:
                with torch.no_grad():
                    assert engine(3).item() == pytest.approx(reference(3).item(), rel=1e-5)
                torch.testing.assert_close(
                    engine.output_layer.bias.clone(), reference.output_layer.bias
                )
            # Below stage 3, rank 0's reads need no collective with its peers.
            engine.barrier() if stage == 3 else dist.barrier()
            engine.destroy()
            torch.testing.assert_close(
                engine.module.state_dict(), reference.state_dict(), rtol=1e-5, atol=1e-5
            )


def check_weight_writes_and_discarded_gradients():
    for stage in range(4):
        engine = create_engine(MixtureOfExperts(), stage)
        assert_matches_reference(engine, 2)
        with torch.no_grad():
            engine.input_layer.weight.fill_(engine.global_rank + 1)
        assert engine.input_layer.weight.eq(1).all()

        engine.backward(engine(engine.global_rank))
        engine.module.zero_grad()
        previous_weights = copy.deepcopy(engine.module.state_dict())
        engine.backward(engine.output_layer(torch.ones(48)).sum())
        assert engine.read(
            engine.output_layer.bias, chunktide.Part.GRADIENT
        ).tolist() == pytest.approx([1] * 48)
        engine.step()
        changed = {
            name
            for name, value in engine.module.state_dict().items()
            if not value.equal(previous_weights[name])
        }
        assert changed == {"output_layer.weight", "output_layer.bias"}

        with (
            pytest.raises(RuntimeError, match="All ranks must make the same calls"),
            torch.no_grad(),
        ):
            engine.barrier() if engine.global_rank else engine.input_layer.bias.zero_()
        train_micro_batch(engine, 0)
        engine.destroy()


def check_reverted_weight_swaps():
    for stage in range(4):
        model = MixtureOfExperts()
        model.input_layer.requires_grad_(False)
        engine = create_engine(model, stage, bf16={"enabled": True})
        engine.backward(model.output_layer(torch.ones(48, dtype=torch.bfloat16)).sum())
        engine.step()
        weights = (model.input_layer.weight, model.output_layer.weight)
        masters = [engine.read(weight, chunktide.Part.MASTER) for weight in weights]
        assert masters[0].equal(MixtureOfExperts().input_layer.weight)
        for weight, master in zip(weights, masters, strict=True):
            original = weight.detach().clone()
            weight.data.fill_(engine.global_rank)
            weight.data.copy_(original)
            assert engine.read(weight, chunktide.Part.MASTER).equal(master)
        engine.destroy()


def check_custom_process_group():
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        engine = create_engine(
            MixtureOfExperts(), 3, group=group, train_batch_size=4, train_micro_batch_size_per_gpu=1
        )
        assert (engine.world_size, engine.gradient_accumulation_steps()) == (2, 2)
        assert_matches_reference(engine, 3)
        engine.destroy()
    dist.barrier()


def check_one_bit_adam():
    """Compares with the algorithm of Tang et al., 2021, computed locally for all ranks."""
    world_size, freeze_step, (beta1, beta2) = dist.get_world_size(), 3, (0.9, 0.999)
    torch.manual_seed(0)
    model = torch.nn.Linear(64 * world_size, 2, bias=False)
    weight = model.weight.detach().flatten().clone()
    engine = create_engine(
        model, 0, "OneBitAdam", params={**ADAMW, "freeze_step": freeze_step}, gradient_clipping=0
    )

    def compress_with_error_feedback(values, error):
        error += values
        result = torch.where(error < 0, -1, 1) * error.square().mean(-1, keepdim=True).sqrt()
        error -= result
        return result

    momentum, variance = torch.zeros(2, len(weight))
    worker_errors, server_errors = (
        torch.zeros(world_size, len(weight)),
        torch.zeros(world_size, 128),
    )
    for step_index in range(8):
        gradients = torch.randn(world_size, len(weight))
        engine.backward(model.weight.flatten() @ gradients[engine.global_rank])
        engine.step()
        momenta = beta1 * momentum + (1 - beta1) * gradients
        if step_index < freeze_step:
            momentum = momenta.mean(0)
            variance = beta2 * variance + (1 - beta2) * gradients.mean(0) ** 2
        else:
            momentum = compress_with_error_feedback(
                compress_with_error_feedback(momenta, worker_errors).mean(0).view(world_size, -1),
                server_errors,
            ).flatten()
        weight -= ADAMW["lr"] * (
            momentum / (variance.sqrt() + ADAMW["eps"]) + ADAMW["weight_decay"] * weight
        )
    torch.testing.assert_close(model.weight.flatten().clone(), weight, rtol=1e-4, atol=1e-5)
    engine.destroy()


def train_fewer_steps_on_rank_one():
    engine = create_engine(MixtureOfExperts(), 3)
    for step_index in range(2 if engine.global_rank == 1 else 3):
        train_micro_batch(engine, step_index)


def block_rank_one_in_external_barrier():
    engine = chunktide.initialize(
        model=MixtureOfExperts(), config={"chunktide": {"use_cuda": False, "timeout": 4}}
    )[0]
    if engine.global_rank == 1:
        dist.barrier()
    train_micro_batch(engine, 0)


def check_trainer_parity():
    import transformers
    from harness import create_llama, create_text_batch

    from chunktide.transformers import Trainer

    samples = [{key: value[0] for key, value in create_text_batch(i).items()} for i in range(16)]
    results = []
    for trainer_class, options in (
        (transformers.Trainer, {}),
        (Trainer, {"config": {"zero_optimization": {"stage": 3}}}),
    ):
        arguments = transformers.TrainingArguments(
            f"{sys.argv[-1]}/{len(results)}",
            max_steps=3,
            save_steps=2,
            per_device_train_batch_size=2,
            use_cpu=True,
            adam_epsilon=1e-4,
            report_to=[],
        )
        model = create_llama()
        trainer_class(model=model, args=arguments, train_dataset=samples, **options).train()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


def check_save_model_on_rank_zero():
    import transformers
    from harness import create_tiny_llama, create_trainer

    from chunktide.transformers import Trainer

    for stage in (0, 2):
        directory = f"{sys.argv[-1]}/stage-{stage}"
        options = {"config": {"zero_optimization": {"stage": stage}}}
        uninterrupted, resumed = (
            create_trainer(Trainer, create_tiny_llama(), directory, {"bf16": True}, **options)
            for _ in range(2)
        )
        uninterrupted.train()
        dist.barrier()
        resumed.train(f"{directory}/checkpoint-2")
        if resumed.is_world_process_zero():
            resumed.save_model()
        dist.barrier()
        for trainer in (resumed, uninterrupted):
            trainer.engine.destroy()
        saved = transformers.LlamaForCausalLM.from_pretrained(directory)
        torch.testing.assert_close(
            saved.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0
        )


if __name__ == "__main__":
    chunktide.init_distributed()
    for name in sys.argv[1].split(","):
        globals()[name]()
