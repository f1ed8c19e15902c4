"""Worker processes, and the threads that drive them.

loky starts the processes: without forking, and without running the main script again. Its executor
is not used, because there all workers share one pipe, so that a worker killed in the middle of a
reply hangs the pool forever. Here each has its own, which closes when it dies.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import util
from queue import SimpleQueue
from typing import Any

from torchferry.parallel import _child, _pickling
from torchferry.parallel._threads import worker_environment


class Worker:
    """A worker process, which handles one request at a time."""

    def __init__(
        self, environment: dict[str, str], classes: _pickling.Classes, first_call: object = None
    ) -> None:
        from loky.backend.process import LokyProcess

        self.classes = classes
        self.job_token: object = None  # Which job's function the process holds.
        self.message_bytes = 0  # Bytes in the last request and its reply.
        self._killed = False
        self._pipe, child_pipe = multiprocessing.Pipe()
        child_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        first = b"" if first_call is None else _PackedAtLaunch(first_call, classes)
        self._process = LokyProcess(
            target=_child.serve, args=(child_pipe, child_lifeline, first), env=environment
        )
        try:
            with child_pipe, child_lifeline:
                self._process.start()
        except BaseException:
            self._lifeline.close()  # That ends the process, if it did start.
            raise

    def call(self, fn: Callable[..., Any], *args: object) -> Any:
        return self.request(_pickling.pack_request((fn, args, {}), self.classes))

    def request(self, payload: bytes = b"") -> Any:
        """Send a packed call and return its result. With none, await that of the first call."""
        try:
            if payload:
                self._pipe.send_bytes(payload)
            reply = self._pipe.recv_bytes()
        except (EOFError, OSError):
            if self._killed:
                raise BrokenProcessPool("The workers were stopped during this task.") from None
            self._kill_group()
            self._process.join()
            code = self._process.exitcode or 0
            how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            raise BrokenProcessPool(
                f"A worker died during its task ({how}). It may have crashed or run out of "
                "memory. Use fewer workers, or workers=0 to debug the task in this process."
            ) from None
        self.message_bytes = len(payload) + len(reply)
        value, error = _pickling.unpack_reply(reply, self.classes)
        if error is not None:
            raise error
        return value

    def is_alive(self) -> bool:
        return self._process.exitcode is None

    def kill(self) -> None:
        self._killed = True
        if self.is_alive():
            self._kill_group()

    def _kill_group(self) -> None:
        if os.name == "posix":
            for kill in (os.kill, os.killpg):  # A process that is still starting has no group.
                with suppress(OSError):
                    kill(self._process.pid, signal.SIGKILL)
        else:
            self._process.terminate()

    def close(self) -> None:
        with suppress(OSError):
            self._pipe.send_bytes(b"")
        self._process.join()
        self._pipe.close()
        self._lifeline.close()


class _PackedAtLaunch:
    """A call that is pickled as its process starts, the only time queues and locks allow it."""

    def __init__(self, call: object, classes: _pickling.Classes) -> None:
        self.call, self.classes = call, classes

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (_pickling.pack_request(self.call, self.classes),)


Task = tuple[Future[Any], Callable[[Worker], Any]]


class WorkerGroup:
    """Workers that share a queue of tasks. A task is a function of the worker that takes it.

    Worker `i` starts on `first_calls[i]`, if those are given; `first_futures` are their futures.
    With `drain_at_exit` the tasks are finished when Python exits; otherwise the workers are killed.
    """

    def __init__(
        self, size: int, first_calls: Sequence[object] = (), *, drain_at_exit: bool = False
    ):
        self.size = size
        self.classes: _pickling.Classes = {}
        self.first_futures: list[Future[Any]] = [Future() for _ in first_calls]
        self._environment = worker_environment(max(size, 1))
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._lock = threading.RLock()
        self._unfinished = len(first_calls)
        self._closing = self.cancelling = False
        self._killed = False
        self._workers: list[Worker] = []
        self._threads: list[threading.Thread] = []
        # This runs before multiprocessing waits for its children, in a nested worker too.
        self._at_exit = util.Finalize(None, self._on_exit, args=(drain_at_exit,), exitpriority=20)
        try:
            for index in range(size):
                call = first_calls[index] if first_calls else None
                self._workers.append(Worker(self._environment, self.classes, call))
                thread = threading.Thread(target=self._drive, args=(index,), daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self._unfinished = 0
            self.kill()
            raise
        if size == 0:
            self._at_exit.cancel()

    def run(self, task: Callable[[Worker], Any], future: Future[Any]) -> None:
        """Queue a task, whose result goes to `future`."""
        with self._lock:
            if self._closing and self._unfinished <= 0:
                raise RuntimeError("The pool has been shut down. Make a new one.")
            self._unfinished += 1
            self._tasks.put((future, task))

    def close(self, *, wait: bool = True, cancel: bool = False) -> None:
        """Let the workers exit once no task is left, counting those that tasks add."""
        with self._lock:
            self._closing = True
            self.cancelling |= cancel
            self._stop_if_idle()
        if wait and threading.current_thread() not in self._threads:
            try:
                for thread in self._threads:
                    thread.join()
            except BaseException:
                self.kill(wait=False)
                raise

    def kill(self, *, wait: bool = True) -> None:
        with self._lock:
            self._killed = self.cancelling = True
            for worker in self._workers:
                worker.kill()
        self.close(wait=wait)

    def __enter__(self) -> "WorkerGroup":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self.kill()

    def _on_exit(self, drain_at_exit: bool) -> None:
        if drain_at_exit and not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self.close()
        else:
            self.kill()

    def _stop_if_idle(self) -> None:
        if self._closing and self._unfinished <= 0:
            for _ in range(self.size):
                self._tasks.put(None)

    def _drive(self, index: int) -> None:
        if self.first_futures:
            self._finish(self.first_futures[index], self._workers[index].request)
        while self._take_task(index):
            pass
        self._workers[index].close()
        with self._lock:
            if not any(worker.is_alive() for worker in self._workers):
                self._at_exit.cancel()

    def _take_task(self, index: int) -> bool:
        if (entry := self._tasks.get()) is None:
            return False
        future, task = entry
        if self.cancelling:
            future.cancel()
        self._finish(future, lambda: task(self._living_worker(index)))
        return True

    def _finish(self, future: Future[Any], compute: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                result = compute()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        with self._lock:
            self._unfinished -= 1
            self._stop_if_idle()

    def _living_worker(self, index: int) -> Worker:
        if not self._workers[index].is_alive():
            self._workers[index].close()
            with self._lock:
                if not self._killed:
                    self._workers[index] = Worker(self._environment, self.classes)
        return self._workers[index]
