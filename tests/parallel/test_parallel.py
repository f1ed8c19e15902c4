"""Workers cannot import this module, so what they run is defined inside the tests."""

import concurrent.futures
import itertools
import math
import multiprocessing
import operator
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchferry import parallel

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")]
FOREVER = 1000
IN_PLACE_OR_NOT = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture(scope="module")
def pool():
    with parallel.Pool(2) as pool:
        yield pool


@pytest.fixture(autouse=True)
def no_worker_is_left(pool):
    before = len(multiprocessing.active_children())
    yield
    assert len(multiprocessing.active_children()) <= max(before, 2)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def script(folder, code):
    (folder / "script.py").write_text("from torchferry import parallel\n" + textwrap.dedent(code))
    with subprocess.Popen(
        [sys.executable, "-W", "error", "script.py"],
        cwd=folder,
        env={**os.environ, "PYTHONUNBUFFERED": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, code):
    with script(folder, code) as process:
        out, err = process.communicate(timeout=120)
    assert (process.returncode, err) == (0, "")
    return out.splitlines()


@IN_PLACE_OR_NOT
def test_map_keeps_the_order_and_takes_closures_and_generators(workers):
    offset = 7

    def shift(n):
        time.sleep(0.1 if n == 0 else 0)
        return n + offset, os.getpid()

    values, pids = zip(*parallel.map(shift, (n for n in range(5000)), workers=workers), strict=True)
    assert values == tuple(range(7, 5007))
    assert (os.getpid() in pids) == (workers == 0)
    assert parallel.map(shift, [], workers=workers) == []


@given(
    items=st.lists(st.integers() | st.text() | st.none(), max_size=60),
    chunksize=st.none() | st.integers(1, 20),
    buffersize=st.none() | st.integers(1, 30),
)
def test_pool_map_equals_the_built_in(pool, items, chunksize, buffersize):
    results = pool.map(repr, iter(items), chunksize=chunksize, buffersize=buffersize)
    assert list(results) == list(map(repr, items))


@IN_PLACE_OR_NOT
def test_pool_is_an_executor(workers):
    with parallel.Pool(workers) as pool:
        assert isinstance(pool, concurrent.futures.Executor)
        futures = [pool.submit(int, "11", base=base) for base in (2, 8)]
        assert {f.result() for f in concurrent.futures.as_completed(futures)} == {3, 9}
        assert isinstance(pool.submit(int, "x").exception(), ValueError)
        late = pool.map(operator.mul, range(3000), itertools.count(1))
    assert list(late) == [n * (n + 1) for n in range(3000)]
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(abs, 1)


def test_shutdown_can_cancel_what_has_not_begun():
    pool = parallel.Pool(1)
    futures = [pool.submit(time.sleep, 0.2) for _ in range(100)]
    results = pool.map(abs, range(100_000))
    pool.shutdown(cancel_futures=True)
    assert futures[-1].cancelled()
    with pytest.raises(concurrent.futures.CancelledError):
        list(results)


def test_a_timeout_that_leaves_the_block_kills_the_workers():
    with pytest.raises(concurrent.futures.TimeoutError), parallel.Pool(2) as pool:
        stuck = pool.submit(time.sleep, FOREVER)
        list(pool.map(time.sleep, [FOREVER], timeout=0.1))
    with pytest.raises(BrokenProcessPool, match="were stopped"):
        stuck.result()


def test_a_forgotten_pool_finishes_its_work_and_leaves():
    results = parallel.Pool(1).map(lambda _: os.getpid(), iter(range(9)), buffersize=2)
    (pid,) = set(results)
    wait_until(lambda: is_gone(pid))
    wait_until(lambda: pid not in [child.pid for child in multiprocessing.active_children()])


def test_submit_copies_its_arguments_at_once(pool):
    values, futures = [], []
    for n in range(20):
        values.append(n)
        futures.append(pool.submit(len, values))
    assert [future.result() for future in futures] == list(range(1, 21))


def refilling(count):
    buffer = np.zeros(2)
    for n in range(count):
        buffer[:] = n
        yield "frame", buffer[:1]


@IN_PLACE_OR_NOT
def test_a_source_may_refill_one_buffer(workers, pool):
    def read(item):
        return item[1].item()

    expected = list(range(300))
    assert parallel.map(read, refilling(300), workers=workers) == expected
    pairs = parallel.generate(lambda: lambda s: map(read, s), refilling(300), workers=workers)
    assert sorted(pairs) == list(enumerate(expected))
    assert list(pool.map(read, refilling(300), buffersize=50)) == expected


def test_maps_on_one_pool_keep_their_own_functions(pool):
    doubled = pool.map(lambda n: 2 * n, range(200), chunksize=3)
    negated = pool.map(lambda n: -n, range(200), chunksize=3)
    assert list(map(operator.add, doubled, negated)) == list(range(200))


def test_tiny_tasks_travel_in_chunks_and_the_function_once(pool):
    # Pickle keeps an object's identity within a message, but not from one to the next.
    seen = []

    def count_copies(shared):
        if not seen or seen[-1] is not shared:
            seen.append(shared)
        return len(seen)

    assert 2 <= max(pool.map(count_copies, [[]] * 100_000)) < 1000


def test_buffersize_bounds_the_reading(pool):
    source = itertools.count()
    results = pool.map(abs, source, buffersize=10)
    assert list(itertools.islice(results, 100)) == list(range(100))
    assert next(source) <= 110


@pytest.mark.parametrize(("size", "taken", "most"), [(1, 20_000, 4096), (5 << 20, 20, 4)])
def test_an_endless_source_is_read_only_a_little_ahead(size, taken, most):
    counter = itertools.count()
    source = (bytes(size) for _ in counter)
    results = parallel.generate(lambda: lambda part: map(len, part), source, workers=2)
    assert {value for _, value in itertools.islice(results, taken)} == {size}
    results.close()
    assert next(counter) <= taken + most


@IN_PLACE_OR_NOT
def test_generate_builds_once_a_worker(workers, tmp_path):
    class Model:
        def __init__(self):
            (tmp_path / str(os.getpid())).touch(exist_ok=False)

        def __call__(self, share):
            for item in share:
                yield item * 2, len(share)

    pairs = sorted(parallel.generate(Model, iter(range(100)), workers=workers, chunksize=8))
    assert pairs == [(n, (2 * n, 8 if n < 96 else 4)) for n in range(100)]
    assert len(list(tmp_path.iterdir())) <= max(workers, 1)


def test_generate_yields_as_results_come_and_break_stops_the_workers():
    def factory():
        return lambda share: [time.sleep(seconds) or os.getpid() for seconds in share]

    for index, pid in parallel.generate(factory, [FOREVER, 0], workers=2):
        assert (index, is_gone(pid)) == (1, False)
        break
    assert is_gone(pid)


@IN_PLACE_OR_NOT
def test_generate_checks_what_the_factory_built(workers):
    with pytest.raises(ValueError, match="0 results for 1 items"):
        list(parallel.generate(lambda: lambda share: [], [1], workers=workers))
    with pytest.raises(TypeError, match=r"factory\(\) returned int"):
        list(parallel.generate(int, [1], workers=workers))


@IN_PLACE_OR_NOT
def test_progress_counts_items(workers, capsys):
    parallel.map(abs, iter(range(30)), workers=workers, total=30, progress=True)
    assert "30/30" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: parallel.map(abs, [1], workers=-1), ValueError, "workers must be at least 0"),
        (lambda: parallel.Pool(1.5), TypeError, "workers must be a whole number"),
        (lambda: parallel.map([1], abs), TypeError, "fn must be callable"),
        (lambda: parallel.generate(list, 5), TypeError, "not iterable"),
        (lambda: parallel.generate(list, [1], chunksize=0), ValueError, "chunksize"),
        (lambda: parallel.processes(abs, ["ab"]).__enter__(), TypeError, r"args\[0\] is str"),
        (lambda: parallel.set_threads(0), ValueError, "at least 1"),
    ],
)
def test_bad_options_fail_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_first_error_stops_the_map_and_shows_where_it_was_raised():
    def fragile(n):
        return time.sleep(FOREVER) if n else 1 / n

    with pytest.raises(ZeroDivisionError) as caught:
        parallel.map(fragile, [1, 0], workers=2)
    assert "in fragile" in str(caught.value.__cause__)


