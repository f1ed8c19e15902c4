"""Plots of training curves: a run's history, and a learning rate range test."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from torchferry._base.options import require
from torchferry.plot import _figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_COLOURS = {"train": "C0", "valid": "C1"}
_COUNTERS = ("step", "epoch")
_MAX_LEGEND_ENTRIES = 10


def history(
    history: Iterable[Mapping[str, Any]],
    *,
    figsize: tuple[float, float] | None = None,
    figure: "Figure | SubFigure | None" = None,
) -> "Figure | SubFigure":
    """Draw each metric of `State.history` against the epoch, and return the figure.

    Rows that each have an `epoch` and a rising `step`, as `State.evaluations` does, are drawn
    against the step. `name` and `valid_name` share a panel. A score for each class gets a line for
    each, and a matrix is left out. `figure` is a figure or subfigure to draw in.

    >>> figure = history([{"loss": 0.9}, {"loss": 0.4, "valid_loss": 0.6, "valid_f1": 0.8}])
    >>> [ax.get_title() for ax in figure.axes]
    ['loss', 'f1']
    """
    rows = _rows(history)
    steps = _steps(rows)
    panels = _panels(rows, steps)
    target, axes = _figures.grid(len(panels), 3, cell_size=(4, 3), figsize=figsize, figure=figure)
    ticker = require("matplotlib.ticker", "plot")
    for ax, (name, curves) in zip(axes, panels.items(), strict=True):
        for split, points in curves.items():
            colour = _COLOURS.get(split)  # Classes take the default colours in turn.
            ax.plot(list(points), list(points.values()), ".-", color=colour, label=split)
        if ax is not axes[0]:
            ax.sharex(axes[0])
        if list(curves) != ["train"] and len(curves) <= _MAX_LEGEND_ENTRIES:
            ax.legend(frameon=False)
        ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
        ax.set_xlabel("step" if steps else "epoch")
        _finish(ax, name)
    axes[0].autoscale()
    return target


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
    _finish(ax, title)
    return figure


def _finish(ax: "Axes", title: str) -> None:
    ax.grid(alpha=0.3)
    ax.spines[["top", "right"]].set_visible(False)
    _figures.set_title(ax, title)


def _rows(history: object) -> list[Mapping[str, Any]]:
    rows: list[Any] = list(history) if isinstance(history, Iterable) else [history]
    for row in rows:
        if not isinstance(row, Mapping):
            raise TypeError(
                f"history must be a list of dicts, one per epoch, but holds {type(row).__name__}. "
                "Pass state.history or state.evaluations."
            )
    return rows


def _steps(rows: list[Mapping[str, Any]]) -> list[int]:
    """Return each row's step, or nothing if "step" and "epoch" are ordinary metrics."""
    counters = [row.get(name) for row in rows for name in _COUNTERS]
    if not all(isinstance(count, Real) and float(count).is_integer() for count in counters):
        return []
    steps = [int(row["step"]) for row in rows]
    return steps if all(before < after for before, after in pairwise(steps)) else []


def _panels(
    rows: list[Mapping[str, Any]], steps: list[int]
) -> dict[str, dict[str, dict[int, float]]]:
    """Regroup the values by metric, then by split, then by step or epoch."""
    panels: dict[str, dict[str, dict[int, float]]] = {}
    for index, row in enumerate(rows):
        x = steps[index] if steps else index + 1
        for key, value in row.items():
            if steps and key in _COUNTERS:
                continue
            name = str(key).removeprefix("valid_")
            split = "train" if name == str(key) else "valid"
            for label, number in _lines(split, value).items():
                try:
                    panels.setdefault(name, {}).setdefault(label, {})[x] = float(number)
                except (TypeError, ValueError) as error:
                    raise TypeError(
                        f"history[{index}][{key!r}] is {value!r:.80}, not one number or a list "
                        "of them. Leave it out."
                    ) from error
    if not panels:
        raise ValueError(
            "history holds no values to draw. state.history gains a row when an epoch ends, and "
            "state.evaluations when an evaluation does."
        )
    return panels


def _lines(split: str, value: object) -> dict[str, Any]:
    if type(value) is not list:
        return {split: value}
    return {f"{split} {index}": item for index, item in enumerate(value) if type(item) is not list}
