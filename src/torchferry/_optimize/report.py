"""The text of `.report`."""

from typing import NamedTuple

from torchferry._optimize.steps import Steps


class Finding(NamedTuple):
    """A candidate, with its time over the original's, and why it failed if it did."""

    steps: Steps
    time: float | None
    error: float | None
    failure: str | None = None


def report(findings: list[Finding], kept: Steps, seconds: float) -> str:
    """A table of the candidates. `seconds` is the original's time on the example."""
    rows = [("Candidate", "Time", "Error", "Verdict")]
    for steps, time, error, failure in (Finding((), 1.0, 0.0), *findings):
        verdict = "Kept." if steps == kept else failure or ("No clear gain." if steps else "")
        rows.append(
            (
                ", ".join(steps) or "the original",
                "" if time is None else _duration(seconds * time),
                "" if error is None else f"{error:.2g}",
                verdict,
            )
        )
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    return "\n".join(
        f"{name:<{widths[0]}}  {time:>{widths[1]}}  {error:>{widths[2]}}  {verdict}".rstrip()
        for name, time, error, verdict in rows
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
