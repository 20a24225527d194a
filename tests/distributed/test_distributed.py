"""DistOpt on real ranks, which run the jobs in ranks.py."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from singa_lite import opt
from singa_lite.distributed import launchers
from singa_lite.errors import DistributedError
from tests.checks import assert_close
from tests.distributed import ranks

MODES = pytest.mark.parametrize("mode", ["eager", "graph"])


def launch(count, *arguments, options=()):
    """The `mpich` wheel puts its mpiexec beside the interpreter."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [mpiexec if mpiexec.exists() else "mpiexec", *options, "-n", str(count)]
    root = Path(__file__).parents[2]
    return subprocess.run(
        [*command, sys.executable, *arguments],
        cwd=root,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    jobs = "as_in_one_process", "variants", "facts", "resumed", "resumed_sparse", "late_plans"
    finished = launch(2, "-W", "error", "-m", "tests.distributed.ranks", folder, *jobs)
    assert finished.returncode == 0, finished.stderr
    first, second = (pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1))
    return {job: (first[job], second[job]) for job in jobs} | {"printed": finished.stdout}


def test_two_ranks_end_with_the_weights_and_figures_of_one_process(two):
    first, second = two["as_in_one_process"]
    alone = ranks.as_in_one_process(None)
    for name, want in alone.items():
        assert_close(first[name], want, 2e-3 if "half" in name else 2e-5)
        assert_close(first[name], second[name], 0)
    for name in "graph all above 0", "graph top 100%", "graph half":
        assert_close(first[name], alone["eager dense"], 2e-3 if "half" in name else 2e-5)


@MODES
def test_a_parameter_that_one_rank_skips_trains_and_one_that_all_skip_stays(two, mode):
    for results in two["variants"]:
        # With a rate and a decay of 1, a trained weight ends as minus its mean gradient.
        assert results[mode]["unused"] == [[5, 2.5, 3.5, -5], [1, 1, 3.5, -5], [0, 0, 0, 0]]


@MODES
def test_compressed_updates_send_what_they_should(two, mode):
    """The gradients are [8, 3, 0, 0] and [0, 0, 5, -12], for four steps."""
    for results in two["variants"]:
        assert results[mode]["forgetful"] == [32 / 2, 0, 0, -48 / 2]
        assert results[mode]["threshold"] == [32 / 2, 9 / 2, 20 / 2, -48 / 2]
        assert results[mode]["top"] == [32 / 2, 9 / 2, 15 / 2, -48 / 2]
        assert results[mode]["clipped"] == [16 / 2, 12 / 2, 16 / 2, -16 / 2]


@MODES
def test_partial_updates_average_the_buckets_in_turn(two, mode):
    gradients = np.array([[8, 3, 0, 0], [0, 0, 5, -12]])
    for own, results in zip(gradients, two["variants"]):
        want = [n * gradients.mean(0) + (4 - n) * own for n in (3, 2, 4)]
        assert_close(results[mode]["partial"], want)


def test_ranks_know_their_place_and_draw_their_own_masks(two):
    first, second = two["facts"]
    assert (first["ranks"], second["ranks"]) == ((2, 0, 0), (2, 1, 1))
    assert first["total"] == second["total"] == 3
    assert first["threads"] == second["threads"] <= max(os.cpu_count() // 2, 1)
    assert 16 < (first["mask"] != second["mask"]).sum() < 48


def test_host_calls_stay_the_same_from_call_to_call(two):
    assert two["late_plans"] == ((0, 16), (0, 16))


def test_buckets_leave_while_backward_goes_on(two):
    assert two["facts"][0]["exchanges before the last gradient"] >= 3


@pytest.mark.parametrize("job", ["resumed", "resumed_sparse"])
def test_one_rank_prints_and_a_run_resumes_bit_for_bit(two, job):
    (whole, resumed), (_, on_second_rank) = two[job]
    assert_close(resumed, whole, 0)
    assert_close(on_second_rank, whole, 0)
    assert two["printed"].count("Epoch") == two["printed"].count("Epoch 3/3") == 1


@pytest.mark.parametrize(
    ("job", "message"),
    [("raises", "KeyError: 'no such key'"), ("exits", "Rank 1 has exited"), ("is_killed", "")],
)
def test_a_failure_on_one_rank_ends_the_job_and_leaves_a_whole_checkpoint(job, message, tmp_path):
    finished = launch(2, "-m", "tests.distributed.ranks", tmp_path, job)
    assert finished.returncode != 0 and message in finished.stderr
    assert len(ranks.Net().load_states(tmp_path / "run")["history"]["loss"]) == 1


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("raises_before_mpi_starts", "FileNotFoundError: no data here"),
        ("exits_before_mpi_starts", "A rank has exited before it created its DistOpt"),
        ("hangs_before_mpi_starts", "Waiting for every rank to create its DistOpt"),
        ("has_more_batches", "different numbers of batches"),
        ("trains_other_parameters", "not training the same parameters"),
    ],
)
def test_ranks_that_disagree_raise_rather_than_hang(job, message, tmp_path):
    finished = launch(2, "-m", "tests.distributed.ranks", tmp_path, job)
    assert finished.returncode != 0 and message in finished.stderr


def test_ranks_that_reach_their_launcher_through_a_port_join(tmp_path):
    finished = launch(2, "-m", "tests.distributed.ranks", tmp_path, "size", options=["-pmi-port"])
    assert finished.returncode == 0, finished.stderr
    assert pickle.loads((tmp_path / "1.pickle").read_bytes()) == {"size": 2}


def test_a_task_that_cannot_see_the_others_raises():
    step = {"SLURM_PROCID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    command = [sys.executable, "-c", "from singa_lite import opt; opt.DistOpt()"]
    finished = subprocess.run(command, env=os.environ | step, capture_output=True, text=True)
    assert finished.returncode != 0 and "srun started 2 ranks" in finished.stderr


@pytest.mark.parametrize(
    ("environment", "tasks"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),  # A batch script.
        ({"SLURM_NTASKS": "4", "SLURM_STEP_ID": "4294967290"}, None),  # An interactive shell.
        ({"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0"}, 4),
        ({"SLURM_STEP_NUM_TASKS": "2", "PMI_RANK": "0", "PMI_SIZE": "8"}, 8),
        ({"RANK": "1", "WORLD_SIZE": "2"}, 2),
        ({"PMIX_RANK": "0"}, 1),
    ],
)
def test_the_environment_says_how_many_tasks_were_started(environment, tasks, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    assert getattr(launchers.launch(), "tasks", None) == tasks


def test_without_mpiexec_it_is_a_world_of_one():
    optimizer = opt.DistOpt(opt.SGD(0.5, momentum=0.9))
    assert (optimizer.world_size, optimizer.global_rank, optimizer.local_rank) == (1, 0, 0)
    assert optimizer.communicator is None and (optimizer.lr, optimizer.momentum) == (0.5, 0.9)
    with pytest.raises(DistributedError, match="mpiexec -n 4"):
        opt.DistOpt(opt.SGD(), world_size=4)


def test_a_filters_momentum_lies_in_memory_as_the_filter_does():
    """Otherwise the update reads across the grain, at several times the cost."""
    net = ranks.fresh(lambda: ranks.Net("backward_and_update_half"), opt.SGD(0.1, 0.9), True)
    net(ranks.X, ranks.Y)
    weight = net.body[2].W
    assert net.optimizer.state[weight].tensors["moments"].held.strides == weight.held.strides
