"""Every access to a managed weight returns its current value or raises a descriptive error."""

import copy
import ctypes
import io
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from harness import (
    assert_same_weights,
    create_config,
    create_evicting_engine,
    create_llama,
    create_text_batch,
    train_engine,
    train_reference,
)

import chunktide


@pytest.fixture
def engine_and_reference():
    """An engine with a pending update and evicted weights, and its plain PyTorch reference."""
    model = create_llama(tie_word_embeddings=True)
    expected = copy.deepcopy(model)
    engine = create_evicting_engine(model)
    train_engine(engine, step_count=3)
    train_reference(expected, step_count=3)
    return engine, expected


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_save_pretrained_writes_current_weights(engine_and_reference, tmp_path):
    engine, expected = engine_and_reference
    engine.module.save_pretrained(tmp_path)
    loaded, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(loading_info.values())
    assert_same_weights(loaded, expected)


def test_torch_save_and_deepcopy_preserve_values_and_tied_weights(engine_and_reference):
    engine, expected = engine_and_reference
    restored = create_llama(tie_word_embeddings=True)
    restored.load_state_dict(save_and_load(engine.module.state_dict()))
    for model in (restored, save_and_load(engine.module), copy.deepcopy(engine.module)):
        assert_same_weights(model, expected)
        assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(
        save_and_load(engine.lm_head.weight.data[3]), expected.lm_head.weight.data[3]
    )


def test_load_state_dict_updates_master_weights():
    engine = create_evicting_engine(create_llama(), bf16={"enabled": True})
    train_engine(engine, step_count=2)
    weights = {name: value + 3 for name, value in engine.module.state_dict().items()}
    engine.module.load_state_dict(weights)
    for name, weight in engine.module.named_parameters():
        assert torch.equal(engine.read(weight, chunktide.Part.MASTER), weights[name].float())
    with pytest.raises(RuntimeError, match="assign=True"):
        engine.module.load_state_dict(weights, assign=True)
    with pytest.raises(RuntimeError, match="Inplace update"):
        engine.module.state_dict()["lm_head.weight"].zero_()


def test_generate_and_repr_match_plain_pytorch(engine_and_reference):
    engine, expected = engine_and_reference
    prompt = create_text_batch(5)["input_ids"]
    assert torch.equal(
        engine.generate(prompt, max_new_tokens=6, use_cache=True),
        expected.generate(prompt, max_new_tokens=6),
    )
    assert repr(engine.model.norm.weight) == repr(expected.model.norm.weight)
    assert str(engine.lm_head.weight.data[0, :3]) == str(expected.lm_head.weight.data[0, :3])


def test_data_ptr_requires_held_context(engine_and_reference):
    engine, expected = engine_and_reference
    weight = engine.lm_head.weight
    with pytest.raises(RuntimeError, match=r"chunktide\.held"):
        weight.data_ptr()
    with chunktide.held(engine.lm_head):
        assert weight.detach().numpy() == pytest.approx(
            expected.lm_head.weight.detach().numpy(), abs=1e-6
        )


def test_destroy_restores_unmanaged_parameters(engine_and_reference):
    engine, expected = engine_and_reference
    engine.destroy()
    assert engine.lm_head.weight.data_ptr()
    assert_same_weights(engine.module, expected)
    with pytest.raises(RuntimeError, match="destroyed"):
        engine.step()


def test_saved_and_merged_adapter_preserves_loss(tmp_path):
    model = peft.get_peft_model(
        create_llama(), peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    )
    engine = create_evicting_engine(model)
    train_engine(engine, step_count=2)
    loss = engine(**create_text_batch(0)).loss.item()
    model.save_pretrained(tmp_path)
    assert peft.PeftModel.from_pretrained(create_llama(), tmp_path)(
        **create_text_batch(0)
    ).loss.item() == pytest.approx(loss)
    assert model.merge_and_unload()(**create_text_batch(0)).loss.item() == pytest.approx(loss)


def read_through_data_ptr(weight):
    floats = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
    return torch.frombuffer(floats, dtype=torch.float32).view(weight.shape)


class RawLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ read_through_data_ptr(weight).T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ read_through_data_ptr(weight), gradient.flatten(0, -2).T @ x.flatten(
            0, -2
        )


class FusedMlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(64, 128, bias=False)
        self.down = torch.nn.Linear(128, 64, bias=False)

    def forward(self, x):
        return RawLinear.apply(RawLinear.apply(x, self.up.weight).tanh(), self.down.weight)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_custom_kernels_using_data_ptr_match_plain_pytorch(reentrant):
    model = create_llama()
    for layer in model.model.layers:
        layer.mlp = FusedMlp()
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    expected = copy.deepcopy(model)
    assert train_engine(create_evicting_engine(model), step_count=4) == pytest.approx(
        train_reference(expected, step_count=4), rel=1e-5
    )


