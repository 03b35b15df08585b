"""Hugging Face models against plain PyTorch, under a budget that forces eviction."""

import copy

import peft
import pytest
import torch
import transformers as hf
from harness import (
    SIZES,
    assert_same_weights,
    create_config,
    create_evicting_engine,
    create_llama,
    create_text_batch,
    train_engine,
    train_reference,
)

import chunktide


def create_image_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        "pixel_values": torch.randn(1, 3, 8, 8, generator=generator),
        "labels": torch.tensor([seed % 2]),
    }


def create_lora():
    return peft.get_peft_model(
        create_llama(),
        peft.LoraConfig(
            r=4, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False
        ),
    )


def enable_recompute(model):
    model.activation_checkpointing_enable()
    chunktide.recompute_layers(model)
    return model


def create_checkpointed_llama(reentrant):
    model = create_llama(attention_dropout=0.1)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


MODELS = {
    "llama": create_llama,
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=97, n_embd=64, n_layer=4, n_head=4, n_positions=8)
    ),
    "bert": lambda: hf.BertForMaskedLM(
        hf.BertConfig(vocab_size=97, max_position_embeddings=8, **SIZES)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=97,
            d_model=64,
            d_ff=128,
            d_kv=16,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
        )
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(vocab_size=97, num_local_experts=4, num_key_value_heads=2, **SIZES)
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SIZES)),
    "lora": create_lora,
    "reentrant-checkpointing": lambda: create_checkpointed_llama(True),
    "checkpointing": lambda: create_checkpointed_llama(False),
}


def assert_matches_reference(model, create_batch):
    expected = copy.deepcopy(model.train())
    engine = create_evicting_engine(model, create_batch)
    assert train_engine(engine, create_batch) == pytest.approx(
        train_reference(expected, create_batch), rel=1e-5
    )
    assert engine.plan().cached > 0
    assert engine.last_step.bytes_to_device > 0
    assert_same_weights(model, expected)


@pytest.mark.parametrize("name", MODELS)
def test_tiny_model_matches_plain_pytorch(name):
    torch.manual_seed(0)
    assert_matches_reference(
        MODELS[name](), create_image_batch if name == "vit" else create_text_batch
    )


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "lora"])
def test_recomputed_layers_match_plain_pytorch_with_and_without_retained_activations(name):
    torch.manual_seed(0)
    expected = MODELS[name]().train()
    evicting_engine = create_evicting_engine(enable_recompute(copy.deepcopy(expected)))
    config = create_config()
    config["chunktide"]["keep_regions"] = False
    recomputing_engine, *_ = chunktide.initialize(
        model=enable_recompute(copy.deepcopy(expected)), config=config
    )
    retaining_engine, *_ = chunktide.initialize(
        model=enable_recompute(copy.deepcopy(expected)), config=create_config()
    )
    history = train_engine(recomputing_engine)
    assert history == pytest.approx(train_reference(expected), rel=1e-5)
    assert train_engine(evicting_engine) == train_engine(retaining_engine) == history
    assert (recomputing_engine.plan().kept_regions, retaining_engine.plan().kept_regions) == (0, 4)
    assert_same_weights(retaining_engine.module, expected)


def test_recompute_supports_nested_values_and_propagates_exceptions():
    def multiply_pair(pair, *, scale, fail=False):
        if fail:
            raise KeyError("from the checkpointed function")
        return {"product": pair[0] * pair[1] * scale, "rest": (None, "text")}

    a, b = (torch.tensor(value, requires_grad=True) for value in (2.0, 3.0))
    result = chunktide.recompute(multiply_pair, (a, b), scale=5)
    result["product"].backward()
    assert (a.grad, b.grad, result["rest"]) == (15, 10, (None, "text"))
    with pytest.raises(KeyError, match="from the checkpointed function"):
        chunktide.recompute(multiply_pair, (a, b), scale=5, fail=True)
    with pytest.raises(ValueError, match="activation checkpointing first"):
        chunktide.recompute_layers(create_llama())


def test_pretrained_distilgpt2_matches_plain_pytorch(download_model):
    assert_matches_reference(
        hf.AutoModelForCausalLM.from_pretrained(download_model("distilbert/distilgpt2")),
        create_text_batch,
    )
