"""A classifier's outputs and targets, read as a predicted and a true class for each row."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from torchferry._base.messages import counted
from torchferry._convert.arrays import Array
from torchferry._convert.tensors import to_numpy

Classes = Iterable[object] | Mapping[int, object] | None

_IGNORED = -100


class Predictions(NamedTuple):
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


def read(outputs: Any, targets: Any, classes: Classes) -> Predictions:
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
    return Predictions(rows, total, predicted, true, kept, by_number, threshold)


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