def test_compiled_layers_match_plain_pytorch():
    model = create_llama()
    expected = copy.deepcopy(model)
    engine = create_evicting_engine(model)
    for layer in model.model.layers:
        layer.compile(fullgraph=True)
    assert train_engine(engine, step_count=4) == pytest.approx(
        train_reference(expected, step_count=4), rel=1e-5
    )
    assert engine.plan().cached > 0
    with torch.no_grad():
        assert engine(**create_text_batch(9)).loss.item() == pytest.approx(
            expected(**create_text_batch(9)).loss.item()
        )
    with pytest.raises(RuntimeError, match="Raise device_budget"):
        torch.compile(lambda: sum(p.sum() for p in model.parameters()))()


def test_pytorch_idioms_work_or_raise():
    model = create_llama()
    engine, optimizer, *_ = chunktide.initialize(model=model, config=create_config())
    weight = model.lm_head.weight
    with pytest.raises(RuntimeError, match=r"Call engine\.backward"):
        model(**create_text_batch(0)).loss.backward()

    engine.backward(model(**create_text_batch(0)).loss)
    expected_gradient = engine.read(weight, chunktide.Part.GRADIENT)
    for read_gradient in (
        lambda: weight.grad.norm(),
        lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1),
        torch.optim.SGD(model.parameters()).step,
    ):
        with pytest.raises(RuntimeError, match="chunktide has taken the gradient"):
            read_gradient()
    optimizer.zero_grad()
    engine.backward(model(**create_text_batch(0)).loss)
    assert torch.equal(engine.read(weight, chunktide.Part.GRADIENT), expected_gradient)

    previous_weight = weight.detach().clone()
    optimizer.step()
    assert not torch.equal(weight, previous_weight)
    with pytest.raises(RuntimeError, match=r"no engine\.backward has finished"):
        engine.step()


def test_exception_in_backward_preserves_its_type():
    engine, *_ = chunktide.initialize(model=create_llama(), config=create_config())
    loss = engine(**create_text_batch(0)).loss
    loss.register_hook(lambda _: {}["absent"])
    with pytest.raises(KeyError, match="absent"):
        engine.backward(loss)
    assert train_engine(engine, step_count=1) == pytest.approx(
        train_reference(create_llama(), step_count=1)
    )


class ForkedWorkerDataset(torch.utils.data.Dataset):
    """Checks in a forked worker that reading `weight` raises, and returns get_dontfork_kib()."""

    def __init__(self, weight):
        self.weight = weight

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with pytest.raises(RuntimeError, match="forked process"):
            self.weight.sum()
        return torch.ones(1 << 20).sum(), get_dontfork_kib()


def get_dontfork_kib():
    """Returns the total size of this process's MADV_DONTFORK mappings."""
    mapping_kib = total_kib = 0
    with open("/proc/self/smaps") as lines:  # noqa: PTH123
        for key, *values in map(str.split, lines):
            mapping_kib = int(values[0]) if key == "Size:" else mapping_kib
            total_kib += mapping_kib if key == "VmFlags:" and "dc" in values else 0
    return total_kib


def test_forked_data_loader_workers_do_not_inherit_chunk_memory(engine_and_reference):
    engine, expected = engine_and_reference
    loss = engine(**create_text_batch(0)).loss  # Before backward, with transfers in flight.
    assert get_dontfork_kib() > 1000
    loader = torch.utils.data.DataLoader(
        ForkedWorkerDataset(engine.lm_head.weight),
        None,
        num_workers=2,
        timeout=60,
        multiprocessing_context="fork",
    )
    assert [(int(total), dontfork_kib) for total, dontfork_kib in loader] == [(1 << 20, 0)] * 4
    assert loss.item() == pytest.approx(expected(**create_text_batch(0)).loss.item())


PEAK_RSS_PROGRAM = """
import resource, chunktide, torch
get_peak_rss = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
torch.optim.Adam([torch.zeros(1)])  # Its first use imports much of PyTorch.
torch.ones(4 << 20)  # Freeing this makes malloc cache blocks of the weights' size.
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(128)))
initial_peak_rss = get_peak_rss()
engine = chunktide.initialize(model=model, config={"chunktide": {"device_budget": "64MiB"}})
print((get_peak_rss() - initial_peak_rss) / (128 << 22))
"""


def test_initialize_does_not_duplicate_weights_in_memory():
    assert float(subprocess.check_output([sys.executable, "-c", PEAK_RSS_PROGRAM])) < 0.15


def test_import_reports_pytorch_version_mismatch():
    code = "import torch; torch.__version__ = '2.99.0+cpu'; import chunktide"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "built for PyTorch 2." in stderr
    assert "2.99.0+cpu is installed" in stderr
