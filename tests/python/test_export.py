"""An export loads in transformers, peft or diffusers with the trained model's outputs."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from conftest import ROOT
from harness import create_engine, create_text_batch, create_tiny_llama, train_engine

import chunktide

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_and_export(engine, directory, **options):
    engine.save_checkpoint(directory / "checkpoints")
    chunktide.export(directory / "checkpoints", directory / "export", **options)
    return directory / "export"


def assert_same_logits(actual, expected):
    with torch.no_grad():
        torch.testing.assert_close(
            *(model.eval()(**create_text_batch(9)).logits for model in (actual, expected))
        )


def load_pretrained_strictly(directory):
    model, loading_info = hf.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True
    )
    assert not any(loading_info.values())
    return model


LORA = {"r": 2, "target_modules": ["q_proj"]}
ADAPTERS = {
    "modules_to_save": peft.LoraConfig(**LORA, modules_to_save=["lm_head", "norm"]),
    "dora": peft.LoraConfig(r=2, target_modules=["v_proj", "embed_tokens"], use_dora=True),
    "tokens": peft.LoraConfig(**LORA, trainable_token_indices=list(range(50))),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
    "vera": peft.VeraConfig(**LORA),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "p_tuning": peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter_export_loads_in_peft(name, tmp_path):
    model = peft.get_peft_model(create_tiny_llama(), copy.deepcopy(ADAPTERS[name]), "named")
    engine = create_engine(model)
    train_engine(engine, step_count=3)
    directory = save_and_export(engine, tmp_path, trainable_only=True)
    assert_same_logits(peft.PeftModel.from_pretrained(create_tiny_llama(), directory), model)
    with pytest.raises(RuntimeError, match="contains a PEFT model"):
        chunktide.export(tmp_path / "checkpoints", tmp_path / "full_model")


def test_adapter_export_has_trained_base_weights_and_inactive_adapters(tmp_path):
    model = create_tiny_llama()
    for name in ("first", "second"):
        model.add_adapter(peft.LoraConfig(**LORA, init_lora_weights=False), name)
    model.model.norm.requires_grad_(True)
    engine = create_engine(model)
    train_engine(engine, step_count=3)
    engine.save_checkpoint(tmp_path / "checkpoints", exclude_frozen_parameters=True)
    chunktide.export(tmp_path / "checkpoints", tmp_path / "export", trainable_only=True)
    for name, subdirectory in (("second", ""), ("first", "first")):
        model.set_adapter(name)
        directory = tmp_path / "export" / subdirectory
        assert_same_logits(peft.PeftModel.from_pretrained(create_tiny_llama(), directory), model)


def test_adapter_checkpoint_of_version_0_2_resumes_and_exports(tmp_path):
    checkpoint_directory = ROOT / "tests/fixtures/python-checkpoint-0.2"
    adapter = peft.LoraConfig(
        r=2, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"], use_dora=True
    )
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_max_lr": 0.1}}
    engine = create_engine(peft.get_peft_model(create_tiny_llama(), adapter), scheduler=schedule)
    assert engine.load_checkpoint(checkpoint_directory)[1] == {"epoch": 1}
    chunktide.export(checkpoint_directory, tmp_path, trainable_only=True)
    assert_same_logits(peft.PeftModel.from_pretrained(create_tiny_llama(), tmp_path), engine)
    # The original run's loss and gradient norm for the two steps after the checkpoint.
    expected = [4.611551, 6.654968, 4.606790, 3.928389]
    assert train_engine(engine, step_count=2, first_step=4) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_export_and_save_pretrained_preserve_original_dtype_and_frozen_values(
    dtype, precision, tmp_path
):
    model = create_tiny_llama().to(dtype)
    model.model.embed_tokens.requires_grad_(False)
    frozen = model.model.embed_tokens.weight.detach().clone()
    engine = create_engine(model, **{precision: {"enabled": True, "loss_scale": 8}})
    train_engine(engine, step_count=2)
    loaded = load_pretrained_strictly(save_and_export(engine, tmp_path))
    model.save_pretrained(tmp_path / "saved")
    engine.destroy()
    saved = load_pretrained_strictly(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.model.embed_tokens.weight, frozen, rtol=0, atol=0)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def create_manually_tied_llama():
    model = create_tiny_llama()
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


def create_compiled_llama():
    model = create_tiny_llama()
    model.model.norm = torch.compile(model.model.norm, backend="eager")
    return model


def create_mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=97, **sizes, **heads))


@pytest.mark.parametrize(
    "create_model", [create_manually_tied_llama, create_compiled_llama, create_mixtral]
)
def test_model_export_loads_in_transformers(create_model, tmp_path):
    engine = create_engine(create_model())
    engine.module.generation_config.max_new_tokens = 7
    with torch.compiler.set_stance("force_eager"):
        train_engine(engine, step_count=2)
        loaded = load_pretrained_strictly(save_and_export(engine, tmp_path))
        assert_same_logits(loaded, engine)
    assert loaded.generation_config.max_new_tokens == 7


def test_model_export_loads_in_diffusers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    engine, images = create_engine(model), torch.randn(1, 3, 4, 4)
    engine.backward(engine(images).sample.square().mean())
    engine.step()
    directory = save_and_export(engine, tmp_path)
    loaded = diffusers.AutoencoderKL.from_pretrained(directory)
    torch.testing.assert_close(loaded(images).sample, model(images).sample)


def test_partial_export_does_not_load_as_a_model(tmp_path):
    model = create_tiny_llama()
    model.model.requires_grad_(False)
    directory = save_and_export(create_engine(model), tmp_path, trainable_only=True)
    assert list(safetensors.torch.load_file(directory / "model.safetensors")) == ["lm_head.weight"]
    assert not (directory / "config.json").exists()


def test_overwriting_adapter_with_model_removes_adapter_config(tmp_path):
    peft_model = peft.get_peft_model(
        create_tiny_llama(), peft.LoraConfig(**LORA, init_lora_weights=False)
    )
    peft_model.save_pretrained(tmp_path / "export")
    engine = create_engine(create_tiny_llama())
    assert_same_logits(
        load_pretrained_strictly(save_and_export(engine, tmp_path, overwrite=True)), engine
    )
