"""`--processes`, with real ranks that are interrupted and killed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

pytestmark = pytest.mark.slow

ROWS = 60
MODEL = """
import os
import time
from pathlib import Path


def twice(x):
    rank = os.environ.get("RANK", "0")
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    if Path("fail").exists() and rank == "1":
        raise ArithmeticError("Unlucky")
    # Rank 0 ends its share and waits in a collective, while rank 1 hangs in its eleventh call.
    while Path("hang").exists() and rank == "1" and len(calls("1")) >= 10:
        Path("hanging").touch()
        time.sleep(0.05)
    time.sleep(0.3 if Path("hang").exists() and len(calls(rank)) == 9 else 0)
    with open(f"calls-{rank}", "a") as file:
        print(*x.tolist(), file=file)
    return 2 * x


def calls(rank):
    return Path(f"calls-{rank}").read_text().splitlines() if Path(f"calls-{rank}").exists() else []
"""
JOB = "ranks.py:twice rows.csv out/ --inputs x --batch-size 1"


@pytest.fixture(autouse=True)
def files(folder):
    Path("ranks.py").write_text(MODEL)
    Path("rows.csv").write_text("x\n" + "".join(f"{x}\n" for x in range(ROWS)))
    yield
    sys.modules.pop("ranks", None)


@pytest.fixture
def start():
    """Starts the command in a process group of its own, as a shell does."""
    started = []

    def run(arguments):
        command = [sys.executable, "-m", "torchferry", "predict", *arguments.split()]
        started.append(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        )
        return started[-1]

    yield run
    for process in started:
        with process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def outputs():
    return pq.read_table("out")["output"].to_pylist()


def test_ranks_share_the_rows_and_say_one_last_line(start):
    _, said = start(f"{JOB} --processes 3").communicate(timeout=200)
    assert said.startswith(f"Wrote out/: {ROWS} rows (0 reused, {ROWS} computed, 0 failed)")
    assert said.count("\n") == 1
    assert outputs() == list(range(0, 2 * ROWS, 2))
    seen = [Path(f"calls-{rank}").read_text().split() for rank in range(3)]
    assert all(ROWS / 3 <= len(rows) < ROWS / 2 for rows in seen)


def test_the_error_of_one_rank_is_the_only_line(start):
    Path("fail").touch()
    process = start(f"{JOB} --processes 2")
    _, said = process.communicate(timeout=200)
    assert process.returncode == 1
    assert said.startswith("torchferry: error: ArithmeticError: Unlucky.")
    assert said.count("\n") == 1


def test_a_rank_that_is_stopped_while_it_exits_says_nothing(start):
    Path("fail").touch()
    stop = "import atexit, signal\natexit.register(signal.raise_signal, signal.SIGTERM)\n"
    Path("ranks.py").write_text(MODEL + stop)
    _, said = start(f"{JOB} --processes 2").communicate(timeout=200)
    assert said.startswith("torchferry: error: ArithmeticError: Unlucky.")
    assert said.count("\n") == 1


@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("all", signal.SIGINT, 130, "Interrupted. Run it again to resume.\n"),
        ("rank", signal.SIGTERM, 130, "Interrupted. Run it again to resume.\n"),
        ("rank", signal.SIGKILL, 1, "torchferry: error: Rank 1 was killed by SIGKILL."),
        ("command", signal.SIGKILL, -signal.SIGKILL, ""),
    ],
)
def test_a_signal_ends_every_rank_and_loses_no_row(start, predict, victim, number, status, message):
    Path("hang").touch()
    process = start(f"{JOB} --processes 2")
    while not (Path("hanging").exists() and str(ROWS - 2) in Path("calls-0").read_text().split()):
        assert process.poll() is None
        time.sleep(0.05)
    time.sleep(0.5)
    pids = {"all": -process.pid, "command": process.pid, "rank": int(Path("pid-1").read_text())}
    os.kill(pids[victim], number)
    # Every process holds the pipe, so this returns only when none is left.
    _, said = process.communicate(timeout=60)
    assert process.returncode == status
    assert said.startswith(message)
    assert said.count("\n") == bool(message), said

    finished = {row for rank in "01" for row in Path(f"calls-{rank}").read_text().split()}
    Path("hang").unlink()
    assert f"({len(finished)} reused, {ROWS - len(finished)} computed" in predict(JOB)
    assert outputs() == list(range(0, 2 * ROWS, 2))


@pytest.mark.skipif(torch.accelerator.device_count() > 1, reason="There are several GPUs.")
def test_auto_is_one_process_without_several_gpus(predict):
    predict(f"{JOB} --processes auto")
    assert Path("pid-0").read_text() == str(os.getpid())


def test_it_is_refused_under_torchrun(predict, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Drop --processes" in predict(f"{JOB} --processes 2", status=1)
