"""The picture of a learning rate range test."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from torchferry.plot import _figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def range_test(
    lrs: Sequence[float],
    losses: Sequence[float],
    smooth: Sequence[float],
    mark: float | None,
    title: str,
) -> "Figure":
    """Draw each step's loss and their moving average against the rate, with `mark` as a line."""
    figure = _figures.new_figure(6, 4)
    ax = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="loss")
    ax.plot(lrs, losses, ".", color="C0", alpha=0.35, label="each step")
    ax.plot(lrs, smooth, color="C0", label="smoothed")
    if mark is not None:
        ax.axvline(mark, color="C1", linestyle="--", label="suggestion")
    # A loss that has diverged would flatten the rest of the curve.
    before_divergence = max(int(np.argmin(smooth)) + 1, len(losses) // 2)
    low = min(losses)
    high = max(losses[:before_divergence])
    if low < high:
        ax.set_ylim(low - 0.05 * (high - low), high + 0.4 * (high - low))
    ax.legend(frameon=False)
    ax.grid(alpha=0.3)
    ax.spines[["top", "right"]].set_visible(False)
    _figures.set_title(ax, title)
    return figure
