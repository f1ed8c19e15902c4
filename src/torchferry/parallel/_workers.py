"""`Workers`: loky's executor, with workers that cannot hang their caller or outlive it."""

import copy
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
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

first_request = b""  # In a worker: what it was sent as it started.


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
        sent_classes: set[type] | None = None,
    ) -> None:
        from loky import ProcessPoolExecutor

        self.finish_at_exit = finish_at_exit
        self.sent_classes = set() if sent_classes is None else sent_classes
        self._processes: list[Any] = []
        self._kill_reason = ""
        self._futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._lock = threading.RLock()
        # Nothing is ever sent on the lifeline. Its closing tells workers that we have died.
        workers_end, self._lifeline = multiprocessing.Pipe(duplex=False)
        context: Any = copy.copy(multiprocessing.get_context("loky"))
        context.Process = self._new_process
        self._executor = ProcessPoolExecutor(
            count,
            context=context,
            initializer=_start_worker,
            # Queues and locks can be pickled only while a process is being started.
            initargs=(workers_end, _pickling.LazyRequest(first, self.sent_classes)),
            env=_environment(sharing_cores or count),
        )
        self._reply_pipe = self._executor._result_queue._writer
        try:
            self.submit(int)  # loky starts its workers at the first task.
        except BaseException:
            self.kill()
            raise
        finally:
            _running.add(self)
            threading.Thread(target=self._watch, daemon=True).start()
        # Ours runs before the exit hook that loky has just added, which waits for every task.
        threading._register_atexit(_stop_at_exit)  # type: ignore[attr-defined]

    def submit(self, fn: Callable[..., Any], *args: object) -> Future[Any]:
        """Schedule a function of this package, on arguments that are packed already."""
        future: Future[Any] = self._executor.submit(fn, *args)
        with self._lock:
            self._futures.add(future)
        future.add_done_callback(self._explain_breakage)
        return future

    def close(self, *, wait: bool = True, cancel_futures: bool = False) -> None:
        """Let the workers exit once their tasks are done."""
        if cancel_futures:
            with self._lock:
                futures = list(self._futures)
            for future in futures:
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
        for process in self._started():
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

    def _new_process(self, **options: Any) -> Any:
        process = multiprocessing.get_context("loky").Process(**options)  # type: ignore[attr-defined]
        self._processes.append(process)
        return process

    def _started(self) -> list[Any]:
        return [process for process in self._processes if process.pid is not None]

    def _join(self) -> None:
        for process in self._started():
            process.join()
            if process.exitcode is None:  # loky's thread has reaped it, and is about to note that.
                time.sleep(0.01)

    def _exit_codes(self) -> list[int | None]:
        return [process.exitcode for process in self._started()]

    def _kill_if_one_died(self) -> None:
        if codes := [code for code in self._exit_codes() if code]:
            self.kill(f"A worker died (exit code {codes[0]}). It may have run out of memory.")

    def _explain_breakage(self, future: Future[Any]) -> None:
        """Replace loky's guess at the cause, if it was we who killed the workers."""
        error = None if future.cancelled() else future.exception()
        if isinstance(error, BrokenProcessPool) and self._kill_reason:
            error.args = (self._kill_reason,)

    def _watch(self) -> None:
        """Wait for the workers to exit, and handle the two deaths that would hang loky."""
        while None in self._exit_codes():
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
    global first_request
    first_request = request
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
        return _pickling.Reply(_pickling.unpack_request(request or first_request)())
    except BaseException as error:
        raise _pickling.ErrorReply(error) from error
    finally:
        flush_output()


def flush_output() -> None:
    """Write out what a task has printed, which a kill would lose."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
