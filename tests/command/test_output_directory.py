"""Failures, signals and concurrent runs never lose a checkpoint."""

import os
import signal
import subprocess

import pytest
from conftest import CLI_PATH, format_flags, launch_processes, wait_for_processes
from test_checkpoints import count_completed_steps, list_checkpoints, wait_until


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def kill_after_line(command, prefix):
    (process,) = launch_processes(command)
    assert any(line.startswith(prefix) for line in process.stdout)
    process.kill()
    wait_for_processes([process], check=False)


def test_resume_fails_if_checkpoints_cannot_be_listed(run_training, small_model_flags):
    flags = {"max_steps": 2, "resume": True, **small_model_flags}
    run = run_training(**flags)
    (run.output_directory / "checkpoints").rename(run.output_directory / "moved")
    (run.output_directory / "checkpoints").symlink_to("unmounted")
    expected_files = read_files(run.output_directory)
    process = run_training(output_dir=run.output_directory, check=False, **flags).process
    assert process.returncode == 1
    assert "cannot list" in process.stderr
    assert read_files(run.output_directory) == expected_files


def test_rollback_deletes_later_checkpoints_only_after_saving(run_training, small_model_flags):
    run = run_training(max_steps=6, save_steps=2, keep_checkpoints=0, **small_model_flags)
    expected_history = run.history
    flags = {"output_dir": run.output_directory, **small_model_flags}
    rollback_flags = {
        "load_cp": run.output_directory,
        "load_cp_id": 2,
        "overwrite_output_dir": True,
        **flags,
    }

    kill_after_line(
        run_training.build_command(max_steps=10**6, lr=0.5, **rollback_flags)[0], "step 9/"
    )
    assert list_checkpoints(run) == ["step-2", "step-4", "step-6"]
    run_training(max_steps=6, resume=True, **flags)
    assert run.history == expected_history

    run_training(max_steps=3, **rollback_flags)
    assert list_checkpoints(run) == ["step-2", "step-3"]
    assert run.history == [values[:3] for values in expected_history]


def test_overwrite_keeps_earlier_checkpoints_until_first_save(run_training, small_model_flags):
    run = run_training(max_steps=4, save_steps=2, **small_model_flags)
    flags = {
        "output_dir": run.output_directory,
        "overwrite_output_dir": True,
        "seed": 1,
        **small_model_flags,
    }
    kill_after_line(run_training.build_command(max_steps=10**6, **flags)[0], "step 3/")
    assert list_checkpoints(run) == ["step-2", "step-4"]
    run_training(max_steps=2, save_steps=1, **flags)
    assert list_checkpoints(run) == ["step-1", "step-2"]
    assert not list(run.output_directory.glob(".*"))


def test_directory_is_locked_before_first_step(small_model_flags, tmp_path):
    command = [CLI_PATH, "train", "--no_cuda", *format_flags(small_model_flags)]
    (first_process,) = launch_processes(
        [*command, "--train_batch_size", "512", "--max_steps", "2"], cwd=tmp_path
    )
    try:
        assert "into out/run-1" in first_process.stdout.readline()
        first_process.send_signal(signal.SIGSTOP)
        command += ["--max_steps", "1"]
        assert (
            "into out/run-2"
            in wait_for_processes(launch_processes(command, cwd=tmp_path))[0].stdout
        )
        command += ["--output_dir", "out/run-1", "--overwrite_output_dir"]
        for result in wait_for_processes(
            launch_processes(command, world_size=2, cwd=tmp_path), check=False
        ):
            assert "another run is writing" in result.stderr
    finally:
        first_process.kill()


def test_failed_start_leaves_no_directory(run_training, small_model_flags, tmp_path):
    flags = {
        "output_dir": tmp_path / "new/run",
        "load_cp": tmp_path / "absent",
        **small_model_flags,
    }
    assert "does not exist" in run_training(check=False, **flags).process.stderr
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGPIPE]
)
def test_signal_saves_when_output_pipe_is_closed(signal_number, run_training, small_model_flags):
    command, output_directory = run_training.build_command(max_steps=10**6, **small_model_flags)
    read_end, write_end = os.pipe()
    processes = launch_processes(
        command,
        stdout=write_end,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    os.close(write_end)
    wait_until(lambda: count_completed_steps(output_directory) >= 2, processes)
    if signal_number != signal.SIGPIPE:
        processes[0].send_signal(signal_number)
    os.close(read_end)
    assert wait_for_processes(processes, check=False)[0].returncode == 128 + signal_number
    assert (
        output_directory
        / f"checkpoints/step-{count_completed_steps(output_directory)}/manifest.json"
    ).exists()
