"""The request loop that runs inside a worker process."""

import faulthandler
import math
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any

from torchferry.parallel import _pickling

_classes: _pickling.Classes = {}
_function: Any = None
_current: tuple[list[Any], float] = [], math.inf  # The current chunk, and its deadline.


class WorkerTraceback(Exception):
    """The cause of an error from a worker. It shows where the error was raised."""


def serve(pipe: Connection, lifeline: Connection, first_request: bytes) -> None:
    if os.name == "posix":
        # In a session of its own, a worker can be killed together with all that it starts,
        # and Ctrl-C reaches only the caller.
        os.setsid()
        # The pool learns of our death when the pipe closes, so no child may hold it open.
        os.set_inheritable(pipe.fileno(), False)
        os.register_at_fork(after_in_child=pipe.close)
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    # loky has made itself the default, and a DataLoader cannot start its workers with it.
    multiprocessing.set_start_method(None, force=True)
    with suppress(RuntimeError):  # There may be no standard error.
        faulthandler.enable()
    threading.Thread(target=_watch, args=(lifeline,), daemon=True).start()
    with suppress(EOFError, OSError):
        if first_request:
            pipe.send_bytes(_handle(first_request))
        while request := pipe.recv_bytes():
            pipe.send_bytes(_handle(request))


def _watch(lifeline: Connection) -> None:
    """End a chunk that is overdue, and this process once its parent has gone."""
    with suppress(OSError):
        while not lifeline.poll(0.1):  # Nothing is ever sent: it can only close.
            items, deadline = _current
            if monotonic() > deadline:
                # This ends the loop over them. A clock in that loop would slow tiny tasks down.
                items.clear()
    if os.name == "posix":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _handle(request: bytes) -> bytes:
    try:
        fn, args, kwargs = _unpack(request)
        value = fn(*args, **kwargs)
    except BaseException as error:
        return _pickling.pack_reply((None, _Failure(error)), _classes)
    finally:
        for stream in (sys.stdout, sys.stderr):  # A kill would lose what is still buffered.
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
    try:
        return _pickling.pack_reply((value, None), _classes)
    except Exception as error:
        problem = TypeError(f"The result cannot be sent back: {error}. Return plain data.")
        problem.__cause__ = error
        return _pickling.pack_reply((None, _Failure(problem)), _classes)


def _unpack(request: bytes) -> Any:
    loaded = len(sys.modules)
    value = _pickling.unpack_request(request, _classes)
    if len(sys.modules) != loaded:
        _pickling.reseed()  # A module that seeds on import has seeded every worker alike.
    return value


class _Failure:
    """An error in transit. It unpickles as its closest picklable copy, with its traceback."""

    def __init__(self, error: BaseException) -> None:
        self.text = "".join(traceback.format_exception(error)).rstrip()
        self.error: BaseException = RuntimeError(
            "A task raised " + "".join(traceback.format_exception_only(error)).strip()
        )
        if not isinstance(error, SystemExit):  # It would end the caller silently.
            with suppress(Exception):
                self.error = next(copy for copy in _copies(error) if _arrives_as(copy, error))

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_traceback, (self.error, self.text)


def _copies(error: BaseException) -> Iterator[BaseException]:
    yield error
    for args in (error.args, (str(error),)):
        copy = _pickling.rebuild_error(type(error), args)
        for name, value in vars(error).items():
            with suppress(Exception):
                vars(copy)[name] = _round_trip(value)
        yield copy


def _arrives_as(copy: BaseException, error: BaseException) -> bool:
    try:
        arrived = _round_trip(copy)
        str(arrived)
    except Exception:
        return False
    return type(arrived) is type(error)


def _round_trip(value: object) -> Any:
    return _pickling.unpack_reply(_pickling.pack_reply(value, _classes), _classes)


def _with_traceback(error: BaseException, text: str) -> BaseException:
    BaseException.__setattr__(error, "__cause__", WorkerTraceback(f"\n{text}"))  # Even if frozen.
    return error


def run_chunk(
    function: bytes | None, is_factory: bool, items: list[Any], seconds: float
) -> tuple[list[Any], object]:
    """Run a job's function, which comes only with the first chunk, on `items`.

    Stop after about `seconds`, so that other workers can share the rest.
    """
    global _function, _current
    if function is not None:
        _function = build(_unpack(function)) if is_factory else _unpack(function)
    if is_factory:
        return call_on_list(_function, items), None
    fn, results = _function, []
    _current = items, monotonic() + seconds
    try:
        for item in items:
            results.append(fn(item))
    except BaseException as error:
        return results, _Failure(error)
    finally:
        _current = [], math.inf
    return results, None


def build(factory: Callable[[], object]) -> Callable[..., Any]:
    fn = factory()
    if not callable(fn):
        raise TypeError(
            f"factory() returned {type(fn).__name__}. It must return a function "
            "that takes a list of items and yields one result for each."
        )
    return fn


def call_on_list(fn: Callable[[list[Any]], Any], items: list[Any]) -> list[Any]:
    count = len(items)
    results = list(fn(items))
    if len(results) != count:
        raise ValueError(
            f"The function from factory() gave {len(results)} results for {count} items. "
            "It must give one for each item, in order."
        )
    return results
