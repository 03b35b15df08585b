import pytest
import torch
from cuda_harness import MIB, build_llama, create_engine, make_batch, requires_real_gpu, train_step

import chunktide

pytestmark = requires_real_gpu

# Adam magnifies rounding noise where a gradient is truly zero, so eps is large.
ADAMW = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1}
OPTIMIZER = {"type": "AdamW", "params": ADAMW}
LENGTHS = [512, 512, 512, 200, 640, 512, 333, 512]


@pytest.fixture(autouse=True)
def deterministic_algorithms(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def train_with_engine(model, device_budget):
    """Returns the losses, the master weights, and the last step's host-to-device bytes."""
    engine = create_engine(model, device_budget, optimizer=OPTIMIZER, gradient_clipping=1)
    losses = [train_step(engine, length, seed) for seed, length in enumerate(LENGTHS)]
    masters = [engine.read(weight, chunktide.Part.MASTER) for weight in model.parameters()]
    h2d_bytes = engine.last_step.bytes_to_device
    engine.destroy()
    model.cpu()
    return losses, masters, h2d_bytes


def test_offloaded_training_matches_plain_pytorch():
    model = build_llama(dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    expected_losses = []
    for seed, length in enumerate(LENGTHS):
        loss = model(**make_batch(length, seed)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        expected_losses.append(loss.item())
    expected_weights = [weight.detach().cpu() for weight in model.parameters()]
    del model, optimizer, loss

    losses, masters, h2d_bytes = train_with_engine(build_llama(dtype=torch.float32), 1200 * MIB)
    assert h2d_bytes > 0
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    for master, expected in zip(masters, expected_weights, strict=True):
        assert (master - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("use_recompute", [False, True])
def test_weights_are_bitwise_identical_under_any_budget(use_recompute):
    def train_with_budget(device_budget):
        model = build_llama()
        if use_recompute:
            chunktide.recompute_layers(model)
        return train_with_engine(model, device_budget)

    expected_losses, expected_masters, h2d_bytes = train_with_budget(4096 * MIB)
    assert h2d_bytes == 0
    for budget_mib in (900, 1300):
        losses, masters, h2d_bytes = train_with_budget(budget_mib * MIB)
        assert h2d_bytes > 0
        assert losses == expected_losses
        assert all(map(torch.equal, masters, expected_masters))
