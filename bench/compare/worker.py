"""Times one trainer, in a separate process: worker.py NAME JOB_JSON RESULT_FILE."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch

import baselines
from job import WARMUP_STEP_COUNT, Job


def main() -> None:
    name, job, result_path = sys.argv[1], Job(**json.loads(sys.argv[2])), Path(sys.argv[3])
    is_cuda = baselines.DEVICE == "cuda"
    if name in ("fsdp2", "gemini", "deepspeed", "reflow"):
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        backend = "cpu:gloo,cuda:nccl" if is_cuda else "gloo"
        torch.distributed.init_process_group(
            backend, f"file://{result_path}.store", rank=0, world_size=1
        )
    torch.manual_seed(0)
    start_time = time.perf_counter()
    trainer: baselines.Trainer = getattr(baselines, f"create_{name}")(job)
    startup_seconds = time.perf_counter() - start_time
    tokens = torch.randint(
        job.shape["vocab_size"], (job.batch_size, job.sequence_length), device=baselines.DEVICE
    )
    step_seconds, retry_counts = [], []
    for _ in range(WARMUP_STEP_COUNT + job.step_count):
        start_time = time.perf_counter()
        loss = trainer.model(input_ids=tokens, labels=tokens).loss
        trainer.backward(loss)
        trainer.update()
        loss_value = loss.item()
        if is_cuda:
            torch.cuda.current_stream().synchronize()
        step_seconds.append(time.perf_counter() - start_time)
        retry_counts.append(torch.cuda.memory_stats()["num_alloc_retries"] if is_cuda else 0)
        print(f"{step_seconds[-1]:.3f} s, loss {loss_value:.4f}, {retry_counts[-1]} retries so far")
    plan = trainer.get_plan()
    print(plan or "", flush=True)
    result = {
        "step_seconds": statistics.median(step_seconds[WARMUP_STEP_COUNT:]),
        "startup_seconds": startup_seconds,
        "predicted_seconds": plan and plan.predicted_step_seconds,
        "retry_count": retry_counts[-1] - retry_counts[WARMUP_STEP_COUNT - 1],
    }
    result_path.write_text(json.dumps(result))
    os._exit(0)  # Some baselines hang in their destructors.


if __name__ == "__main__":
    main()