def test_an_error_in_the_source_stops_the_workers():
    with pytest.raises(ZeroDivisionError):
        parallel.map(time.sleep, (FOREVER / n for n in (1, 0)), workers=2)


def test_pool_map_gives_the_results_before_an_error(pool):
    results = pool.map(math.isqrt, [4] * 500 + [-1, 4])
    assert list(itertools.islice(results, 500)) == [2] * 500
    with pytest.raises(ValueError, match="negative"):
        next(results)


@IN_PLACE_OR_NOT
def test_stop_iteration_does_not_shorten_the_results(workers):
    with pytest.raises((StopIteration, RuntimeError)):
        parallel.map(lambda n: next(iter(range(n))), [1, 0, 1], workers=workers)


def awkward_errors():
    class TwoArguments(Exception):
        def __init__(self, name, code):
            super().__init__(f"{name} failed with {code}")
            self.code = code

    class Rewording(ValueError):
        def __init__(self, code):
            super().__init__(f"bad code {code}")
            self.code = code

    class HoldsLock(Exception):
        def __init__(self):
            super().__init__("busy")
            self.code, self.lock = 3, threading.Lock()

    class Missing(FileNotFoundError):
        def __init__(self, *, name):
            super().__init__(2, "not here", name)
            self.code = 3

    return [
        lambda: TwoArguments("job", 3),
        lambda: Rewording(3),
        lambda: HoldsLock(),
        lambda: Missing(name="a.txt"),
        lambda: subprocess.CalledProcessError(3, "ls"),
        lambda: UnicodeDecodeError("ascii", b"\xff", 0, 1, "too high"),
    ]


