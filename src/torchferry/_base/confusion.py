"""`Confusion`: how often each class was taken for each, as reports and plots show it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

MAX_WITH_COUNTS = 30  # Classes. Beyond that, a cell is too small for its number.
_MAX_WITH_NAMES = 100


class Confusion:
    """The rows of each pair of a true and a predicted class. `None` is no prediction."""

    def __init__(self, true: Iterable[Any], predicted: Iterable[Any]) -> None:
        self.pairs = Counter(zip(true, predicted, strict=True))
        self.right = sum(rows for (one, other), rows in self.pairs.items() if one == other)

    def matrix(self, classes: Sequence[Any]) -> "np.ndarray[Any, Any]":
        """Return the counts, with a row for each true class."""
        return np.array([[self.pairs[true, other] for other in classes] for true in classes])

    def mistakes(self) -> list[tuple[Any, Any]]:
        """Return the pairs of two different classes, the most frequent first."""
        wrong = sorted(pair for pair in self.pairs if pair[1] not in (pair[0], None))
        return sorted(wrong, key=lambda pair: -self.pairs[pair])

    def classes_to_show(self, classes: list[Any]) -> tuple[list[Any], str]:
        """Return the classes that fit in a picture, and a line that says which those are."""
        if len(classes) <= MAX_WITH_COUNTS:
            return classes, ""
        mistaken = [name for pair in self.mistakes() for name in pair]
        present = [*dict.fromkeys([*mistaken, *sorted(true for true, _ in self.pairs)])]
        subtitle = f"only {len(present)} of {len(classes):,} classes occur"
        if len(present) > _MAX_WITH_NAMES:
            present = present[:MAX_WITH_COUNTS]
            subtitle = f"the {MAX_WITH_COUNTS} most confused of {len(classes):,} classes"
        return sorted(present, key=classes.index), subtitle if len(present) < len(classes) else ""
