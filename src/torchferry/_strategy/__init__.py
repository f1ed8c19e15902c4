"""One process or many: the collectives, and how gradients are shared."""

from torchferry._strategy import group
from torchferry._strategy.ddp import DataParallel
from torchferry._strategy.strategy import ALONE, Strategy

__all__ = ["ALONE", "Strategy", "choose_strategy"]


def choose_strategy(distributed: bool = True) -> Strategy:
    """A strategy for one job: over the ranks that `torchrun` started, if there are several."""
    return DataParallel() if distributed and group.world_size() > 1 else ALONE
