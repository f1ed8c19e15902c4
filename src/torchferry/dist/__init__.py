"""The same script on many processes, started by `torchrun`. Everything here also works alone."""

from torchferry._strategy.group import barrier, init, is_main, rank, world_size
from torchferry.dist._gather import gather
from torchferry.dist._shard import local, shard
from torchferry.dist._wrap import wrap

__all__ = ["barrier", "gather", "init", "is_main", "local", "rank", "shard", "world_size", "wrap"]
