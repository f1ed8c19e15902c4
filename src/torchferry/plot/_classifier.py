"""Plots of a classifier's results: the confusion matrix, and the images that it got most wrong."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from torchferry import rng
from torchferry._base.confusion import MAX_WITH_COUNTS, Confusion
from torchferry._base.messages import counted
from torchferry._base.options import check_integer, require
from torchferry._batch.rows import Rows
from torchferry._convert.arrays import Array
from torchferry._convert.tensors import to_numpy
from torchferry.plot import _figures
from torchferry.plot._images import image, image_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Classes = Iterable[object] | Mapping[int, object] | None

_IGNORED = -100
_TICK_CHARACTERS = 24
_TITLE_CHARACTERS = 16
_CHARACTER_INCHES = 0.085
_CELL_SIZE = (2.8, 2.8)
_SUM_TOLERANCE = 0.02  # Probabilities that were rounded to bfloat16 do not quite sum to one.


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
    found = _predictions(outputs, targets, classes)
    confused = Confusion(found.true.tolist(), found.predicted.tolist())
    shown, subtitle = confused.classes_to_show(list(found.names))
    counts = confused.matrix(shown)
    names = [_figures.one_line(found.names[number], _TICK_CHARACTERS) for number in shown]

    has_counts = len(shown) <= MAX_WITH_COUNTS
    cell = max(0.3, _CHARACTER_INCHES * (len(str(counts.max())) + 1)) if has_counts else 0.12
    side = max(3.2, cell * len(shown))
    margin = _CHARACTER_INCHES * max(map(len, names))
    is_upright = margin < side / len(shown)
    width = side + margin + (0.8 if has_counts else 1.8)
    height = side + 1.1 + (0 if is_upright else margin)
    figure = _figures.new_figure(width, height)
    ax = figure.add_subplot()
    # On a linear scale, rare mistakes would vanish beside the diagonal.
    norm = require("matplotlib.colors", "plot").PowerNorm(0.5, 0, max(counts.max(), 1))
    cells = ax.imshow(counts, cmap="Blues", norm=norm, interpolation="nearest")
    if has_counts:
        for row, col in np.argwhere(counts):
            colour = "white" if norm(counts[row, col]) > 0.6 else "black"
            ax.text(col, row, str(counts[row, col]), color=colour, ha="center", va="center", size=9)
    else:
        ticks = require("matplotlib.ticker", "plot").MaxNLocator(integer=True)
        figure.colorbar(cells, label="rows", ticks=ticks, shrink=0.5, pad=0.02)
    style = {"fontsize": 9 if has_counts else 7, **_figures.PLAIN_TEXT}
    ax.set_xticks(range(len(shown)), names, rotation=0 if is_upright else 90, **style)
    ax.set_yticks(range(len(shown)), names, **style)
    ax.set_xlabel(f"predicted ({found.threshold})" if found.threshold else "predicted")
    ax.set_ylabel("true")
    right = confused.right
    title = f"{right:,} right ({right / len(found.true):.1%}) of {found.summary()}"
    _figures.set_title(ax, f"{title}\n{subtitle}")
    return figure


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
    items = check_integer("items", items)
    found = _predictions(outputs, targets, classes)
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

    cols = min(len(rows), max(3, math.ceil(math.sqrt(len(rows)))))
    width, height = _CELL_SIZE
    figure = _figures.new_figure(width * max(2, cols), height * math.ceil(len(rows) / cols) + 0.4)
    _, axes = _figures.grid(len(rows), cols, cell_size=_CELL_SIZE, figsize=None, figure=figure)
    for ax, picture, row, mistake in zip(axes, pictures, rows, order, strict=True):
        lines = [f"row {row}"]
        for role, numbers in (("true", found.true), ("predicted", found.predicted)):
            number = numbers[wrong[mistake]]
            lines.append(f"{role}: {_figures.one_line(found.names[number], _TITLE_CHARACTERS)}")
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
    if (picture := image_in(sample)) is None:
        raise ValueError(
            f"images[{row}] holds nothing of two or more axes to draw: {sample!r:.80}. "
            "Reshape flat images, and open paths with ferry.read.images."
        )
    return picture


def _log_probabilities(scores: Array, rows: Array) -> Array:
    """Return the log-probabilities in these rows of logits or probabilities."""
    # Logarithms keep the order of mistakes so confident that their probabilities round to 0.
    chosen = torch.from_numpy(np.nan_to_num(scores[rows].astype(np.float64)))
    are_probabilities = scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=_SUM_TOLERANCE)
    return (chosen.log() if are_probabilities else chosen.log_softmax(1)).numpy()


class _Predictions(NamedTuple):
    """The rows that have a label. `rows` are their indices among all `total` rows."""

    rows: Array
    total: int
    predicted: Array
    true: Array
    scores: Array | None  # A column for each class, unless the outputs were classes already.
    names: dict[int, str]
    threshold: str | None  # How one score a row was read.

    def summary(self) -> str:
        ignored = self.total - len(self.rows)
        return counted(len(self.rows), "row") + (f"\n{ignored:,} more ignored" if ignored else "")


def _predictions(outputs: Any, targets: Any, classes: Classes) -> _Predictions:
    """Check the arguments of `confusion` and `mistakes`, and turn them into class numbers."""
    is_mapping = isinstance(outputs, Mapping)
    logits = outputs.get("logits") if is_mapping else getattr(outputs, "logits", None)
    scores = _array("outputs", outputs if logits is None else logits)
    true = _array("targets", targets)
    names = _names(classes)
    if scores.ndim > 2 or true.ndim > 1 or len(scores) != len(true):
        raise ValueError(
            f"outputs has shape {scores.shape} and targets {true.shape}, but they must be (rows, "
            "classes) or (rows,), and (rows,). Take the argmax of one-hot targets. For tokens or "
            "pixels, take the argmax of the outputs and flatten both."
        )
    if names is None and _is_text(scores) and _is_text(true):
        names = np.union1d(scores, true).tolist()
    true = _class_numbers("targets", true, names)
    total = len(true)
    rows = np.flatnonzero(true != _IGNORED)
    if not len(rows):
        raise ValueError(f"There is nothing to draw: targets has no label other than {_IGNORED}.")
    scores = scores[rows]
    true = true[rows]

    threshold = None
    if scores.ndim == 1 and scores.dtype.kind != "f":
        predicted = _class_numbers("outputs", scores, names)
        count = None if names is None else len(names)
        reason = f"classes has {count} names"
    else:
        scores, threshold = _score_for_each_class(scores, rows)
        predicted = scores.argmax(1)
        count = scores.shape[1]
        reason = f"outputs has scores for {count} classes"
        if threshold:
            reason = "outputs has one float a row, a score for 2 classes (class numbers are ints)"
        if names is not None and len(names) != count:
            raise ValueError(f"classes has {len(names)} names, but {reason}. Name each once.")
    for name, numbers in (("targets", true), ("outputs", predicted)):
        if len(wrong := np.flatnonzero((numbers < 0) | (numbers >= (count or np.inf)))):
            found = numbers[wrong[0]]
            raise ValueError(
                f"{name}[{rows[wrong[0]]}] is {found}, but "
                f"{reason if found >= 0 else 'classes are numbered from 0'}. "
                f"To leave a row out, make its target {_IGNORED}."
            )
    known = range(count) if count else np.union1d(predicted, true).tolist()
    by_number = {number: names[number] if names else str(number) for number in known}
    kept = scores if scores.ndim == 2 else None
    return _Predictions(rows, total, predicted, true, kept, by_number, threshold)


def _array(name: str, values: Any) -> Array:
    """Return an array of numbers or text, without a last axis of size one."""
    array: Array = np.asarray(to_numpy(values))
    if array.dtype.kind in "OT":
        kinds = {isinstance(item, str) for item in array.flat}
        array = array if len(kinds) > 1 else np.array(array.tolist())
    if not array.ndim or array.dtype.kind not in "biufU":
        raise TypeError(
            f"{name} must be a tensor, an array or a list, of numbers or of class names with none "
            f"missing, not {values!r:.80}."
        )
    return array[:, 0] if array.shape[1:] == (1,) else array


def _is_text(values: Array) -> bool:
    return values.dtype.kind == "U"


def _names(classes: Classes) -> list[str] | None:
    if classes is None:
        return None
    if isinstance(classes, Mapping) and set(classes) == set(range(len(classes))):
        classes = [classes[number] for number in range(len(classes))]
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, str | Set | Mapping)
    if not is_ordered or not (names := [str(name) for name in to_numpy(classes)]):
        raise TypeError(
            "classes must be a list of names in the order of their numbers, or a dict from those "
            f"numbers to names, not {classes!r:.80}."
        )
    return names


def _class_numbers(name: str, labels: Array, names: list[str] | None) -> Array:
    if _is_text(labels):
        numbers = {label: number for number, label in enumerate(names or ())}
        if unknown := set(labels.tolist()) - numbers.keys():
            raise ValueError(
                f"{name} holds the name {min(unknown)!r}, which is not in classes. "
                "Pass classes= with every name, in the model's order."
            )
        return np.array([numbers[label] for label in labels.tolist()], np.int64)
    if labels.dtype.kind == "f":
        is_class = np.isfinite(labels) & (labels == labels.round())
        if not is_class.all():
            row = is_class.argmin()
            raise ValueError(
                f"{name}[{row}] is {labels[row]}, which is no class number. The outputs come "
                f"first, and then the targets. To leave a row out, make its target {_IGNORED}."
            )
    return labels.astype(np.int64)


def _score_for_each_class(scores: Array, rows: Array) -> tuple[Array, str | None]:
    if _is_text(scores):
        raise TypeError("outputs has several names a row. Keep the best one of each.")
    if len(broken := np.argwhere(np.isnan(scores))):
        raise ValueError(
            f"outputs[{rows[broken[0, 0]]}] holds NaN, so it predicts no class. "
            "Look for NaN in that input, or in the weights."
        )
    if scores.ndim == 2:
        return scores, None
    if scores.min() >= 0 and scores.max() <= 1:
        return np.stack([1 - scores, scores], 1), "probability > 0.5"
    return np.stack([np.zeros_like(scores), scores], 1), "logit > 0"
