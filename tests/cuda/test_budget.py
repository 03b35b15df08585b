import contextlib
import gc
import random

import pytest
import torch
from cuda_harness import (
    MIB,
    build_llama,
    create_engine,
    get_pin_call_count,
    get_retry_count,
    make_batch,
    requires_cuda,
    train_step,
)

import chunktide

pytestmark = requires_cuda


@pytest.fixture
def engine_factory():
    """Creates engines, and destroys them even if the test fails."""

    def create_tracked_engine(model, device_budget):
        engine = create_engine(model, device_budget)
        stack.callback(engine.destroy)
        torch.cuda.reset_peak_memory_stats()
        return engine

    with contextlib.ExitStack() as stack:
        yield create_tracked_engine
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("shape", "length", "budget_mib"),
    [
        ({"hidden_size": 1024}, 1024, 1800),
        ({"vocab_size": 50304, "layer_count": 12}, 512, 1700),
        ({"vocab_size": 151936, "layer_count": 16}, 512, 3900),
    ],
)
def test_steady_state_steps_use_the_budget_without_retries_or_pinning(
    engine_factory, shape, length, budget_mib
):
    engine = engine_factory(build_llama(**shape), budget_mib * MIB)
    for _ in range(4):
        train_step(engine, length)
    assert torch.cuda.max_memory_reserved() <= budget_mib * MIB
    torch.cuda.reset_peak_memory_stats()
    counts = get_retry_count(), get_pin_call_count()
    for _ in range(3):
        train_step(engine, length)
    assert (get_retry_count(), get_pin_call_count()) == counts
    assert engine.plan().host_bytes > 0
    assert torch.cuda.max_memory_reserved() <= budget_mib * MIB
    assert torch.cuda.max_memory_allocated() >= 0.92 * budget_mib * MIB
    assert torch.cuda.max_memory_allocated() == pytest.approx(
        engine.last_step.device_peak_bytes, rel=0.01
    )


@pytest.mark.parametrize("use_recompute", [False, True])
def test_variable_lengths_cause_no_retries_or_pinning(engine_factory, use_recompute):
    model = build_llama()
    if use_recompute:
        chunktide.recompute_layers(model)
    engine = engine_factory(model, 1300 * MIB)
    generator = random.Random(0)
    for length in [1024] * 3 + [generator.randint(64, 1024) for _ in range(8)]:
        train_step(engine, length)
    counts = get_retry_count(), get_pin_call_count()
    for _ in range(8):
        train_step(engine, generator.randint(64, 1024))
    assert (get_retry_count(), get_pin_call_count()) == counts
    assert torch.cuda.max_memory_reserved() <= 1300 * MIB


def test_allocation_fails_only_if_nothing_can_be_evicted(engine_factory):
    engine = engine_factory(build_llama(), 1024 * MIB)
    for _ in range(2):
        train_step(engine, 128)
    assert torch.cuda.memory_allocated() > 512 * MIB
    assert torch.empty(800 * MIB, dtype=torch.uint8, device="cuda").is_cuda
    with pytest.raises(torch.OutOfMemoryError, match=r"2.00 GiB more.*Raise device_budget"):
        torch.empty(2048 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="is needed"):
        train_step(engine, 4096)
    train_step(engine, 128)
    assert not engine.last_step.skipped
    assert torch.cuda.max_memory_reserved() <= 1024 * MIB


def test_state_that_cannot_fit_raises_out_of_memory_error():
    with pytest.raises(torch.OutOfMemoryError, match="Raise device_budget"):
        create_engine(build_llama(layer_count=1), 64 * MIB)


def test_activations_are_charged_to_the_allocating_engine(engine_factory):
    policy = engine_factory(build_llama(), 1500 * MIB)
    reference = engine_factory(build_llama(layer_count=2, vocab_size=256), 200 * MIB)
    for _ in range(4):
        loss = policy(**make_batch(1024)).loss
        assert torch.cuda.memory_allocated() > 400 * MIB
        train_step(reference, 128)
        policy.backward(loss)
        policy.step()
    assert reference.last_step.device_peak_bytes <= 200 * MIB
    assert torch.cuda.max_memory_reserved() <= 1700 * MIB
    reference.destroy()
    train_step(policy, 1024)
    assert not policy.last_step.skipped


def test_side_stream_allocations_stop_causing_retries_after_warmup(engine_factory):
    engine = engine_factory(build_llama(), 1200 * MIB)
    retry_counts, stream = [], torch.cuda.Stream()
    for step in range(10):
        with torch.cuda.stream(stream):
            prefetched = torch.empty(100 * MIB * (step > 1), dtype=torch.uint8, device="cuda")
        train_step(engine)
        del prefetched
        retry_counts.append(get_retry_count())
    assert retry_counts[-1] == retry_counts[-3]
    assert torch.cuda.max_memory_reserved() <= 1200 * MIB


def test_torch_cuda_memory_apis_work_with_an_engine_attached(engine_factory):
    fraction = torch.cuda.get_per_process_memory_fraction()
    engine = engine_factory(build_llama(), 1200 * MIB)
    torch.cuda.memory._record_memory_history(context=None)
    for _ in range(3):
        train_step(engine)
    assert torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(enabled=None)

    engine.synchronize()
    reserved_bytes = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved_bytes - 100 * MIB
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        pooled = torch.empty(MIB, device="cuda")
    assert sum(segment["allocated_size"] for segment in pool.snapshot()) == pooled.nbytes
    del pooled, pool
    train_step(engine)
    engine.destroy()
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