@pytest.mark.parametrize("make", awkward_errors())
def test_awkward_errors_keep_type_message_and_attributes(pool, make):
    def fail(_):
        raise make()

    expected = make()
    for run in (pool.submit(fail, 0).result, lambda: list(pool.map(fail, [0]))):
        with pytest.raises(type(expected)) as caught:
            run()
        assert str(caught.value) == str(expected)
        assert getattr(caught.value, "code", None) == getattr(expected, "code", None)


def test_what_cannot_be_pickled_fails_only_its_own_task(pool):
    def fail():
        raise ValueError(threading.Lock())

    with pytest.raises(TypeError, match=r"cannot be sent to a worker.*lock"):
        pool.submit(id, threading.Lock()).result()
    with pytest.raises(TypeError, match=r"cannot be sent to a worker") as caught:
        list(pool.map(id, [1, threading.Lock()]))
    assert "_thread.lock" in str(caught.value.__cause__.__cause__)
    with pytest.raises(TypeError, match=r"cannot be sent to a worker.*lock"):
        parallel.map(id, [threading.Lock()])
    with pytest.raises(TypeError, match=r"cannot be sent back.*lock"):
        pool.submit(threading.Lock).result()
    with pytest.raises(ValueError, match="lock"):
        pool.submit(fail).result()
    assert pool.submit(abs, -1).result() == 1


