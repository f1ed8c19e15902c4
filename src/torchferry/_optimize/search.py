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
from torchferry._optimize.module import Optimized, OptimizedWhole
from torchferry._optimize.report import Finding, report
from torchferry._optimize.runner import describe, set_layout
from torchferry._optimize.steps import (
    BFLOAT16,
    CHANNELS_LAST,
    COMPILE,
    CUDA_GRAPHS,
    FLOAT16,
    FOLD,
    HALF_DTYPES,
    INT8,
    OPENVINO,
    PACK,
    PRECISIONS,
    TRACED,
    Steps,
    precision_of,
)
from torchferry._optimize.subject import Subject
from torchferry._optimize.trial import Trial
from torchferry._progress import Progress

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MARGIN = 0.04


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


class Search:
    """Builds candidates on copies of the model. `failures` has the steps that failed, by reason."""

    def __init__(self, subject: Subject, options: Options) -> None:
        self._subject, self._options = subject, options
        self._copies = {False: subject.copy(subject.model)}  # By whether they are channels-last.
        with EvalMode([subject.module]):
            self._trial = Trial(subject, options.tolerance)
        self._exports, self._findings = Exports(), list[Finding]()
        self.failures: dict[str, list[str]] = {}

    def rebuilt(self, steps: Steps) -> Optimized:
        """The model with steps that were chosen before. It raises if they fail on the example."""
        return _finished(self._checked(steps).model)

    def run(self, show_progress: bool | None) -> Optimized:
        subject, untouched = self._subject, self._subject.copy(self._copies[False])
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
            return _finished(subject.optimized(untouched, (), 0))
        del untouched
        with rng.fork():
            seconds = self._trial.seconds(plain.call)

        in_openvino, in_torch = self._openvino_steps(), self._torch_steps()
        total = len(in_openvino) + len(in_torch)
        with Progress(total, show=show_progress, unit="step") as self._progress:
            best = self._best_in_openvino(plain, in_openvino)
            if (rival := self._best_in_torch(plain, in_torch)) is not plain:
                is_faster = best is plain or self._trial.time_ratio(rival.call, best.call) < 1
                best = rival if is_faster else best
        best.model.report = report(self._findings, best.model.steps, seconds)
        return _finished(best.model)

    def _best_in_openvino(self, plain: _Candidate, choices: list[Steps]) -> _Candidate:
        best, is_asked_for = plain, "torch" not in self._options.backends
        for steps in choices:
            # Unless it was asked for, a model that OpenVINO cannot run is no cause for a warning.
            found = self._try(steps, best, warns=is_asked_for and steps == (OPENVINO,))
            if found is None and steps == (OPENVINO,):
                self._progress.advance(len(choices) - 1)
                break
            if found and (
                found.time < best.time * (1 - _MARGIN) or (is_asked_for and best is plain)
            ):
                best = found
        return best

    def _best_in_torch(self, plain: _Candidate, choices: list[str]) -> _Candidate:
        best, base = plain, Steps()
        for step in choices:
            if step == CUDA_GRAPHS and any(COMPILE in steps for steps in self.failures.values()):
                self._progress.advance()
            elif found := self._try(_extended(base, step), best, warns=step not in PRECISIONS):
                ratio = found.time / best.time
                # A gain too small to measure may add up with later ones, but is worth no digits.
                if ratio < (1 - _MARGIN if step in PRECISIONS else 1 + _MARGIN):
                    base = found.model.steps
                if ratio < 1 - _MARGIN:
                    best = found
        return best

    def _try(self, steps: Steps, best: _Candidate, warns: bool) -> _Candidate | None:
        self._progress.begin(", ".join(steps))
        try:
            found = self._checked(steps)
            time = best.time * self._trial.time_ratio(found.call, best.call)
        except Exception as error:
            self._findings.append(
                Finding(steps, None, getattr(error, "error", None), describe(error))
            )
            if warns:
                self.failures.setdefault(describe(error), []).append(steps[-1])
            return None
        finally:
            self._progress.advance()
        self._findings.append(Finding(steps, time, found.error))
        return found._replace(time=time)

    def _checked(self, steps: Steps) -> _Candidate:
        subject, is_channels_last = self._subject, CHANNELS_LAST in steps
        if is_channels_last not in self._copies:
            self._copies[True] = subject.copy(self._copies[False])
            set_layout(subject.network(self._copies[True]), channels_last=True)
        is_traced = any(step in (*TRACED, OPENVINO, *PRECISIONS) for step in steps)
        if is_traced and any(map(torch_private.pads_with_zeros, subject.module.modules())):
            # An example without padding would not show the difference.
            raise NotImplementedError(
                "nn.TransformerEncoder zeroes padded positions only when it is not traced. "
                "Build it with enable_nested_tensor=False"
            )
        model = subject.optimized(self._copies[is_channels_last], steps, self._trial.limit)
        model._runner.is_strict, model._runner.exports = True, self._exports
        call = subject.caller(model)
        # A CUDA graph is warmed up by its first call and recorded by its second.
        for _ in range(3 if CUDA_GRAPHS in steps else 1):
            error = self._trial.check(call, not precision_of(steps), OPENVINO not in steps)
        return _Candidate(model, call, error)

    def _openvino_steps(self) -> list[Steps]:
        if "openvino" not in self._options.backends:
            return []
        choices: list[Steps] = [(OPENVINO,)]
        if self._options.tolerance is not None:
            halves = self._supported((BFLOAT16, FLOAT16), openvino_graph.supports, (OPENVINO,))
            choices += [(OPENVINO, half) for half in halves]
            if self._supported((INT8,), openvino_graph.supports, (OPENVINO,)):
                choices.append((OPENVINO, *halves[:1], INT8))
        return choices

    def _torch_steps(self) -> list[str]:
        """The steps that could change something in this model."""
        subject, options = self._subject, self._options
        if "torch" not in options.backends:
            return []

        def has(*kinds: type[nn.Module]) -> bool:
            return any(isinstance(module, kinds) for module in subject.module.modules())

        def is_native(half: str) -> bool:
            return device != "cpu" or torch_private.cpu_has(HALF_DTYPES[half])

        device, is_float32 = subject.device and subject.device.type, subject.floats == torch.float32
        onednn = device == "cpu" and is_float32 and torch.backends.mkldnn.is_available()
        may_round = options.tolerance is not None and is_float32
        halves = self._supported((BFLOAT16, FLOAT16), is_native, ()) if may_round else []
        applies = {
            CHANNELS_LAST: has(nn.Conv2d, nn.Conv3d),
            FOLD: has(nn.Conv1d, nn.Conv2d, nn.Conv3d) and has(*_NORMS),
            PACK: onednn and has(nn.Conv2d, nn.Linear),
            **dict.fromkeys(halves, True),
            COMPILE: options.compile,
            CUDA_GRAPHS: options.compile and device == "cuda",
        }
        return [step for step, applicable in applies.items() if applicable]

    def _supported(self, precisions: Steps, has: Callable[[str], bool], base: Steps) -> list[str]:
        for precision in precisions:
            if not has(precision):
                reason = "This processor has no instructions for it."
                self._findings.append(Finding((*base, precision), None, None, reason))
        return list(filter(has, precisions))


def _extended(base: Steps, step: str) -> Steps:
    if step in PRECISIONS:  # Weights are packed in float32 only.
        base = tuple(other for other in base if other not in (PACK, *PRECISIONS))
    return (*base, COMPILE, step) if step == CUDA_GRAPHS and COMPILE not in base else (*base, step)


def _finished(model: Optimized) -> Optimized:
    model._runner.is_strict = False
    if isinstance(model, OptimizedWhole):
        model.install()
    return model
