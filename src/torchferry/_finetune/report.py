"""`report`: how well a table's predicted classes match its true ones."""

import shutil
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchferry._base.confusion import Confusion
from torchferry._base.files import PathLike, atomic_write
from torchferry._base.messages import counted, option
from torchferry._convert.values import is_missing
from torchferry._finetune import layout
from torchferry._finetune.labels import (
    as_table,
    check_spelling,
    class_name,
    column,
    in_order,
    is_number,
)

_FAILED = "(failed)"
_SHOWN_IN_TERMINAL, _SHOWN_ON_PAGE = 10, 200


class ClassScores(NamedTuple):
    precision: float
    recall: float
    f1: float
    count: int  # type: ignore[assignment]


def report(table: Any, *, truth: str, predicted: str | None = None) -> "Report":
    """Judge a classifier by a table that has its predictions beside the true classes.

    >>> table = {"team": ["a", "a", "b", None], "label": ["a", "b", "b", "a"]}
    >>> report(table, truth="team").confusion.tolist()
    [[1, 1], [0, 1]]

    The result prints, and shows itself in a notebook. It has `.accuracy`, `.macro_f1`, `.classes`,
    `.confusion` (an array with a row for each true class), `.mistakes` (an Arrow table, the surest
    first), `.failed`, `.unlabelled` and `.save_html(path)`. Failed rows count as wrong.

    Args:
        table: A table or its path.
        predicted: By default `predicted_<truth>`, `predicted_label` or `label`.
    """
    table = as_table(table)
    if predicted is None:
        usual = f"predicted_{truth}", "predicted_label", "label"
        predicted = next((n for n in usual if n != truth and n in table.column_names), usual[0])
    if predicted == truth:
        raise ValueError(f"{option('predicted')} must be another column than the truth, {truth!r}.")
    column(table, truth, "truth")
    labels = [*map(_first, column(table, predicted, "predicted"))]
    prefix = "predicted_" if predicted.startswith("predicted_") else predicted.removesuffix("label")
    scores, score = None, f"{prefix}score"
    if score != truth and score in table.column_names:
        scores = [*map(_first, table[score].to_pylist())]
    return Report(table, truth, labels, scores, range(len(table)), shown=[predicted, score])


def _first(cell: Any) -> Any:
    """Return the likeliest of a row's `top_k`."""
    return next(iter(cell), None) if isinstance(cell, list) else cell


class Report:
    """What `report` returns. `rows` are row numbers, and `shown` columns not to repeat."""

    def __init__(
        self,
        table: Any,
        truth: str,
        predicted: Sequence[Any],
        scores: Any,
        rows: Sequence[int],
        shown: Sequence[str] = (),
    ) -> None:
        true = [*map(class_name, table[truth].to_pylist())]
        found = [*map(class_name, predicted)]
        judged = [row for row, name in enumerate(true) if name is not None]
        if not judged:
            raise ValueError(f"No row has a class in the column {truth!r}.")
        counts: Counter[Any] = Counter(true[row] for row in judged)
        taken: Counter[Any] = Counter(found[row] for row in judged)
        self.unlabelled, self.failed = len(true) - len(judged), taken.pop(None, 0)
        if taken and {*map(is_number, counts)}.isdisjoint(map(is_number, taken)):
            raise ValueError(
                f"The column {truth!r} has classes such as {min(counts)!r}, but the predictions "
                f"are such as {min(taken)!r}. Names cannot be compared with numbers: map one "
                "to the other."
            )
        names = in_order(counts.keys() | taken.keys())
        check_spelling(names)
        self._confusion = Confusion((true[row] for row in judged), (found[row] for row in judged))
        self.classes: dict[str, ClassScores] = {}
        for name in names:
            right = self._confusion.pairs[name, name]
            precision, recall = right / (taken[name] or 1), right / (counts[name] or 1)
            f1 = 2 * right / (taken[name] + counts[name])
            self.classes[name] = ClassScores(precision, recall, f1, counts[name])
        self.accuracy = self._confusion.right / len(judged)
        self.macro_f1 = sum(scores.f1 for scores in self.classes.values()) / len(names)

        def sureness(row: int) -> float:
            score = None if scores is None else scores[row]
            return -1 if is_missing(score) or isinstance(score, str) else float(score)  # type: ignore[arg-type]

        wrong = sorted((r for r in judged if true[r] != found[r]), key=sureness, reverse=True)
        self.mistakes = table.take(wrong) if wrong else table[:0]
        self._others = [name for name in table.column_names if name not in (truth, *shown)]
        self._verdicts = []
        for row in wrong[:_SHOWN_ON_PAGE]:
            score = f"{sureness(row):.1%}" if sureness(row) >= 0 else ""
            self._verdicts.append([rows[row], true[row], found[row] or _FAILED, score])

    @property
    def confusion(self) -> Any:
        """How often each true class, a row, was taken for each, in the order of `classes`."""
        return self._confusion.matrix(list(self.classes))

    def save_html(self, path: PathLike) -> None:
        """Write the report as one file, which links to nothing."""
        with atomic_write(path) as draft:
            draft.write_text(layout.page(self._repr_html_()), "utf-8")

    def __repr__(self) -> str:
        width = shutil.get_terminal_size((100, 24)).columns
        tables = self._tables(2 * _SHOWN_IN_TERMINAL, _SHOWN_IN_TERMINAL)
        return "\n\n".join([self.headline(), *(layout.as_text(each, width) for each in tables)])

    def _repr_html_(self) -> str:
        classes, *others = map(layout.as_html, self._tables(1000, _SHOWN_ON_PAGE))
        names, subtitle = self._confusion.classes_to_show(list(self.classes))
        matrix = layout.heat_map(names, self._confusion.matrix(names), subtitle)
        return layout.article(self.headline(), [classes, matrix, *others])

    def headline(self) -> str:
        """Return the first line."""
        judged = counted(sum(scores.count for scores in self.classes.values()), "row")
        line = f"Accuracy {self.accuracy:.1%} ({self._confusion.right:,} of {judged})"
        line += f", macro F1 {self.macro_f1:.1%}."
        if self.failed:
            line += f" Counted as wrong: {counted(self.failed, 'failed row')}."
        if self.unlabelled:
            line += f" Left out: {counted(self.unlabelled, 'row')} without a truth."
        return line

    def _tables(self, most_classes: int, most_mistakes: int) -> list[layout.Table]:
        """Return the classes, the pairs of them that are mixed up, and the mistakes."""
        weakest = sorted(self.classes.items(), key=lambda item: item[1].f1)[:most_classes]
        classes = [[name, *(f"{x:.1%}" for x in own[:3]), own.count] for name, own in weakest]
        pairs = self._confusion.mistakes()
        mixed = [[*pair, self._confusion.pairs[pair]] for pair in pairs[:_SHOWN_IN_TERMINAL]]
        cells = self.mistakes[:most_mistakes].select(self._others).to_pylist()
        mistakes = [[*own, *row.values()] for own, row in zip(self._verdicts, cells, strict=False)]
        scores = ["class", "precision", "recall", "F1", "rows"]
        columns = ["row", "true", "predicted", "score", *self._others]
        tables = [
            layout.Table("Classes, the weakest first", scores, classes, len(self.classes)),
            layout.Table("Most often mixed up", ["true", "predicted", "rows"], mixed, len(pairs)),
            layout.Table("Mistakes, the surest first", columns, mistakes, len(self.mistakes)),
        ]
        return [table for table in tables if table.rows]
