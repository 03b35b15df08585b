import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from conftest import run_cli
from cuda_harness import MIB, build_llama, get_retry_count, make_batch, requires_cuda

from chunktide.transformers import Trainer

pytestmark = requires_cuda

STARTUP_SCRIPT = """
import chunktide, torch
engine = chunktide.initialize(model=torch.nn.Linear(1024, 1024), config={})[0]
engine.backward(engine(torch.ones(1024, device=engine.device)).sum())
snapshot = torch.cuda.memory._snapshot()
print(any(segment["is_expandable"] for segment in snapshot["segments"]))
print(snapshot["allocator_settings"]["garbage_collection_threshold"])
"""


def run_startup_script(allocator_settings):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator_settings}
    command = [sys.executable, "-c", STARTUP_SCRIPT]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_enabling_expandable_segments_preserves_other_allocator_settings():
    result = run_startup_script("garbage_collection_threshold:0.75,max_split_size_mb:128")
    assert result.stdout.split() == ["True", "0.75"], result.stderr


def test_non_native_allocator_backend_is_rejected():
    assert "backend is cudaMallocAsync" in run_startup_script("backend:cudaMallocAsync").stderr


def test_trainer_trains_evaluates_and_resumes_within_the_budget(tmp_path):
    batch = make_batch(256)["input_ids"].cpu()
    samples = [{"input_ids": row, "labels": row} for row in batch] * 6
    retry_counts = []

    class RetryRecorder(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            retry_counts.append(get_retry_count())

    def train_and_evaluate(resume_from_checkpoint=None):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=6, per_device_train_batch_size=2, bf16=True, save_steps=5
        )
        trainer = Trainer(
            build_llama(hidden_size=512, layer_count=4).cpu(),
            arguments,
            train_dataset=samples,
            callbacks=[RetryRecorder()],
            config={"chunktide": {"device_budget": 600 * MIB}},
        )
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        trainer.train(resume_from_checkpoint)
        assert trainer.engine.plan().host_bytes > 0
        assert trainer.engine.global_steps == 6
        loss = trainer.evaluate(samples[:2])["eval_loss"]
        assert torch.cuda.max_memory_reserved() <= 600 * MIB
        trainer.engine.destroy()
        return loss

    expected_loss = train_and_evaluate()
    assert retry_counts[4] == retry_counts[2]
    assert train_and_evaluate(str(tmp_path / "checkpoint-5")) == pytest.approx(
        expected_loss, rel=1e-3
    )


def test_cli_offloads_within_the_budget(tmp_path):
    flags = {"model": "llama-100m", "bf16": True, "max_seq_length": 512, "max_steps": 4}
    run_cli("train", device_budget="800MiB", output_dir=tmp_path, **flags)
    steps = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert len(steps) == 4
    assert steps[-1]["bytes_to_device"] > 0
    assert 0 < max(step["device_peak_bytes"] for step in steps) <= 800 * MIB
