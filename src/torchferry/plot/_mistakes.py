"""The images that a classifier got most wrong."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from torchferry import rng
from torchferry._base.messages import counted
from torchferry._base.options import check_integer
from torchferry._batch.samples import Rows
from torchferry._convert.arrays import Array
from torchferry.plot import _figures, _predictions
from torchferry.plot._images import image, pictures_in
from torchferry.plot._predictions import Classes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELL_SIZE = (2.8, 2.8)
_NAME_WIDTH = 16
_SUM_TOLERANCE = 0.02  # Probabilities that were rounded to bfloat16 do not quite sum to one.


def mistakes(
    images: Any, outputs: Any, targets: Any, *, classes: Classes = None, items: int = 9
) -> "Figure":
    """Draw the images that were given the wrong class, worst first, and return the figure.

    The worst gave its true class the least probability. Only the images shown are loaded.

    >>> logits = [[2.0, 0.0], [0.0, 2.0]]
    >>> figure = mistakes(np.zeros((2, 8, 8)), logits, [0, 0], classes=["cat", "dog"])
    >>> print(figure.axes[0].get_title())
    row 1
    true: cat (12%)
    predicted: dog (88%)

    Args:
        images: A tensor, an array, a list or a Dataset, in the order of `outputs`.
        outputs: As for `confusion`. With predicted classes, the mistakes come in row order.
        targets: Each row's class. Rows with -100 are left out.
        classes: The names of the classes, in order or by number.
        items: The most images to draw.
    """
    items, found = check_integer("items", items), _predictions.read(outputs, targets, classes)
    samples = _samples(images, found.total)
    wrong = np.flatnonzero(found.predicted != found.true)
    if not len(wrong):
        figure = _figures.new_figure(5, 0.6)
        figure.suptitle(f"No mistakes in {found.summary()}")
        return figure
    log_probabilities = None if found.scores is None else _log_probabilities(found.scores, wrong)
    order = np.arange(len(wrong))
    if log_probabilities is not None:
        order = np.argsort(log_probabilities[order, found.true[wrong]], kind="stable")
    order = order[:items]
    rows = found.rows[wrong[order]].tolist()
    with rng.fork():  # A Dataset's transforms may be random.
        pictures = [_picture(samples, row) for row in rows]

    cols = max(3, math.ceil(math.sqrt(len(rows))))
    width, height = _CELL_SIZE
    figure = _figures.new_figure(
        width * max(2, min(cols, len(rows))), height * math.ceil(len(rows) / cols) + 0.4
    )
    _, axes = _figures.grid(len(rows), cols, cell_size=_CELL_SIZE, figsize=None, figure=figure)
    for ax, picture, row, mistake in zip(axes, pictures, rows, order, strict=True):
        lines = [f"row {row}"]
        for role, numbers in (("true", found.true), ("predicted", found.predicted)):
            number = numbers[wrong[mistake]]
            lines.append(f"{role}: {_figures.one_line(found.names[number], _NAME_WIDTH)}")
            if log_probabilities is not None:
                lines[-1] += f" ({math.exp(log_probabilities[mistake, number]):.0%})"
        image(picture, ax=ax).set_title("\n".join(lines), fontsize="medium", **_figures.PLAIN_TEXT)
    title = f"{counted(len(wrong), 'mistake')} in {found.summary()}"
    if len(rows) < len(wrong):
        title += f": the {'first' if log_probabilities is None else 'worst'} {len(rows)}"
    figure.suptitle(title + (f"\npredicted by {found.threshold}" if found.threshold else ""))
    return figure


def _samples(images: Any, total: int) -> Rows:
    try:
        samples = images if isinstance(images, Rows) else Rows(images)
        count = len(samples)
    except TypeError as error:
        raise TypeError(
            f"images must be a tensor, an array, a list or a Dataset, not a "
            f"{type(images).__name__}. Of a loader that does not shuffle, pass its dataset."
        ) from error
    if count != total:
        raise ValueError(
            f"images has {count} rows but outputs has {total}. Pass one image for each output."
        )
    return samples


def _picture(samples: Rows, row: int) -> Any:
    sample = samples[row]
    if not (pictures := pictures_in(sample)):
        raise ValueError(
            f"images[{row}] holds nothing of two or more axes to draw: {sample!r:.80}. "
            "Reshape flat images, and open paths with ferry.read.images."
        )
    return pictures[0]


def _log_probabilities(scores: Array, rows: Array) -> Array:
    """Logarithms keep the order of mistakes so confident that their probabilities round to 0."""
    chosen = np.nan_to_num(scores[rows].astype(np.float64))
    with np.errstate(divide="ignore", over="ignore"):
        if scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=_SUM_TOLERANCE):
            return np.asarray(np.log(chosen))
        chosen -= chosen.max(1, keepdims=True)
        return np.asarray(chosen - np.log(np.exp(chosen).sum(1, keepdims=True)))
