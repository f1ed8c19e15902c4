"""Real torchrun launches on loopback. Most of the assertions are made by the ranks, in ranks.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from end_to_end import ranks

import torchferry as ferry

ALONE = ["--standalone"]


def launch(processes, scenario, *arguments, node=ALONE):
    command = [sys.executable, "-m", "torch.distributed.run", *node, "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={processes}", ranks.__file__, scenario, *map(str, arguments)]
    paths = [str(Path(jobs.__file__).parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def outcome(launcher, seconds=200):
    try:
        output = launcher.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        launcher.terminate()
        pytest.fail(f"The launch hung:\n{launcher.communicate()[0]}")
    return launcher.returncode, output


def two_nodes(scenario, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    node = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [launch(1, scenario, *arguments, node=[*node, f"--node-rank={n}"]) for n in range(2)]


def newest(folder):
    return torch.load(max(Path(folder).glob("step-*.pt")), weights_only=True)


@pytest.mark.parametrize("processes", [2, 3])
def test_everything_on_one_node(tmp_path, processes):
    code, output = outcome(launch(processes, "everything", tmp_path))
    assert code == 0, output
    found = torch.load(tmp_path / "same_steps.pt")
    torch.testing.assert_close(found, ranks.same_steps(processes), rtol=1e-5, atol=1e-6)

    with pytest.warns(RuntimeWarning, match=f"written by {processes} process.* from step 6"):
        _, state = jobs.train(tmp_path / "columns/parts", steps=8, width=512)
    assert state.steps_done == 8


@pytest.mark.parametrize("processes", [2, 3])
def test_ranks_use_each_row_once_and_change_no_result(tmp_path, processes):
    code, output = outcome(launch(processes, "laws", tmp_path))
    assert code == 0, output
    found = torch.load(tmp_path / "masked.pt")
    torch.testing.assert_close(found, ranks.masked_updates(), rtol=1e-4, atol=1e-5)


def test_ranks_with_unequal_numbers_of_pieces_make_the_whole_update(tmp_path):
    code, output = outcome(launch(2, "pieces", tmp_path))
    assert code == 0, output
    wanted = ranks.updates_in_pieces()
    for found in torch.load(tmp_path / "pieces.pt"):
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="It counts bytes in /proc.")
def test_ranks_divide_the_files_of_a_table(tmp_path):
    code, output = outcome(launch(2, "divided_files", tmp_path))
    assert code == 0, output


def test_two_nodes_train_and_resume_together(tmp_path):
    for code, output in map(outcome, two_nodes("fault", tmp_path, "none")):
        assert code == 0, output
    assert len(newest(tmp_path / "run")["ranks"]) == 2


@pytest.mark.parametrize(
    ("kind", "cause", "step"),
    [("raise", "the cause", 2), ("nan", "not finite at step 4", 2), ("SIGTERM", "SIGTERM", 3)],
)
def test_one_ranks_fault_ends_all_nodes(tmp_path, kind, cause, step):
    # Neither launcher can stop the other's rank, which has to find out by itself.
    outcomes = [outcome(launcher) for launcher in two_nodes("fault", tmp_path, kind)]
    assert all(code != 0 and "Timed out" not in output for code, output in outcomes)
    assert cause in outcomes[1][1]
    assert newest(tmp_path / "run")["steps_done"] == step


def test_a_restart_recovers_from_a_killed_rank(tmp_path):
    code, output = outcome(
        launch(2, "fault", tmp_path, "SIGKILL", node=[*ALONE, "--max-restarts=1"])
    )
    assert code == 0, output
    assert "SIGKILL" in output or "exitcode: -9" in output


def test_a_killed_prediction_resumes_on_another_number_of_ranks(tmp_path):
    assert outcome(launch(2, "killed_prediction", tmp_path))[0] != 0
    seen = []
    result = ferry.predict(
        lambda rows: seen.append(len(rows)) or 2 * rows,
        np.arange(1000.0),
        out=tmp_path / "y.npy",
        resume="force",
    )
    np.testing.assert_array_equal(result, 2 * np.arange(1000.0))
    assert sum(seen) < 990
