"""A step from Python with everything resident, against plain PyTorch with fused AdamW.

The two alternate on copies of one Hugging Face Llama, and the ratio is of their median times.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import transformers

import chunktide

# hidden_size, intermediate_size, layer_count, batch_size, length and step_count.
SHAPES = {
    "tiny": (64, 176, 2, 2, 32, 600),
    "small": (256, 704, 4, 4, 128, 100),
    "large": (1024, 2816, 12, 2, 256, 9),
}


def measure_seconds(step: Callable[[], torch.Tensor]) -> float:
    start_time = time.perf_counter()
    step().item()
    return time.perf_counter() - start_time


def compare_step_times(shape: str, clipping: bool) -> None:
    hidden_size, intermediate_size, layer_count, batch_size, length, step_count = SHAPES[shape]
    sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layer_count,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=8 * hidden_size, num_attention_heads=4, use_cache=False, **sizes
        )
    )
    engine, *_ = chunktide.initialize(
        model=copy.deepcopy(model),
        config={"gradient_clipping": float(clipping), "optimizer": {"params": {"lr": 1e-5}}},
    )
    optimizer = torch.optim.AdamW(model.to(engine.device).parameters(), 1e-5, fused=True)
    tokens = torch.randint(8 * hidden_size, (batch_size, length), device=engine.device)

    def run_pytorch_step() -> torch.Tensor:
        loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if clipping:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def run_chunktide_step() -> torch.Tensor:
        loss: torch.Tensor = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss

    times = [
        (measure_seconds(run_pytorch_step), measure_seconds(run_chunktide_step))
        for _ in range(3 + step_count)
    ][3:]
    pytorch_seconds, chunktide_seconds = map(statistics.median, zip(*times, strict=True))
    print(
        f"{shape:6} {model.num_parameters() / 1e6:6.1f}M  clipping {clipping!s:5}  "
        f"plain {pytorch_seconds * 1e3:8.2f} ms  "
        f"chunktide / plain {chunktide_seconds / pytorch_seconds:.3f}"
    )
    engine.destroy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    for name in parser.parse_args().shapes:
        compare_step_times(name, clipping=True)
        compare_step_times(name, clipping=False)
