"""The file lock, between real threads and processes."""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchferry._base.files import exclusive_lock

FORK = multiprocessing.get_context("fork")


def is_free(path):
    try:
        with exclusive_lock(path):
            return True
    except BlockingIOError:
        return False


def is_free_in_a_child(path):
    child = FORK.Process(target=lambda: sys.exit(0 if is_free(path) else 3))
    child.start()
    child.join()
    return {0: True, 3: False}[child.exitcode]


def test_it_excludes_threads_and_processes_under_any_name(tmp_path):
    path = tmp_path / "lock"
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(KeyError), exclusive_lock(path), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_free, tmp_path / "link/lock").result()
        assert not is_free(path)
        assert not is_free_in_a_child(path)  # Nor have the refused attempts released it.
        raise KeyError
    assert is_free(path) and is_free_in_a_child(path)


def test_a_worker_that_outlives_a_killed_holder_does_not_keep_it(tmp_path):
    code = """
import os, signal, sys
from torchferry._base.files import exclusive_lock
with exclusive_lock(sys.argv[1]):
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    sys.stdin.read()
"""
    path = tmp_path / "lock"
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE) as holder:
        assert holder.wait() == -9
        assert is_free(path)


def test_holders_that_unlink_the_file_never_overlap(tmp_path):
    def take_turns():
        turns = 0
        while turns < 200:
            try:
                with exclusive_lock(tmp_path / "lock"):
                    (tmp_path / "inside").touch(exist_ok=False)
                    time.sleep(0)
                    (tmp_path / "inside").unlink()
                    (tmp_path / "lock").unlink()
                turns += 1
            except BlockingIOError:
                pass

    rivals = [FORK.Process(target=take_turns) for _ in range(3)]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join()
    assert [rival.exitcode for rival in rivals] == [0, 0, 0]
