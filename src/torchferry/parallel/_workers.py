"""`Workers`: loky's executor, with workers that cannot hang their caller or outlive it."""

import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torchferry.parallel import _pickling

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_WATCH_SECONDS = 0.2

_running: set["Workers"] = set()
if os.name == "posix":  # A forked child, such as a DataLoader's worker, must not stop them.
    os.register_at_fork(after_in_child=_running.clear)

_first_request = b""  # In a worker: what it was sent as it started.


class Workers:
    """`count` processes, each of which is sent `first` as it starts.

    The cores are divided by `count`, or by `sharing_cores`. When Python exits the workers are
    killed, unless `finish_at_exit` lets them finish their tasks.
    """

    def __init__(
        self,
        count: int,
        first: object = None,
        *,
        sharing_cores: int | None = None,
        finish_at_exit: bool = False,
    ) -> None:
        from loky import ProcessPoolExecutor

        self.finish_at_exit = finish_at_exit
        self.sent_classes: set[type] = set()
        self._kill_reason = ""
        self._unfinished: set[Future[Any]] = set()
        # Nothing is ever sent on the lifeline. Its closing tells workers that we have died.
        workers_end, self._lifeline = multiprocessing.Pipe(duplex=False)
        self._executor = ProcessPoolExecutor(
            count,
            context=multiprocessing.get_context("loky"),
            initializer=_start_worker,
            # Queues and locks can be pickled only while a process is being started.
            initargs=(workers_end, _pickling.LazyRequest(first, self.sent_classes)),
            env=_environment(sharing_cores or count),
        )
        self._reply_pipe = self._executor._result_queue._writer
        try:
            self.submit(int)  # loky starts its workers at the first task.
        except BaseException:
            self._lifeline.close()
            raise
        self._processes = list(self._executor._processes.values())
        _running.add(self)
        threading.Thread(target=self._watch, daemon=True).start()
        # Ours runs before the exit hook that loky has just added, which waits for every task.
        threading._register_atexit(_stop_at_exit)  # type: ignore[attr-defined]

    def submit(self, fn: Callable[..., Any], *args: object) -> Future[Any]:
        """Schedule a function of this package, on arguments that are packed already."""
        future: Future[Any] = self._executor.submit(fn, *args)
        self._unfinished.add(future)
        future.add_done_callback(self._on_done)
        return future

    def close(self, *, wait: bool = True, cancel_futures: bool = False) -> None:
        """Let the workers exit once their tasks are done."""
        if cancel_futures:
            for future in self._unfinished.copy():
                future.cancel()
        self._executor.shutdown(wait=False)
        if wait:
            try:
                self._join()
            except BaseException:
                self.kill()
                raise
            self._kill_if_one_died()
            self._processes = []

    def kill(self, reason: str = "The workers were stopped during this task.") -> None:
        """Kill the workers, and all that they have started. Their unfinished tasks fail."""
        self._kill_reason = self._kill_reason or reason
        for process in self._processes:
            if os.name != "posix":
                process.terminate()
                continue
            for kill in (os.kill, os.killpg):  # A worker that is still starting has no group.
                with suppress(OSError):
                    kill(process.pid, signal.SIGKILL)
        self._join()
        self._processes = []  # Their ids may now be given to other processes.

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self.kill()

    def _join(self) -> None:
        for process in self._processes:
            process.join()
            if process.exitcode is None:  # loky's thread has reaped it, and is about to note that.
                time.sleep(0.01)

    def _kill_if_one_died(self) -> None:
        if codes := [process.exitcode for process in self._processes if process.exitcode]:
            self.kill(f"A worker died (exit code {codes[0]}). It may have run out of memory.")

    def _on_done(self, future: Future[Any]) -> None:
        self._unfinished.discard(future)
        error = None if future.cancelled() else future.exception()
        if isinstance(error, BrokenProcessPool) and self._kill_reason:
            error.args = (self._kill_reason,)  # In place of loky's guess at the cause.

    def _watch(self) -> None:
        """Wait for the workers to exit, and handle the two deaths that would hang loky."""
        while any(process.exitcode is None for process in self._processes):
            time.sleep(_WATCH_SECONDS)
            self._kill_if_one_died()  # loky sees no death while a child of that worker lives on.
        self._kill_if_one_died()
        # loky waits for the rest of a dead worker's reply as long as our end of the pipe is open.
        time.sleep(_WATCH_SECONDS)
        self._reply_pipe.close()
        self._lifeline.close()
        self._processes = []
        _running.discard(self)


