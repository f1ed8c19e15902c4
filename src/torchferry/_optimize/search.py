"""A greedy search that keeps each optimization step that is correct and faster."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from torchferry import rng
from torchferry._base import torch_private
from torchferry._model.modes import EvalMode
from torchferry._optimize import openvino_graph
from torchferry._optimize.agreement import Tolerance
from torchferry._optimize.converted import Exports
from torchferry._optimize.runner import describe, set_layout
from torchferry._optimize.steps import (
    CHANNELS_LAST,
    COMPILE,
    CUDA_GRAPHS,
    HALF_DTYPES,
    OPENVINO,
    Steps,
    half_of,
)
from torchferry._optimize.subject import Subject
from torchferry._optimize.trial import Trial
from torchferry._optimize.wrapper import Optimized
from torchferry._progress import Progress

_MARGIN = 0.04  # A smaller difference in time may be noise.


class Options(NamedTuple):
    """What may be tried. `backends` has "torch", "openvino" or both."""

    compile: bool
    tolerance: Tolerance
    backends: tuple[str, ...]


class _Candidate(NamedTuple):
    model: Optimized
    call: Callable[[Any], Any]
    error: float = 0.0
    time: float = 1.0  # Over the original's.


class _Finding(NamedTuple):
    """A row of the report."""

    steps: Steps
    time: float | None = None
    error: float | None = None
    failure: str | None = None


class Search:
    """Builds candidates on copies of the model. `failures` has the steps that failed, by reason."""

    def __init__(self, subject: Subject, options: Options) -> None:
        self._subject = subject
        self._options = options
        self._copy = subject.copy(subject.model)
        self._channels_last_copy: Any = None
        self._exports = Exports()
        self._findings = [_Finding((), 1.0, 0.0)]
        self.failures: dict[str, list[str]] = {}
        with EvalMode([subject.module]):
            self._trial = Trial(subject, options.tolerance)

    def rebuilt(self, steps: Steps) -> Optimized:
        """Return the model with steps that were chosen before, or raise if they fail now."""
        return self._finished(self._checked(steps).model)

    def run(self, show_progress: bool | None) -> Optimized:
        """Return the fastest candidate that agrees with the original, with its report."""
        untouched = self._subject.copy(self._copy)
        try:
            plain = self._checked(())
        except Exception as error:
            raise ValueError(
                f"A deep copy of the model does not behave like it ({describe(error)}). A hook or "
                "lambda inside it may refer to the original: make that a method of the model."
            ) from error
        try:
            self._trial.check(plain.call)
        except Exception:
            self.failures["the model's results change between calls"] = ["every step"]
            return self._finished(self._subject.optimized(untouched, (), 0))
        del untouched
        with rng.fork():
            seconds = self._trial.seconds(plain.call)

        in_openvino = self._openvino_steps()
        in_torch = self._torch_steps()
        total = len(in_openvino) + len(in_torch)
        with Progress(total, show=show_progress, unit="step") as self._progress:
            best = self._best_in_openvino(plain, in_openvino)
            rival = self._best_in_torch(plain, in_torch)
            if rival is not plain and (
                best is plain or self._trial.time_ratio(rival.call, best.call) < 1
            ):
                best = rival
        best.model.report = _report(self._findings, best.model.steps, seconds)
        return self._finished(best.model)

    def _openvino_steps(self) -> list[Steps]:
        if "openvino" not in self._options.backends:
            return []
        halves = self._halves((OPENVINO,), openvino_graph.supports)
        return [(OPENVINO,), *((OPENVINO, half) for half in halves)]

    def _torch_steps(self) -> list[str]:
        """Return the steps that could change something in this model, in the order to try them."""
        if "torch" not in self._options.backends:
            return []
        subject = self._subject
        device = subject.device and subject.device.type
        steps = []
        if any(isinstance(layer, nn.Conv2d | nn.Conv3d) for layer in subject.module.modules()):
            steps.append(CHANNELS_LAST)
        if subject.floats == torch.float32:
            steps += self._halves(
                (), lambda half: device != "cpu" or torch_private.cpu_has(HALF_DTYPES[half])
            )
        if self._options.compile:
            steps += [COMPILE, CUDA_GRAPHS] if device == "cuda" else [COMPILE]
        return steps

    def _halves(self, base: Steps, is_supported: Callable[[str], bool]) -> list[str]:
        """Return the half precisions that may compete, and report those that cannot."""
        if self._options.tolerance is None:
            return []
        for half in HALF_DTYPES:
            if not is_supported(half):
                failure = "This processor has no instructions for it."
                self._findings.append(_Finding((*base, half), failure=failure))
        return list(filter(is_supported, HALF_DTYPES))

    def _best_in_openvino(self, plain: _Candidate, choices: list[Steps]) -> _Candidate:
        if not choices:
            return plain
        # Unless it was asked for, a model that OpenVINO cannot run is no cause for a warning.
        is_asked_for = "torch" not in self._options.backends
        exact = self._try(choices[0], plain, warns=is_asked_for)
        if exact is None:
            self._progress.advance(len(choices) - 1)
            return plain
        best = exact if is_asked_for or exact.time < 1 - _MARGIN else plain
        for steps in choices[1:]:
            found = self._try(steps, best, warns=False)
            if found and found.time < best.time * (1 - _MARGIN):
                best = found
        return best

    def _best_in_torch(self, plain: _Candidate, choices: list[str]) -> _Candidate:
        best = plain
        base: Steps = ()
        for step in choices:
            if step == CUDA_GRAPHS and any(COMPILE in steps for steps in self.failures.values()):
                self._progress.advance()
            elif found := self._try(_extended(base, step), best, warns=step not in HALF_DTYPES):
                ratio = found.time / best.time
                # A gain too small to measure may add up with later ones, but is worth no digits.
                if ratio < (1 - _MARGIN if step in HALF_DTYPES else 1 + _MARGIN):
                    base = found.model.steps
                if ratio < 1 - _MARGIN:
                    best = found
        return best

    def _try(self, steps: Steps, best: _Candidate, warns: bool) -> _Candidate | None:
        """Check a candidate, time it against the best so far, and note what was found."""
        self._progress.begin(", ".join(steps))
        try:
            found = self._checked(steps)
            time = best.time * self._trial.time_ratio(found.call, best.call)
        except Exception as error:
            failure = describe(error)
            self._findings.append(_Finding(steps, None, getattr(error, "error", None), failure))
            if warns:
                self.failures.setdefault(failure, []).append(steps[-1])
            return None
        finally:
            self._progress.advance()
        self._findings.append(_Finding(steps, time, found.error))
        return found._replace(time=time)

    def _checked(self, steps: Steps) -> _Candidate:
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
        model = subject.optimized(copy, steps, self._trial.limit)
        model._runner.is_strict = True
        model._runner.exports = self._exports
        call = subject.caller(model)
        # A CUDA graph is warmed up by its first call and recorded by its second.
        for _ in range(3 if CUDA_GRAPHS in steps else 1):
            error = self._trial.check(
                call, is_exact=half_of(steps) is None, one_row_first=OPENVINO not in steps
            )
        return _Candidate(model, call, error)

    def _finished(self, model: Optimized) -> Optimized:
        model._runner.is_strict = False
        self._subject.activate(model)
        return model


def _extended(base: Steps, step: str) -> Steps:
    if step in HALF_DTYPES:
        base = tuple(other for other in base if other not in HALF_DTYPES)
    if step == CUDA_GRAPHS and COMPILE not in base:
        base = (*base, COMPILE)
    return (*base, step)


def _report(findings: list[_Finding], kept: Steps, original_seconds: float) -> str:
    """Return a table of the candidates."""
    rows = [("Candidate", "Time", "Error", "Verdict")]
    for steps, time, error, failure in findings:
        rows.append(
            (
                ", ".join(steps) or "the original",
                "" if time is None else _duration(original_seconds * time),
                "" if error is None else f"{error:.2g}",
                "Kept." if steps == kept else failure or ("No clear gain." if steps else ""),
            )
        )
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    return "\n".join(
        f"{name:<{widths[0]}}  {time:>{widths[1]}}  {error:>{widths[2]}}  {verdict}".rstrip()
        for name, time, error, verdict in rows
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
