"""What the public tasks share: their options, identity and pickle, and a pipeline's steps."""

import copy
import difflib
import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchferry._base.options import require
from torchferry._base.pickling import public_call
from torchferry._batch.fields import Marked
from torchferry._batch.rows import Rows
from torchferry._model.modes import EvalMode
from torchferry.tasks._library import LibraryTask, Pipeline
from torchferry.tasks._tokens import window_size

Call = tuple[Callable[[], list[Any]], list[int]]
"""What finishes a pipeline's call on preprocessed inputs, and how many windows it made of each."""


class PretrainedTask(LibraryTask):
    """A subclass turns rows into inputs in `_prepare`, and those into columns in `_run`.

    `arguments` are its constructor's keywords. `_memo` holds what a batch leaves for the next.
    """

    generates = False
    _prepare: Callable[[list[Any]], Any]
    _run: Callable[[Any], dict[str, Any]]

    def __init__(self, owner: Any, arguments: dict[str, Any]) -> None:
        super().__init__(owner, arguments)
        self._memo: dict[str, Any] = {}
        # An offloaded model's weights cannot be seen.
        self.is_self_contained = not any(weight.is_meta for weight in self.module.parameters())

    def identity(self) -> dict[str, object]:
        return super().identity() | {"the task": type(self).__name__}

    def __reduce__(self) -> tuple[Any, ...]:
        return public_call(f"tasks.{type(self).__name__}", self.owner, **self._keywords)

    def open(self, data: Any, reading: Any) -> Any:
        self._memo = {}  # The weights, or their device, may have changed since the last job.
        return super().open(data, reading)

    def takes_text(self, column: str) -> bool:
        return True

    def prepare(self, batch: Any) -> Any:
        # The engine takes off one mark. The other tells the call that these are no raw rows.
        return Marked(Marked(self._inputs(batch), move=False), move=False)

    def _inputs(self, batch: Any) -> Any:
        if (rows := self._checked_rows(batch)) is None:
            raise TypeError(f"A task takes a list or a column of rows, not {batch!r:.200}.")
        return self._prepare(rows)

    def __call__(self, inputs: Any) -> Any:
        """Return the columns for a list of rows, as one batch. A lone `output` is returned bare."""
        if isinstance(inputs, Marked):
            columns = self._run(inputs.value)
            columns = {name: Rows(c) if type(c) is list else c for name, c in columns.items()}
        else:
            self._memo = {}
            with EvalMode(self.modules), torch.no_grad():
                columns = self._run(self._inputs(inputs))
        return columns["output"] if list(columns) == ["output"] else columns


class PipelineTask(PretrainedTask, Pipeline):
    """Runs a pipeline's three steps itself, so that the first can run ahead of the model."""

    def __init__(self, pipeline: Any, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(copy.copy(pipeline), arguments | options)  # It may be the caller's.
        self._options = dict(options)
        if not self._takes_files:
            size = window_size(self.module, self.tokenizer, self._options.pop("max_length", None))
            self.tokenizer = self.owner.tokenizer = copy.copy(self.tokenizer)
            self.tokenizer.model_max_length = size

    def _preprocess(self, inputs: list[Any], rows: int, **defaults: Any) -> Call:
        """Start a call on the inputs that this many rows gave. The user's options come first."""
        pipeline, hf = self.owner, require("transformers.pipelines", "tasks")
        before, forward, after = pipeline._sanitize_parameters(**defaults | self._options)
        found = [pipeline.preprocess(x, **pipeline._preprocess_params | before) for x in inputs]
        found = [list(items) if inspect.isgenerator(items) else [items] for items in found]
        batches = list(itertools.chain(*found))
        shapes = {tuple(x.shape for x in item.values() if torch.is_tensor(x)) for item in batches}
        size = rows if self._is_batched and len(shapes) == 1 else 1
        if self._is_batched and shapes and not self._takes_files:
            size = max(rows, self.batch_size(max(shapes)[0][-1]) or 1)
        if size > 1:
            extractor = pipeline.feature_extractor or pipeline.image_processor
            pad = hf.base.pad_collate_fn(self.tokenizer, extractor)
            batches = [pad(batches[n : n + size]) for n in range(0, len(batches), size)]
        forward, after = pipeline._forward_params | forward, pipeline._postprocess_params | after
        counts = list(map(len, found))
        unbatched = require("transformers.pipelines.pt_utils", "tasks").PipelineIterator

        def finish() -> list[Any]:
            outputs = iter(unbatched(batches, pipeline.forward, forward, size))
            groups = [[next(outputs) for _ in range(count)] for count in counts]
            is_chunked = isinstance(pipeline, hf.base.ChunkPipeline)
            return [pipeline.postprocess(g if is_chunked else g[0], **after) for g in groups]

        return finish, counts


def check_options(options: Iterable[str], *takers: Any) -> None:
    """Refuse an option that none of these functions, or lists of names, has."""
    known: set[str] = set()
    for taker in takers:
        known.update(inspect.signature(taker).parameters if callable(taker) else taker)
    for name in options:
        if name not in known:
            near = [f" Did you mean {n}?" for n in difflib.get_close_matches(name, known, 1)]
            raise TypeError(f"This task has no option {name!r}.{''.join(near)}")


def check_pipeline_options(options: Iterable[str], pipeline: Any, *more: Any) -> None:
    """Refuse an option that a pipeline would swallow, or hand to a tokenizer that does."""
    takers = [pipeline._sanitize_parameters, pipeline.preprocess, pipeline.postprocess, *more]
    if inspect.getfullargspec(pipeline.preprocess).varkw and pipeline.tokenizer is not None:
        takers.append(pipeline.tokenizer.__call__)
    if (model := pipeline.model).can_generate():
        takers += [model.generate, vars(model.generation_config), ["generate_kwargs"]]
    check_options(options, *takers)