def _stop_at_exit() -> None:
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for workers in list(_running):
        if workers.finish_at_exit and not is_interrupted:
            workers.close()
        else:
            workers.kill()


def count_cores() -> int:
    """Count the cores that this process may use, given its affinity and its container's quota."""
    from loky import cpu_count

    return int(cpu_count())


def _environment(workers: int) -> dict[str, str]:
    """Return the variables that hold each of `workers` processes to its share of the cores."""
    share = max(1, count_cores() // workers)
    threads = _lowered(share, "OMP_NUM_THREADS")  # BLAS libraries fall back on this one.
    return {
        **{name: str(_lowered(threads, name)) for name in THREAD_VARIABLES},
        "LOKY_MAX_CPU_COUNT": str(share),  # A nested pool divides the share.
        "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # Or loky replaces a worker that loads a large model.
    }


def _lowered(limit: int, variable: str) -> int:
    value = os.environ.get(variable, "")
    return min(limit, int(value) or limit) if value.isdecimal() else limit


# What follows runs in a worker.


def _start_worker(lifeline: "Connection", request: bytes) -> None:
    global _first_request
    _first_request = request
    if os.name == "posix":
        # In a session of its own, a worker can be killed together with all that it starts,
        # and Ctrl-C reaches only the caller.
        os.setsid()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    # loky has made itself the default, and a DataLoader cannot start its workers with it.
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=_exit_with_parent, args=(lifeline,), daemon=True).start()


def _exit_with_parent(lifeline: "Connection") -> None:
    with suppress(OSError):
        lifeline.poll(None)
    if os.name == "posix":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def run_task(request: bytes | None) -> object:
    """Call the packed function, or else the one that this worker was started with."""
    try:
        return _pickling.Reply(_pickling.unpack_request(request or _first_request)())
    except BaseException as error:
        raise _pickling.ErrorReply(error) from error
    finally:
        _flush_output()


def run_chunk(job: tuple[bytes, bytes] | None, request: bytes) -> tuple[object, float, int]:
    """Return a chunk's results and the error that ended them, its seconds and its bytes.

    `job` is a random id and a packed factory, or `None` for the one that this worker began with.
    """
    began = time.perf_counter()
    results: list[Any] = []
    error = None
    try:
        add_results(_function_of(job), _pickling.unpack_request(request), results)
    except BaseException as raised:
        error = _pickling.ErrorReply(raised)
    _flush_output()
    reply = _pickling.Reply((results, error))
    return reply, time.perf_counter() - began, len(request) + len(reply.data)


@functools.lru_cache(maxsize=1)
def _function_of(job: tuple[bytes, bytes] | None) -> Any:
    return _pickling.unpack_request(_first_request if job is None else job[1])()


def add_results(fn: Any, items: list[Any], results: list[Any]) -> None:
    """Fill `results` with `fn(items)`, so that those from before an error are kept."""
    if not callable(fn):
        raise TypeError(
            f"factory() returned {type(fn).__name__}. It must return a function "
            "that takes a list of items and yields one result for each."
        )
    count = len(items)
    results += fn(items)
    if len(results) != count:
        raise ValueError(
            f"The function from factory() gave {len(results)} results for {count} items. "
            "It must give one for each item, in order."
        )


def _flush_output() -> None:
    """Write out what a task has printed, which a kill would lose."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
