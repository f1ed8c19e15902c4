"""Process-based parallelism. Nothing here imports torch."""

from torchferry.parallel._api import Pool, generate, map, processes
from torchferry.parallel._threads import set_threads

__all__ = ["Pool", "generate", "map", "processes", "set_threads"]
