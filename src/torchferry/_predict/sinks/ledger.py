"""`Ledger`: what an unfinished result was made from, and which of its rows are done."""

import json
from typing import Any

import numpy as np

from torchferry import rng
from torchferry._convert.arrays import Array
from torchferry._data.blocks import Block
from torchferry._model import fingerprint
from torchferry._model.calibration import Calibrator
from torchferry._model.probe import may_rewind_rng
from torchferry._predict.spec import probe_leaves
from torchferry._predict.stored import schema
from torchferry._predict.stored.journal import Ranges, read_journals
from torchferry._predict.stored.workspace import Workspace
from torchferry._strategy import Strategy

_SAMPLES = 64
_FORM = -1  # The number of no row.
_STREAM_STRIDE = 4096
_OTHER_OUTPUT = "the output has other keys, shapes or dtypes"
_OTHER_WEIGHTS = "the model's weights differ"


class Ledger:
    """Takes the fingerprints of a new run, and refuses a resume whose fingerprints differ."""

    def __init__(
        self,
        place: Workspace,
        resume: bool,
        total: int | None,
        calibrator: Calibrator,
        strategy: Strategy,
    ) -> None:
        self._place, self._total = place, total
        self._calibrator, self._strategy = calibrator, strategy
        self._weights = fingerprint.Weights(calibrator.model.modules if strategy.rank == 0 else [])
        self._run, self.done, self._samples = strategy.broadcast(lambda: self._earlier_run(resume))
        # A model may have to run, and fill its caches, before it is as it was.
        self._weights_differ = strategy.broadcast(self._has_other_weights)
        self._done = np.array(self.done, np.int64).reshape(-1, 2)
        self.end_of_done = self.done[-1][1] if self.done else 0
        self.version: int = self._run["version"] if self._run else schema.VERSION
        self._new_samples: dict[int, str] = {}
        self._output = fingerprint.Output([], [])
        self._output_row: int = (self._run or {}).get("output_row", 0)
        self._waiting: tuple[Block, dict[str, Any]] | None = None

    def _earlier_run(self, resume: bool) -> tuple[dict[str, Any] | None, Ranges, dict[int, str]]:
        run = self._place.unfinished_run() if resume else None
        if run is None:
            return None, [], {}
        if None not in (run["rows"], self._total) and run["rows"] != self._total:
            raise self.mismatch(f"it had {run['rows']} rows and the data has {self._total}")
        if (before := run.get("precision", [])) != (now := self._weights.precision()):
            old, new = (" and ".join(names) or "full precision" for names in (before, now))
            raise self.mismatch(f"the model was optimized to {old}, and now to {new}")
        return run, *read_journals(self._place.scratch)

    def _has_other_weights(self) -> bool:
        run = self._run
        return run is not None and run["weights"] != self._weights.digest(run.get("caches", []))

    def record_caches(self) -> None:
        """Note the buffers that later batches have changed, so that this very model can resume."""
        known = self._begun.get("caches", [])
        if new := [name for name in self._weights.caches() if name not in known]:
            caches = {"weights": self._weights.digest(known + new), "caches": known + new}
            self._place.write_run(self._begun | caches)

    def mismatch(self, reason: str) -> ValueError:
        return ValueError(
            f"The unfinished result in {self._place.folder} cannot be resumed: {reason}. "
            "Restore what it was made with, or pass resume=False to start again."
        )

    def check(self, block: Block, is_sampled: bool = True) -> Array | None:
        """Check that a block is the data that it was before, and tell which rows are done."""
        start, stop = block.start, block.start + len(block.source)
        if self._run is None and self._total is not None and may_rewind_rng():
            self._waiting = block, rng.state()  # It stays readable, and may be one batch.
        elif is_sampled:
            self._compare(block)
        first = np.searchsorted(self._done[:, 1], start, side="right")
        spans = self._done[first : np.searchsorted(self._done[:, 0], stop)]
        if not len(spans):
            return None
        done = np.zeros(stop - start, bool)
        for low, high in np.clip(spans - start, 0, None).tolist():
            done[low:high] = True
        return done

    def take_fingerprints(self) -> None:
        """Take those that were put off. This must precede the first note of finished rows."""
        if self._waiting is not None:
            block, rng_state = self._waiting
            with rng.fork():  # A resume takes them first, and a random `prepare` must draw alike.
                rng.restore(rng_state)
                self._compare(block)

    def _compare(self, block: Block) -> None:
        """Compare the block's fingerprints with the stored ones, and keep those that are new."""
        if rows := self._sampled_rows(block.start, block.start + len(block.source)):
            within = [row - block.start for row in rows]
            digests = self._calibrator.fingerprint_rows(block.source, within)
            for row, found in zip(rows, digests, strict=True):
                if found is None:
                    continue
                if row not in self._samples:
                    self._new_samples[row] = found
                elif self._samples[row] != found:
                    raise self.mismatch(
                        f"row {row} of the data differs, or is prepared differently"
                    )
        if block.start == 0:
            self._compare_output(block)

    def _sampled_rows(self, start: int, stop: int) -> list[int]:
        rows = {0, *(2**power for power in range(_STREAM_STRIDE.bit_length()))}
        if self._total is None:
            rows.update(range(start + -start % _STREAM_STRIDE, stop, _STREAM_STRIDE))
        else:
            rows.update(np.linspace(0, self._total - 1, _SAMPLES, dtype=np.int64).tolist())
        return sorted(row for row in rows if start <= row < stop)

    def _compare_output(self, block: Block) -> None:
        def observe() -> fingerprint.Output:
            return self._calibrator.fingerprint_output(block.source, probe_leaves, self._output_row)

        if self._run is None:
            if self._strategy.rank != 0:
                return
            if not any(found := observe()) and self._place.is_table and block.source.can_split():
                self._output_row = self._calibrator.first_working_rows(block.source)
                found = observe()
            if any(found):
                self._output = found.repeated_in(observe())
            return
        old = fingerprint.Output(self._run.get("witness", []), self._run.get("outputs", []))
        if any(old) and old.differs(observe()):
            raise self.mismatch(
                _OTHER_WEIGHTS
                if self._weights_differ
                else "the model or call now gives other values for the first rows"
            )

    def begin(self, tree: dict[str, Any], if_unlike: str = _OTHER_OUTPUT) -> None:
        """Start the result, or go on with it, now that the output's schema is known."""

        def start() -> dict[str, Any]:
            self._place.clear()
            caches = self._weights.caches()
            run = {
                "weights": self._weights.digest(caches),
                "caches": caches,
                "rows": self._total,
                "tree": tree,
                "witness": self._output.arrays,
                "outputs": self._output.leaves,
            }
            if precision := self._weights.precision():
                run["precision"] = precision
            if self._output_row:
                run["output_row"] = self._output_row
            self._place.begin(run)
            return run

        if self._weights_differ and self._strategy.broadcast(self._has_other_weights):
            raise self.mismatch(_OTHER_WEIGHTS)
        run = self._run or self._strategy.broadcast(start)
        # No rank may write while another can still refuse.
        is_alike = json.dumps(run["tree"]) == json.dumps(tree)
        if all(self._strategy.all_gather_object(is_alike)):
            self._begun = run
            return
        if self._run is None:
            raise ValueError(
                "The ranks' outputs have other keys, shapes or dtypes. Make them alike."
            )
        raise self.mismatch(if_unlike)

    def check_form(self, form: str) -> None:
        """For a result that began before its output was seen. The form is kept as a sample."""
        if self._samples.get(_FORM, form) != form:
            raise self.mismatch(_OTHER_OUTPUT)
        self._new_samples[_FORM] = form

    def pop_new_samples(self) -> dict[int, str]:
        samples, self._new_samples = self._new_samples, {}
        return samples
