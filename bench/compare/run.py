"""Times the floor, chunktide and the installed baselines on one model, and prints their ratios."""

import argparse
import dataclasses
import importlib.util
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from job import GIB, WARMUP_STEP_COUNT, WORKLOADS, Job

# Each baseline's package, and whether it can offload only a part of its optimizer state.
BASELINES = {
    "fsdp2": ("torch", True),
    "gemini": ("colossalai", True),
    "deepspeed": ("deepspeed", True),
    "reflow": ("deepspeed", False),
    "trainstream": ("trainstream", False),
}
BASELINE_ENVIRONMENT = {
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    "DS_PIN_MEMORY_BACKEND": "native",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# The workloads are sized for an H100, so a larger GPU is limited to its memory.
H100_BYTES = 78 * GIB


@dataclasses.dataclass
class Result:
    step_seconds: float
    startup_seconds: float
    host_bytes: int
    predicted_seconds: float | None = None
    retry_count: int | None = None  # Of the CUDA allocator, in the timed steps.


class RunFailedError(Exception):
    pass


def is_gpu_larger_than_h100() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0]) << 20 > 1.1 * H100_BYTES


def run_process(
    command: list[str], log_path: Path, timeout: float, is_baseline: bool = False
) -> int:
    """Returns the peak resident bytes. Kills a process that is about to exhaust the host."""
    environment = os.environ | (BASELINE_ENVIRONMENT if is_baseline else {})
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    deadline = time.monotonic() + timeout
    while not (outcome := os.wait4(process.pid, os.WNOHANG))[0]:
        available_kib = re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]
        if (timed_out := time.monotonic() > deadline) or int(available_kib) << 10 < 2 * GIB:
            process.kill()
            process.wait()
            raise RunFailedError("timed out" if timed_out else "out of host memory")
        time.sleep(0.05)
    process.returncode = os.waitstatus_to_exitcode(outcome[1])
    if process.returncode:
        errors = [line for line in log_path.read_text().splitlines() if "rror" in line]
        raise RunFailedError(errors[-1][:140] if errors else f"exit status {process.returncode}")
    return outcome[2].ru_maxrss << 10


def time_python(name: str, job: Job, directory: Path, timeout: float) -> Result:
    worker = Path(__file__).with_name("worker.py")
    command = [sys.executable, str(worker), name, json.dumps(vars(job)), str(directory / "result")]
    host_bytes = run_process(command, directory / "log", timeout, name in BASELINES)
    return Result(host_bytes=host_bytes, **json.loads((directory / "result").read_text()))


def time_command(program: str, job: Job, directory: Path, timeout: float) -> Result:
    """The CLI's startup time is all time outside steps, including the model export."""
    (directory / "model").mkdir()
    (directory / "model/config.json").write_text(json.dumps({"model_type": "llama", **job.shape}))
    (directory / "ds.json").write_text(json.dumps(job.build_chunktide_config()))
    flags = {
        "model": directory / "model",
        "cf": directory / "ds.json",
        "max_seq_length": job.sequence_length,
        "max_steps": WARMUP_STEP_COUNT + job.step_count,
        "output_dir": directory / "out",
    }
    command = [program, "train", *(f"--{key}={value}" for key, value in flags.items())]
    start_time = time.perf_counter()
    host_bytes = run_process(command, directory / "log", timeout)
    total_seconds = time.perf_counter() - start_time
    lines = (directory / "out/metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line)["step_s"] for line in lines]
    return Result(
        statistics.median(steps[WARMUP_STEP_COUNT:]), total_seconds - sum(steps), host_bytes
    )


def list_attempts(name: str, job: Job, fractions: list[float]) -> list[dict[str, Job]]:
    """For each of a trainer's rows, the labelled jobs to try until one runs."""
    if name == "floor":
        return [{name: job}]
    if name not in BASELINES:
        return [
            {name: job},
            {f"{name}, retaining": dataclasses.replace(job, retains_activations=True)},
        ]
    package, supports_partial_offload = BASELINES[name]
    if importlib.util.find_spec(package) is None:
        print(f"{name}: {package} is not installed")
        return []
    # A baseline is fastest with the smallest offloaded fraction that fits.
    return [
        {
            f"{name}, {fraction:.0%} offloaded": dataclasses.replace(
                job, offloaded_fraction=fraction
            )
            for fraction in (
                sorted(fractions)
                if supports_partial_offload and not job.offloads_weights
                else [1.0]
            )
        }
    ]


def print_table(results: dict[str, Result]) -> None:
    baseline_seconds = [row.step_seconds for label, row in results.items() if "offloaded" in label]
    titles = ("step", "of floor", "speedup", "predicted", "start-up", "host", "retries")
    print(f"{'':28}" + "".join(f"{title:>10}" for title in titles))
    for label, row in results.items():
        cells = (
            f"{row.step_seconds:.3f} s",
            f"{results['floor'].step_seconds / row.step_seconds:.0%}" if "floor" in results else "",
            f"{min(baseline_seconds) / row.step_seconds:.2f}x" if baseline_seconds else "",
            f"{row.predicted_seconds / row.step_seconds - 1:+.0%}" if row.predicted_seconds else "",
            f"{row.startup_seconds:.1f} s",
            f"{row.host_bytes / GIB:.1f} GiB",
            "" if row.retry_count is None else str(row.retry_count),
        )
        print(f"{label:28}" + "".join(f"{cell:>10}" for cell in cells))


def parse_arguments() -> argparse.Namespace:
    names = ["floor", "chunktide", "command", *BASELINES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--splits",
        nargs="+",
        type=float,
        default=[0.3, 0.4, 0.5, 0.6, 0.8, 1],
        help="the fractions of a baseline's optimizer state to try on the host",
    )
    parser.add_argument("--host_budget", help="chunktide's host budget, such as 120GiB")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each process")
    parser.add_argument("--verbose", action="store_true", help="print each process's last output")
    parser.add_argument("--command", default=str(Path(__file__).parents[2] / "build/chunktide"))
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    job = dataclasses.replace(
        WORKLOADS[args.workload], step_count=args.steps, host_budget=args.host_budget
    )
    if job.device_budget is None and is_gpu_larger_than_h100():
        job.device_budget = H100_BYTES

    results: dict[str, Result] = {}
    has_failed = False
    for name in args.only:
        timer, target = (time_command, args.command) if name == "command" else (time_python, name)
        for attempts in list_attempts(name, job, args.splits):
            for label, attempt in attempts.items():
                with tempfile.TemporaryDirectory() as directory:
                    try:
                        results[label] = timer(target, attempt, Path(directory), args.timeout)
                        print(f"{label}: {results[label].step_seconds:.3f} s", flush=True)
                    except RunFailedError as error:
                        print(f"{label}: failed: {error}", flush=True)
                        has_failed |= name not in BASELINES
                    if args.verbose:
                        print(Path(directory, "log").read_text()[-2000:], flush=True)
                if label in results:
                    break
    print_table(results)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