@pytest.mark.parametrize(
    ("task", "error", "message"),
    [
        (lambda: os._exit(3), BrokenProcessPool, r"exit code.*3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), BrokenProcessPool, "-9"),
        (lambda: time.sleep(FOREVER) if os.fork() == 0 else os._exit(4), BrokenProcessPool, "4"),
        (lambda: os._exit(os.system("sleep 1000 &") + 5), BrokenProcessPool, "exit code.*5"),
        (lambda: sys.exit(0), RuntimeError, "SystemExit: 0"),
    ],
)
def test_a_worker_that_exits_is_an_error_and_is_replaced(pool, task, error, message):
    with pytest.raises(error, match=message):
        pool.submit(task).result()
    assert list(pool.map(abs, range(-50, 0))) == list(range(50, 0, -1))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_killed_in_the_middle_of_its_reply(workers):
    def task(seconds):
        time.sleep(seconds)

        def half_a_write(descriptor, data):
            os.write(descriptor, data[: len(data) // 2 + 4])
            if len(data) > 4:
                os.kill(os.getpid(), signal.SIGKILL)
            return 4

        multiprocessing.connection.Connection._send.__defaults__ = (half_a_write,)
        return bytes(1_000_000)

    with pytest.raises(BrokenProcessPool, match="exit code -9"):
        parallel.map(task, [0, FOREVER], workers=workers)


def test_a_result_that_cannot_be_unpickled_is_an_error_and_the_pool_goes_on(pool):
    class Broken:
        def __reduce__(self):
            return int, ("x",)

    with pytest.raises(BrokenProcessPool, match="un-serialize"):
        pool.submit(Broken).result()
    assert pool.submit(abs, -1).result() == 1


def test_a_worker_that_grows_is_kept():
    held = []

    def grow(step):
        held.append(b"x" * (350_000_000 if step == 1 else 0))
        time.sleep(1.1 * (step == 1))  # loky looks at a worker's memory once a second.
        return len(held)

    with parallel.Pool(1) as pool:
        assert list(pool.map(grow, range(3), chunksize=1)) == [1, 2, 3]


def test_the_exit_of_a_forked_child_leaves_the_workers_alone():
    results = parallel.generate(lambda: list, range(50), workers=1, chunksize=1)
    next(results)
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join()
    assert len(list(results)) == 49


def test_processes_run_together_beside_the_block_and_share_queues_and_pipes():
    context = multiprocessing.get_context("spawn")
    barrier, queue, count = context.Barrier(4), context.Queue(), context.Value("i", 0)
    reader, writer = context.Pipe(duplex=False)

    def task(n):
        with count.get_lock():
            count.value += 1
        barrier.wait(60)
        queue.put(n)
        writer.send(n)
        return os.getpid()

    with parallel.processes(task, [(n,) for n in range(3)]) as futures:
        barrier.wait(60)
        assert count.value == 3
        assert {queue.get(timeout=60) for _ in range(3)} == {0, 1, 2}
        assert {reader.recv() for _ in range(3)} == {0, 1, 2}
    assert len({future.result(0) for future in futures}) == 3


def test_processes_raise_an_error_from_either_side_and_stop_the_rest():
    naps = [(FOREVER,), (-1,)]
    with pytest.raises(ValueError, match="negative"), parallel.processes(time.sleep, naps):
        pass
    with pytest.raises(KeyError), parallel.processes(time.sleep, [(FOREVER,)]):
        raise KeyError


def test_a_task_can_use_multiprocessing_itself(pool):
    def task():
        process = multiprocessing.Process(target=os._exit, args=(7,))
        process.start()
        process.join()
        return process.exitcode

    assert pool.submit(task).result() == 7


def test_workers_draw_their_own_random_numbers(tmp_path, monkeypatch):
    (tmp_path / "seeds_on_import.py").write_text(
        "import random, numpy\nrandom.seed(0)\nnumpy.random.seed(0)\n"
        "def draw():\n    return random.random(), numpy.random.rand()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    draw, bound, bound_numpy = __import__("seeds_on_import").draw, random.random, np.random.rand
    with parallel.processes(lambda: (*draw(), bound(), bound_numpy()), [()] * 2) as futures:
        pass
    assert len({number for future in futures for number in future.result()}) == 8


def test_torch_in_workers_started_after_a_large_matrix_product():
    matrix = torch.randn(600, 600)
    expected = (matrix @ matrix).trace().item()

    def task(row):
        figures = (matrix @ matrix).trace().item(), torch.get_num_threads(), torch.rand(1).item()
        return figures, row, row.untyped_storage().nbytes()

    with parallel.processes(task, [(matrix[0],), (matrix[1],)]) as futures:
        pass
    figures, rows, sizes = zip(*(future.result() for future in futures), strict=True)
    traces, threads, draws = zip(*figures, strict=True)
    assert traces == pytest.approx((expected, expected), abs=0.1)
    assert sum(threads) <= max(2, os.cpu_count())
    assert draws[0] != draws[1]
    assert torch.equal(torch.stack(rows), matrix[:2])
    assert sizes == (2400, 2400)  # A row does not bring the whole matrix along.


def test_workers_share_the_cores_whatever_the_environment_asks(monkeypatch):
    def threads(_):
        import numpy  # noqa: F401
        import threadpoolctl

        return max(library["num_threads"] for library in threadpoolctl.threadpool_info())

    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    assert sum(parallel.map(threads, range(2), workers=2)) <= max(2, os.cpu_count())


def test_set_threads_holds_now_and_in_children(tmp_path):
    code = """
        import os, subprocess, sys, numpy, threadpoolctl, torch
        def threads(_=None):
            import numpy, threadpoolctl
            return {library["num_threads"] for library in threadpoolctl.threadpool_info()}
        for n in (2, 1):
            parallel.set_threads(n)
            print(torch.get_num_threads(), threads())
        print(*parallel.map(threads, [0]), flush=True)
        os.system("echo $OMP_NUM_THREADS $MKL_NUM_THREADS")
    """
    assert output_of(tmp_path, code) == ["2 {2}", "1 {1}", "{1}", "1 1"]


def test_a_script_with_no_main_guard(tmp_path):
    code = """
        import dataclasses, sys
        print("started")
        SCALE = 1
        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self):
                return self.x * SCALE
        def task(point):
            print("working")
            inner = parallel.map(lambda n: Point(n + point.x), [1], workers=1)
            return inner[0], "torch" in sys.modules or "numpy" in sys.modules
        [(point, heavy)] = parallel.map(task, [Point(1)])
        SCALE = 10
        print(point == Point(2), point.scaled(), heavy, "torch" in sys.modules)
        pool = parallel.Pool(1)
        pool.submit(print, "finished at exit")
    """
    lines = ["started", "working", "True 20 False False", "finished at exit"]
    assert sorted(output_of(tmp_path, code)) == sorted(lines)


STUCK = """
import os, subprocess, sys, time
def stuck(seconds):
    if seconds:
        child = subprocess.Popen(["sleep", "1000"])
        os.write(1, b"%d\\n" % child.pid)
        time.sleep(seconds)
"""
MAP = "parallel.map(stuck, [1000, 1000], workers=2)"
UNCLOSED = "pool = parallel.Pool(2); list(pool.map(stuck, [1000, 1000]))"
ABANDONED = """
import signal
signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
results = parallel.generate(lambda: lambda s: map(stuck, s), [1000, 1000, 0], workers=3)
next(results)
time.sleep(1000)
"""


@pytest.mark.parametrize(
    ("code", "name", "status"),
    [
        (MAP, "SIGINT", -2),
        (MAP, "SIGKILL", -9),
        (UNCLOSED, "SIGINT", -2),
        (ABANDONED, "SIGTERM", 3),
    ],
    ids=["Ctrl-C", "killed", "Ctrl-C with an open pool", "exit with an open generator"],
)
def test_no_process_outlives_the_script(tmp_path, code, name, status):
    with script(tmp_path, STUCK + code) as process:
        sleepers = {int(process.stdout.readline()) for _ in range(2)}
        family = {child.pid for child in psutil.Process(process.pid).children(recursive=True)}
        assert sleepers < family
        os.killpg(process.pid, getattr(signal, name))
        _, err = process.communicate(timeout=60)
    assert process.returncode == status
    assert err.count("Traceback") == (name == "SIGINT")
    wait_until(lambda: all(map(is_gone, family)))


def test_a_notebook(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    manager, client = start_new_kernel(cwd=str(tmp_path))

    def cell(code):
        reply = client.execute_interactive("", user_expressions={"value": code}, timeout=60)
        return reply["content"]["user_expressions"]["value"]["data"]["text/plain"]

    try:
        client.execute(
            "import os, time\nfrom torchferry import parallel\n"
            "def cube(n): return n ** 3\n"
            "def stuck(_): os.mkdir(f'pid-{os.getpid()}'); time.sleep(1000)\n"
            "pool = parallel.Pool(1)"
        )
        assert cell("parallel.map(cube, range(4), workers=2, progress=True)") == "[0, 1, 8, 27]"
        client.execute("parallel.map(stuck, range(2), workers=2)", stop_on_error=False)
        wait_until(lambda: len(list(tmp_path.glob("pid-*"))) == 2)
        manager.interrupt_kernel()
        assert cell("pool.submit(cube, 5).result()") == "125"
        assert all(is_gone(int(path.name[4:])) for path in tmp_path.glob("pid-*"))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
