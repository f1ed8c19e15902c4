"""`Job`: compute the rows that a store lacks."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import numpy as np

from torchferry._batch.index import Index, count, part, positions
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._data.plan import own_rows
from torchferry._data.source import BatchRef
from torchferry._model.identity import Identity, identity_of
from torchferry._model.optimized import optimizations_in
from torchferry._model.probe import agree, is_always_wrong
from torchferry._predict.engine import Engine, Result
from torchferry._predict.legacy import OldWork
from torchferry._predict.spec import OutputSpec
from torchferry._progress import Progress
from torchferry._store.earlier import Earlier, Saving, find_earlier, with_identity
from torchferry._store.keys import has_content, position_keys, row_keys
from torchferry._store.log import Part
from torchferry._store.store import Codec, KeyIndex, Outputs, Store

_FIRST_HASHED, _MOST_HASHED = 2**6, 2**16
_HASHING_SECONDS = 0.02
_REPEATS = 3
_OTHER_VALUES = "the model now gives other values for rows that are stored"


class ResultKind(Codec, Protocol):
    """A table, or a tree of arrays."""

    def outputs_of(self, spec: OutputSpec, result: Result) -> list[Outputs]:
        """The rows of a result, grouped by form. Until `held`, they may share its memory."""

    def rows_of(self, form: str, values: Any) -> list[Any]:
        """What `decode` or `outputs_of` gave, as one tree a row."""

    def usable(self, parts: list[Part]) -> list[Part]:
        """The parts that hold outputs, less those whose bytes outside the log are damaged."""


class Job:
    """One run of an engine into a store, as a context. Without `saving` the store is in memory.

    `about_data` is what the reading of the data adds to the job's identity.
    """

    def __init__(
        self,
        engine: Engine,
        kind: ResultKind,
        saving: Saving | None,
        about_data: dict[str, object],
        old_work: OldWork | None = None,
    ) -> None:
        self.engine, self.kind, self.saving = engine, kind, saving
        self.strategy = engine.strategy
        self._about_data, self._old_work = about_data, old_work
        self.rows = self.reused = 0
        self.earlier = Earlier({}, [], has_unfinished=False)
        self.store = Store(kind)
        self._unchecked: list[range] = []
        self._trusts_store = True
        self._is_recorded = saving is None
        self._exits = ExitStack()

    def __enter__(self) -> "Job":
        if (saving := self.saving) is not None:
            with ExitStack() as stack:
                self.earlier = self.strategy.on_rank_zero(lambda: self._take_over(saving, stack))
                log = saving.space.logs / f"{time.time_ns():x}-{self.strategy.rank}"
                claims = saving.space.scratch / "claims" if self.strategy.world_size > 1 else None
                self.store = Store(self.kind, log, self.earlier.parts, claims)
                self._unchecked = [] if self.engine.task.is_self_contained else self.store.logs()
                self._exits = stack.pop_all()
            self.engine.keys_of = self._keys_of if saving.has_keys else None
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # The error that brought us here says more than another, and the device may be what failed.
        with self._exits, suppress(OSError, RuntimeError):
            if error_type is not None and (saving := self.saving) is not None:
                self.store.flush()
                if self.strategy.rank == 0 and self._is_recorded and saving.space.logs.exists():
                    saving.space.write_record(self.final_record())

    def compute(
        self, blocks: Iterable[Block], expected: int | None, keep: Callable[[Result], None]
    ) -> Array:
        """Hand `keep` the result of each row that is not stored, and return every row's entry."""

        def counted() -> Iterator[Block]:
            for block in blocks:
                self.rows = max(self.rows, block.start + block.rows)
                yield block

        def select(block: Block, rows: Index, progress: Progress) -> Index:
            for message, is_missing in block.missing.items():
                if len(failed := positions(rows)[is_missing[rows]]):
                    batch = BatchRef(block.source, failed, block.start)
                    keep(Result(batch, error=ValueError(message), is_missing=True))
                    progress.advance(len(failed))
                    rows = positions(rows)[~is_missing[rows]]
            self.store.flush_if_due()
            return self._not_stored(block, rows, progress)

        with self.engine.eval_mode:
            for result in self.engine.run(counted(), expected, select):
                keep(result)
                if not self._is_recorded and self.saving is not None:
                    # Not before, so that a run which is refused leaves the work as it found it.
                    self.saving.space.write_record(self.earlier.record)
                    self._is_recorded = True
                self.store.flush_if_due()
        self.store.flush()
        record = self.earlier.record
        own = self.rows, self.reused, self._trusts_store, record.get("is_mixed"), self.store.written
        rows, reused, trusts, mixed, parts = zip(*self.strategy.all_gather_object(own), strict=True)
        self.rows, self.reused, record["is_mixed"] = max(rows), sum(reused), any(mixed)
        if self.reused and not all(trusts):  # One rank's rows showed what another's did not.
            record["reuses_out"], self._is_recorded = False, True
            raise RuntimeError(f"Some rows were reused, but {_OTHER_VALUES}. Run it again.")
        return self.store.arrange(list(itertools.chain(*parts)), self.rows)

    def check_input_name(self, blocks: Iterable[Block]) -> None:
        """Refuse the command an input of another name, unless it holds most of the stored rows."""
        saving, record = self.saving, self.earlier.record
        if saving is None or saving.command is None:
            return
        is_renamed = record["input"] not in ("", saving.command.input_name)
        if is_renamed and saving.resume != "force" and self.earlier.parts:
            index, found = KeyIndex(self.earlier.parts), 0
            for block in blocks:
                for rows in own_rows(block, self.strategy):
                    for batch in _in_growing_batches(block, rows):
                        found += (index.claim(self._lenient_keys(batch), batch.places) >= 0).sum()
            if 2 * self.strategy.all_reduce([int(found)])[0] <= index.hashed:
                reason = "it was made from an input of another name, and with other rows"
                raise saving.refusal(reason, is_finished=not self.earlier.has_unfinished)
        record["input"] = saving.command.input_name

    def final_record(self) -> dict[str, Any]:
        """Running changes caches and counters, so the job is also known by what it is now."""
        record = self.earlier.record
        return record | {"identities": with_identity(record["identities"], self._identity())}

    def _identity(self) -> Identity:
        if self.saving is None or not self.saving.has_keys:
            return {}
        options = self.engine.options
        parts = {"prepare": options.prepare, "dtype": options.dtype, "autocast": options.autocast}
        lowered = [found.precision for found in optimizations_in(self.engine.task.modules)]
        parts["the model's precision"] = list(filter(None, lowered)) or None
        return identity_of(self.engine.task.identity() | parts | self._about_data)

    def _take_over(self, saving: Saving, stack: ExitStack) -> Earlier:
        """Lock the workspace, and find the rows that may be used."""
        space, old_work = saving.space, self._old_work
        stack.enter_context(space.locked())
        earlier = find_earlier(saving, self._identity(), self.kind.usable, old_work is not None)
        if not earlier.has_unfinished:
            space.clear()
        space.begin()
        if old_work is not None:
            imported = Store(self.kind, space.scratch / "imported")
            for outputs in old_work.outputs(self.engine.task.modules):
                imported.put(outputs)
                imported.flush_if_due()
            imported.flush()
            earlier.parts.extend(imported.written)
        return earlier

    def _keys_of(self, batch: BatchRef, read: Any = None) -> Array:
        content = batch.source.content(batch.rows)
        if content is None:
            content = batch.source.take(batch.rows) if read is None else read
        content = self.engine.task.content(content)
        return row_keys(content, batch.places, is_divisible=batch.source.can_split())

    def _lenient_keys(self, batch: BatchRef) -> Array:
        """Keys of content. A row that cannot be read or hashed has none, and matches no entry."""
        try:
            keys = self._keys_of(batch)
        except Exception:
            if count(batch.rows) == 1 or not batch.source.can_split():
                return np.zeros((count(batch.rows), 2), np.uint64)
            return np.concatenate([self._lenient_keys(half) for half in batch.halves()])
        return keys * has_content(keys)[:, None]

    def _not_stored(self, block: Block, rows: Index, progress: Progress) -> Index:
        """Claim what the store has for these rows, and return the others."""
        index, saving = self.store.index, self.saving
        if index is None or saving is None or not self._trusts_store or not count(rows):
            return rows
        if self._old_work is not None:
            self._old_work.check_rows(block, self.engine.prepare)
        is_stored = []
        for batch in _in_growing_batches(block, rows):
            places = positions(batch.places)
            entries = np.full(len(places), -1)
            if index.hashed:
                entries = index.claim(self._lenient_keys(batch), places)
            if saving.resume == "force" or self._old_work is not None:
                left = entries < 0
                entries[left] = index.claim(position_keys(places[left]), places[left])
            for log in self._unchecked.copy():
                if len(picked := np.flatnonzero((log.start <= entries) & (entries < log.stop))):
                    self._unchecked.remove(log)
                    self._check_rows(saving, batch, entries, picked)
            if not self._trusts_store or (entries.min() < 0 and not block.source.can_split()):
                return rows
            is_stored.append(entries >= 0)
            progress.skip(int(is_stored[-1].sum()))
        left = positions(rows)[~np.concatenate(is_stored)]
        self.reused += count(rows) - len(left)
        return rows if len(left) == count(rows) else left

    def _check_rows(self, saving: Saving, batch: BatchRef, entries: Array, picked: Array) -> None:
        """Compute two rows of one run again: the code may read what its identity does not show."""
        if batch.source.can_split():
            picked = np.unique(picked[[0, -1]])
            batch = batch._replace(rows=positions(batch.rows)[picked])
        record = self.earlier.record
        if record["is_mixed"] or len(picked) != count(batch.rows):
            return
        if self._still_gives(batch, self._in_order(self.store.get(entries[picked]))):
            return
        if saving.resume == "force":
            record["is_mixed"] = True  # Or every later run would have to be forced too.
            return
        try:
            if not self.earlier.is_trial:
                saving.give_up(_OTHER_VALUES, is_finished=not self.earlier.has_unfinished)
        except ValueError:
            self.store.discard_written()  # They are the other job's.
            raise
        self._trusts_store = record["reuses_out"] = self._is_recorded = False

    def _still_gives(self, batch: BatchRef, stored: list[Any]) -> bool:
        """Whether the model gives these outputs. If it samples, or cannot run so few rows, yes."""

        def recomputed() -> list[Any]:
            spec, leaves = self.engine.probe(batch)
            return self._in_order(self.kind.outputs_of(spec, Result(batch, leaves)))

        tolerance = self.engine.calibrator.row_check.tolerance()
        return not is_always_wrong(
            recomputed, lambda found: agree(stored, found, tolerance), _REPEATS
        )

    def _in_order(self, groups: Iterable[Outputs]) -> list[Any]:
        rows: dict[int, Any] = {}
        for group in groups:
            values = self.kind.rows_of(group.form, group.values)
            rows.update(zip(positions(group.places).tolist(), values, strict=True))
        return [rows[place] for place in sorted(rows)]


def _in_growing_batches(block: Block, rows: Index) -> Iterator[BatchRef]:
    """Batches to hash. They grow while that is quick, so that large rows come few at a time."""
    start, size = 0, _FIRST_HASHED if block.source.can_split() else count(rows)
    while start < count(rows):
        began = time.monotonic()
        yield BatchRef(block.source, part(rows, start, start + size), block.start)
        start += size
        if time.monotonic() - began < _HASHING_SECONDS:
            size = min(8 * size, _MOST_HASHED)
