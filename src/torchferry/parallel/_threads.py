"""Thread limits for torch, BLAS and OpenMP."""

import os
import sys

from torchferry._base.options import check_integer

_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def set_threads(n: int) -> None:
    """Give torch, BLAS and OpenMP `n` threads, in this process and in those it starts later.

    A pool's worker gets `n` or its share of the cores, whichever is less.
    """
    from threadpoolctl import threadpool_limits

    n = check_integer("n", n)
    os.environ.update(dict.fromkeys(_VARIABLES, str(n)))  # For libraries that are not loaded yet.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(n)
    threadpool_limits(n)


def cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    from loky import cpu_count

    return int(cpu_count())


def worker_environment(workers: int) -> dict[str, str]:
    """The variables that hold each of `workers` processes to its share of the cores."""
    share = max(1, cores() // workers)
    threads = _lowered(share, "OMP_NUM_THREADS")  # BLAS libraries fall back on this one.
    limits = {name: str(_lowered(threads, name)) for name in _VARIABLES}
    return {**limits, "LOKY_MAX_CPU_COUNT": str(share)}  # A nested pool divides the share.


def _lowered(limit: int, variable: str) -> int:
    value = os.environ.get(variable, "")
    return min(limit, int(value) or limit) if value.isdecimal() else limit
