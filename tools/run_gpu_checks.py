"""The checks of tools/gpu-check, with the most informative first."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOTAL_TIMEOUT_SECONDS = 460
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
ENGINE_TESTS = ["build/engine_tests", "--gtest_brief=1"]
COMPARE = [sys.executable, "bench/compare/run.py"]


@dataclass
class Check:
    name: str
    timeout_seconds: float
    command: list[str]


# The checks of one stage run concurrently. A benchmark has a separate stage.
STAGES = [
    [
        Check(
            "backend contract, kernel bits",
            30,
            ["build/core_tests", "--gtest_brief=1", "--gtest_filter=BackendContract.*/cuda"],
        )
    ],
    [
        Check("results against PyTorch", 150, [*PYTEST, "tests/cuda/test_results.py"]),
        Check("budgets and the allocator", 150, [*PYTEST, "tests/cuda/test_budget.py"]),
        Check("Trainer, command, start-up", 150, [*PYTEST, "tests/cuda/test_entry_points.py"]),
        Check("two NCCL ranks", 150, [*PYTEST, "tests/cuda/test_nccl.py"]),
    ],
    [Check("1B step in 6 GiB", 100, [*COMPARE, "1b", "--only", "floor", "chunktide"])],
    [
        Check("C++ resources", 150, [*ENGINE_TESTS, "--gtest_filter=Resources.*"]),
        Check("other C++ engine tests", 180, [*ENGINE_TESTS, "--gtest_filter=-Resources.*"]),
    ],
]


def run_check(check: Check, deadline: float) -> tuple[str, float]:
    """Prints the end of the check's output, and returns its outcome and duration."""
    start_time = time.monotonic()
    timeout = min(check.timeout_seconds, deadline - start_time)
    if timeout <= 0:
        return "not run", 0
    environment = os.environ | {"CHUNKTIDE_REQUIRE_GPU": "1"}
    if check.command[: len(COMPARE)] != COMPARE:
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    with subprocess.Popen(
        check.command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
            outcome = "passed" if process.returncode == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            output, outcome = process.communicate()[0], "TIMED OUT"
    shown_length = 800 if outcome == "passed" else 20000
    print(f"==== {check.name}: {outcome}\n{output[-shown_length:]}", flush=True)
    return outcome, time.monotonic() - start_time


def main() -> None:
    deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS
    results: dict[str, tuple[str, float]] = {}
    with concurrent.futures.ThreadPoolExecutor() as executor:
        for stage in STAGES:
            futures = {check.name: executor.submit(run_check, check, deadline) for check in stage}
            results |= {name: future.result() for name, future in futures.items()}
    for name, (outcome, seconds) in results.items():
        print(f"{name:32}{outcome:>10}{seconds:6.0f} s")
    sys.exit(any(outcome != "passed" for outcome, _ in results.values()))


if __name__ == "__main__":
    main()
