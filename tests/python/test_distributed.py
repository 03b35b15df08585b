import sys
from pathlib import Path

from conftest import launch_processes, wait_for_processes

WORKER_COMMAND = [sys.executable, Path(__file__).with_name("distributed_worker.py")]


def test_ranks_with_divergent_execution_match_plain_pytorch():
    cases = [
        "check_expert_routing_and_single_rank_reads",
        "check_weight_writes_and_discarded_gradients",
        "check_reverted_weight_swaps",
        "check_custom_process_group",
        "check_one_bit_adam",
    ]
    wait_for_processes(launch_processes([*WORKER_COMMAND, ",".join(cases)], 3))


def test_peers_report_rank_that_takes_fewer_steps():
    results = wait_for_processes(
        launch_processes([*WORKER_COMMAND, "train_fewer_steps_on_rank_one"], 3), check=False
    )
    assert [result.returncode for result in results] == [1, 0, 1]
    assert all("rank 1 has finished training" in results[rank].stderr for rank in (0, 2))


def test_peers_report_rank_blocked_in_external_barrier():
    results = wait_for_processes(
        launch_processes([*WORKER_COMMAND, "block_rank_one_in_external_barrier"], 3), check=False
    )
    assert all("rank 1 does not answer" in results[rank].stderr for rank in (0, 2))


def test_trainer_matches_transformers_data_parallel_training(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    cases = "check_trainer_parity,check_save_model_on_rank_zero"
    wait_for_processes(
        launch_processes([*torchrun, "--local-addr=127.0.0.1", WORKER_COMMAND[1], cases, tmp_path])
    )
    assert (tmp_path / "1/checkpoint-2/global_step2/moment1-1.safetensors").exists()
