"""A greedy search that keeps each optimization step that is correct and faster."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchferry import rng, tree
from torchferry._base import torch_private
from torchferry._model.modes import EvalMode
from torchferry._model.optimized import (
    CHANNELS_LAST,
    COMPILE,
    CUDA_GRAPHS,
    HALF_DTYPES,
    OPENVINO,
    Optimized,
    Steps,
)
from torchferry._optimize import agreement, openvino_graph
from torchferry._optimize.converted import Exports
from torchferry._optimize.runner import Runner, describe, set_layout
from torchferry._optimize.subject import Subject
from torchferry._progress import Progress

Call = Callable[[Any], Any]

_MARGIN = 0.04  # A smaller difference in time may be noise.
_USUAL_ROUNDS = 9
_MIN_ROUNDS = 3  # For a slow model, whose calls vary less.
_MIN_SECONDS = 0.3
_MAX_SECONDS = 4.0
_ROUGH_LIMIT = 0.2


class _Candidate(NamedTuple):
    copy: Any
    runner: Runner
    call: Call
    error: float
    seconds: float = 0.0


class Search:
    """Builds candidates on copies of the model. `failures` has the steps that failed, by reason."""

    def __init__(self, subject: Subject, tolerance: agreement.Tolerance) -> None:
        self.failures: dict[str, list[str]] = {}
        self._subject = subject
        self._tolerance = tolerance
        # On rows outside the example, an error beyond this is more than rounding.
        self._limit = max(_ROUGH_LIMIT, 2 * tolerance if isinstance(tolerance, float) else 0)
        self._copy = subject.copy(subject.model)
        self._channels_last_copy: Any = None
        self._exports = Exports()
        self._findings: dict[Steps, tuple[float | None, float | None, str]] = {}
        self._cases = []  # Batches, each with the original's output.
        original = functools.partial(subject.call, subject.model, None)
        with EvalMode([subject.module]):
            for inputs in subject.batches():
                try:
                    self._cases.append((inputs, _isolated(original, inputs)))
                except Exception:
                    # The model may take one size only, or its first axis may not be the batch.
                    if inputs is subject.example:
                        raise

    def rebuilt(self, steps: Steps) -> Optimized:
        """Return the model with steps that were chosen before, or raise if they fail now."""
        return self._finished(self._build(steps))

    def run(self, backends: list[str], compile: bool, progress: bool | None) -> Optimized:
        """Return the fastest candidate that agrees with the original, with its report."""
        untouched = self._subject.copy(self._copy)
        try:
            plain = self._build(())
        except Exception as error:
            raise ValueError(
                f"A deep copy of the model does not behave like it ({describe(error)}). A hook or "
                "lambda inside it may refer to the original: make that a method of the model."
            ) from error
        try:
            self._check(plain.call, ())
        except Exception:
            self.failures["the model's results change between calls"] = ["every step"]
            return self._subject.optimized(untouched, self._subject.runner(untouched, (), 0))
        del untouched
        with rng.fork():
            plain = plain._replace(seconds=self._seconds(plain.call))
        self._findings[()] = plain.seconds, 0.0, ""

        in_torch = self._torch_steps(compile) if "torch" in backends else []
        in_openvino = [OPENVINO, *self._halves(OPENVINO)] if "openvino" in backends else []
        with Progress(len(in_openvino + in_torch), show=progress, unit="step") as self._progress:
            best = plain
            is_asked_for = backends == ["openvino"]
            if in_openvino and (exact := self._try((OPENVINO,), plain, warns=is_asked_for)):
                found = self._improved(exact, in_openvino[1:])
                if is_asked_for or found.seconds < plain.seconds * (1 - _MARGIN):
                    best = found
            elif in_openvino:
                self._progress.advance(len(in_openvino) - 1)
            rival = self._improved(plain, in_torch)
            if rival is not plain and (best is plain or self.time_ratio(rival.call, best.call) < 1):
                best = rival
        optimized = self._finished(best)
        optimized.report = self._report(optimized.steps)
        return optimized

    def _torch_steps(self, compile: bool) -> list[str]:
        """Return the steps that could change something in this model, in the order to try them."""
        subject = self._subject
        steps = []
        if any(isinstance(layer, nn.Conv2d | nn.Conv3d) for layer in subject.module.modules()):
            steps.append(CHANNELS_LAST)
        if subject.floats == torch.float32:
            steps += self._halves()
        if compile:
            steps += [COMPILE, CUDA_GRAPHS] if subject.device.type == "cuda" else [COMPILE]
        return steps

    def _halves(self, *base: str) -> list[str]:
        """Return the half precisions that may compete, and report those that cannot."""
        is_supported = openvino_graph.supports if OPENVINO in base else torch_private.cpu_has
        halves = []
        for half, dtype in HALF_DTYPES.items() if self._tolerance is not None else ():
            if self._subject.device.type != "cpu" or is_supported(dtype):
                halves.append(half)
            else:
                failure = "This processor has no instructions for it."
                self._findings[(*base, half)] = None, None, failure
        return halves

    def _improved(self, best: _Candidate, choices: list[str]) -> _Candidate:
        """Try each step on top of those that have paid so far, and return the fastest."""
        base = best.runner.steps
        for step in choices:
            if step == CUDA_GRAPHS and any(COMPILE in steps for steps in self.failures.values()):
                self._progress.advance()
            elif found := self._try(_extended(base, step), best, warns=step not in HALF_DTYPES):
                ratio = found.seconds / best.seconds
                # A gain too small to measure may add up with later ones, but is worth no digits.
                if ratio < (1 - _MARGIN if step in HALF_DTYPES else 1 + _MARGIN):
                    base = found.runner.steps
                if ratio < 1 - _MARGIN:
                    best = found
        return best

    def _try(self, steps: Steps, best: _Candidate, warns: bool) -> _Candidate | None:
        """Check a candidate, time it against the best so far, and note what was found."""
        self._progress.begin(", ".join(steps))
        try:
            found = self._build(steps)
            seconds = best.seconds * self.time_ratio(found.call, best.call)
        except Exception as error:
            self._findings[steps] = None, getattr(error, "error", None), describe(error)
            if warns:
                self.failures.setdefault(describe(error), []).append(steps[-1])
            return None
        finally:
            self._progress.advance()
        self._findings[steps] = seconds, found.error, "No clear gain."
        return found._replace(seconds=seconds)

    def _build(self, steps: Steps) -> _Candidate:
        """Build a candidate, or raise if it does not agree with the original."""
        subject = self._subject
        layers = subject.module.modules()
        if set(steps) - {CHANNELS_LAST} and any(map(torch_private.pads_with_zeros, layers)):
            # An example without padding would not show the difference.
            raise NotImplementedError(
                "nn.TransformerEncoder zeroes padded positions only when it is not traced. "
                "Build it with enable_nested_tensor=False"
            )
        if CHANNELS_LAST in steps and self._channels_last_copy is None:
            self._channels_last_copy = subject.copy(self._copy)
            set_layout(subject.network(self._channels_last_copy), channels_last=True)
        copy = self._channels_last_copy if CHANNELS_LAST in steps else self._copy
        runner = subject.runner(copy, steps, self._limit)
        runner.is_strict = True
        runner.exports = self._exports
        call = functools.partial(subject.call, copy, runner)
        # A CUDA graph is warmed up by its first call and recorded by its second.
        for _ in range(3 if CUDA_GRAPHS in steps else 1):
            error = self._check(call, steps)
        return _Candidate(copy, runner, call, error)

    def _check(self, call: Call, steps: Steps) -> float:
        """Return a candidate's error on the example, or raise if it is not the original."""
        is_exact = HALF_DTYPES.keys().isdisjoint(steps)
        # Dynamo fixes the first size that it sees, and lets it vary once it sees another. One row
        # needs a graph of its own anyway, so for Dynamo it comes first.
        for inputs, expected in reversed(self._cases) if OPENVINO in steps else self._cases:
            found = _isolated(call, inputs)
            if inputs is self._subject.example:
                error = agreement.check(expected, found, None if is_exact else self._tolerance)
            elif is_exact:
                agreement.check(expected, found)
            elif isinstance(self._tolerance, float):
                agreement.check_floats(expected, found, self._limit)
        return error

    def time_ratio(self, candidate: Call, baseline: Call) -> float:
        """Return the candidate's best time over the baseline's. Load only ever adds time."""
        ours: list[float] = []
        theirs: list[float] = []
        start = time.perf_counter()
        with rng.fork():  # Later checks must draw the numbers that the original drew.
            while True:
                ours.append(self._seconds(candidate))
                theirs.append(self._seconds(baseline))
                limit = _MAX_SECONDS if len(ours) < _USUAL_ROUNDS else _MIN_SECONDS
                if len(ours) >= _MIN_ROUNDS and time.perf_counter() - start >= limit:
                    return min(ours) / min(theirs)

    def _seconds(self, call: Call) -> float:
        inputs = _cloned(self._subject.example)
        start = self._clock()
        call(inputs)
        return self._clock() - start

    def _clock(self) -> float:
        """Return the time at which the device has done all its work."""
        if self._subject.device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(self._subject.device)
        return time.perf_counter()

    def _finished(self, candidate: _Candidate) -> Optimized:
        candidate.runner.is_strict = False
        return self._subject.optimized(candidate.copy, candidate.runner)

    def _report(self, kept: Steps) -> str:
        """Return a table of the candidates."""
        rows = [("Candidate", "Time", "Error", "Verdict")]
        for steps, (seconds, error, verdict) in self._findings.items():
            name = ", ".join(steps) or "the original"
            moved = "" if error is None else f"{error:.2g}"
            rows.append((name, _duration(seconds), moved, "Kept." if steps == kept else verdict))
        width = max(len(row[0]) for row in rows)
        return "\n".join(
            f"{name:<{width}}  {duration:>9}  {moved:>7}  {verdict}".rstrip()
            for name, duration, moved, verdict in rows
        )


def _extended(base: Steps, step: str) -> Steps:
    if step in HALF_DTYPES:
        base = tuple(other for other in base if other not in HALF_DTYPES)
    if step == CUDA_GRAPHS and COMPILE not in base:
        base = (*base, COMPILE)
    return (*base, step)


def _isolated(call: Call, inputs: Any) -> Any:
    """Call a model that may mutate its input, reuse its output's memory or draw random numbers."""
    with rng.fork():
        return _cloned(call(_cloned(inputs)))


def _cloned(data: Any) -> Any:
    return tree.map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, data)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
