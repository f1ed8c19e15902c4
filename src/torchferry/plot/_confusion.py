"""The confusion matrix."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from torchferry._base.extras import require
from torchferry.plot import _figures, _predictions
from torchferry.plot._predictions import Classes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_WITH_COUNTS = 30  # Classes. Beyond that, a cell is too small for its number.
_MAX_WITH_NAMES = 100
_NAME_WIDTH = 24
_CHARACTER_INCHES = 0.085


def confusion(outputs: Any, targets: Any, *, classes: Classes = None) -> "Figure":
    """Draw how often each true class, a row, was taken for each class, and return the figure.

    Of more than 100 classes, it draws the 30 in the most frequent mistakes.

    >>> figure = confusion([0, 1, 1], [0, 0, 1], classes=["cat", "dog"])
    >>> figure.axes[0].images[0].get_array().tolist()
    [[1, 1], [0, 1]]

    Args:
        outputs: For each row: logits or probabilities of all classes, the predicted class, or one
            float for two classes. That is a logit, unless all lie within 0 and 1.
        targets: Each row's class. Rows with -100 are left out.
        classes: The names of the classes, in order or by number.
    """
    found = _predictions.read(outputs, targets, classes)
    pairs = Counter(zip(found.true.tolist(), found.predicted.tolist(), strict=True))
    shown, choice = _classes_to_show(pairs, list(found.names))
    counts = np.array([[pairs[true, predicted] for predicted in shown] for true in shown])
    names = [_figures.one_line(found.names[number], _NAME_WIDTH) for number in shown]

    has_counts = len(shown) <= _MAX_WITH_COUNTS
    cell = max(0.3, _CHARACTER_INCHES * (len(str(counts.max())) + 1)) if has_counts else 0.12
    side, margin = max(3.2, cell * len(shown)), _CHARACTER_INCHES * max(map(len, names))
    is_upright = margin < side / len(shown)
    figure = _figures.new_figure(
        side + margin + (0.8 if has_counts else 1.8), side + 1.1 + (0 if is_upright else margin)
    )
    ax = figure.add_subplot()
    # On a linear scale, rare mistakes would vanish beside the diagonal.
    norm = require("matplotlib.colors", "plot").PowerNorm(0.5, 0, max(counts.max(), 1))
    image = ax.imshow(counts, cmap="Blues", norm=norm, interpolation="nearest")
    if has_counts:
        for row, col in np.argwhere(counts):
            colour = "white" if norm(counts[row, col]) > 0.6 else "black"
            ax.text(col, row, str(counts[row, col]), color=colour, ha="center", va="center", size=9)
    else:
        ticks = require("matplotlib.ticker", "plot").MaxNLocator(integer=True)
        figure.colorbar(image, label="rows", ticks=ticks, shrink=0.5, pad=0.02)
    style = {"fontsize": 9 if has_counts else 7, **_figures.PLAIN_TEXT}
    ax.set_xticks(range(len(shown)), names, rotation=0 if is_upright else 90, **style)
    ax.set_yticks(range(len(shown)), names, **style)
    ax.set_xlabel(f"predicted ({found.threshold})" if found.threshold else "predicted")
    ax.set_ylabel("true")
    right = int((found.predicted == found.true).sum())
    title = f"{right:,} right ({right / len(found.true):.1%}) of {found.summary()}"
    _figures.set_title(ax, f"{title}\n{choice}")
    return figure


def _classes_to_show(pairs: Counter[tuple[int, int]], classes: list[int]) -> tuple[list[int], str]:
    """The classes that fit, and a line that says which those are."""
    if len(classes) <= _MAX_WITH_COUNTS:
        return classes, ""
    mistakes_first = sorted(pairs, key=lambda pair: (pair[0] == pair[1], -pairs[pair], pair))
    present = list(dict.fromkeys(number for pair in mistakes_first for number in pair))
    if len(present) > _MAX_WITH_NAMES:
        choice = f"the {_MAX_WITH_COUNTS} most confused of {len(classes):,} classes"
        return sorted(present[:_MAX_WITH_COUNTS]), choice
    choice = f"only {len(present)} of {len(classes):,} classes occur"
    return sorted(present), choice if len(present) < len(classes) else ""
