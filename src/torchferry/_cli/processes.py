"""`--processes`: run a command as several ranks on this machine, which end together."""

import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import parent_process
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import start_processes

from torchferry._cli.messages import described
from torchferry._strategy import RENDEZVOUS, world_size

_SECONDS_TO_STOP = 10  # For a rank to store its finished rows, before it is killed.
_INTERRUPTED = "interrupted"

Command = Callable[[Namespace], None]


def run_in_processes(command: Command, args: Namespace) -> None:
    """Return once every rank has succeeded, or raise the first failure once all have ended."""
    if world_size() > 1:
        raise ValueError("torchrun has started the processes already. Drop --processes.")
    count = torch.accelerator.device_count() if args.processes == "auto" else args.processes
    if count <= 1:
        return command(args)
    with tempfile.TemporaryDirectory(prefix="torchferry-") as name:
        report = Path(name, "first failure")
        shared = (command, args, _environment(count, Path(name, "ranks")), report)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The ranks inherit this while they import.
        ranks = start_processes(_run_rank, shared, count, join=False).processes
        try:
            _interrupt_once()
            statuses = _until_one_fails(ranks)
        finally:
            _stop(ranks)
        # The others fail too when they lose a rank, so its death comes before their errors.
        for rank, status in enumerate(statuses):
            if status < 0:
                raise ChildProcessError(
                    f"Rank {rank} was killed by {signal.Signals(-status).name}. If memory ran out, "
                    "use fewer --processes. Finished rows are kept: run it again to resume."
                )
        if any(statuses):
            text = report.read_text("utf-8") if report.exists() else f"Ranks exited: {statuses}."
            raise KeyboardInterrupt if text == _INTERRUPTED else ChildProcessError(text)
    return None


def _environment(count: int, meeting: Path) -> dict[str, str]:
    """The ranks meet in a private file and talk over loopback, so no port is open to others."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        RENDEZVOUS: f"file://{meeting}",
    }


def _run_rank(
    rank: int, command: Command, args: Namespace, environment: dict[str, str], report: Path
) -> None:
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // world_size(), 1))
    try:
        _interrupt_once()
        # From here on, torch has the system interrupt this rank if its parent dies.
        if (parent := parent_process()) and parent.is_alive():
            command(args)
    except (Exception, KeyboardInterrupt) as error:
        _ignore_signals()  # The launcher stops every rank, also one that is on its way out.
        if args.traceback:
            traceback.print_exc()
        with suppress(FileExistsError), report.open("x", encoding="utf-8") as file:
            file.write(described(error) if isinstance(error, Exception) else _INTERRUPTED)
        sys.exit(1)


def _interrupt_once() -> None:
    """Ctrl-C reaches a rank twice, directly and through us. The second must not cut it short."""

    def interrupt(*_: object) -> None:
        _ignore_signals()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)


def _ignore_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def _until_one_fails(ranks: list[BaseProcess]) -> list[int]:
    """Each rank's exit status at that moment, with 0 for those that still run."""
    running: dict[Any, BaseProcess] = {rank.sentinel: rank for rank in ranks}
    while running and not any(rank.exitcode for rank in ranks):
        for sentinel in wait(list(running)):
            running.pop(sentinel).join()
    return [rank.exitcode or 0 for rank in ranks]


def _stop(ranks: list[BaseProcess]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for rank in ranks:
        rank.terminate()
    for rank in ranks:
        rank.join(max(deadline - time.monotonic(), 0))
        rank.kill()
        rank.join()
