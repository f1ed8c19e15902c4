"""The two kinds of scheduler: torch's count their own steps, and timm's are told the count."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau


def is_scheduler(value: object) -> bool:
    return hasattr(value, "step") and hasattr(value, "state_dict") and not isinstance(value, type)


def check_scheduler(scheduler: Any, every: str, monitor: str | None) -> None:
    name, library = type(scheduler).__name__, type(scheduler).__module__.partition(".")[0]
    is_plateau = isinstance(scheduler, ReduceLROnPlateau) or _inner_plateau(scheduler) is not None
    if is_plateau and not monitor:
        raise ValueError('A plateau scheduler needs a metric, as in monitor="valid_loss".')
    if monitor and not is_plateau and library in ("torch", "timm"):
        raise ValueError(f"{name} takes no metric. Drop monitor=.")
    if (inner := _inner_plateau(scheduler)) is not None:
        if inner.mode == "max" and monitor and monitor.endswith("loss"):
            raise ValueError(f'This {name} waits for {monitor} to rise. Build it with mode="min".')
        if every == "step":
            raise ValueError(f'{name} counts in epochs only. Use every="epoch".')
    if _is_told_the_count(scheduler) and hasattr(scheduler, "t_in_epochs"):
        unit = "epoch" if scheduler.t_in_epochs else "step"
        if every != unit:
            raise ValueError(
                f"This {name} has t_in_epochs={scheduler.t_in_epochs}, so it would ignore "
                f'every="{every}". Use every="{unit}", or change t_in_epochs.'
            )


def advance(scheduler: Any, every: str, count: int, *metric: float) -> None:
    """Make the scheduler's step number `count`, from 1."""
    if not _is_told_the_count(scheduler):
        scheduler.step(*metric)
    elif every == "step":
        scheduler.step_update(count, *metric)
    else:
        scheduler.step(count, *metric)


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    state, inner = {"scheduler": scheduler.state_dict()}, _inner_plateau(scheduler)
    return state if inner is None else state | {"plateau": inner.state_dict()}


def load_scheduler_state(scheduler: Any, state: Mapping[str, Any]) -> None:
    scheduler.load_state_dict(state["scheduler"])
    if (inner := _inner_plateau(scheduler)) is not None and "plateau" in state:
        inner.load_state_dict(state["plateau"])


def _is_told_the_count(scheduler: object) -> bool:
    return hasattr(scheduler, "step_update")


def _inner_plateau(scheduler: object) -> ReduceLROnPlateau | None:
    """timm's plateau scheduler wraps torch's, and leaves the bad epochs out of its own state."""
    inner = getattr(scheduler, "lr_scheduler", None)
    return inner if _is_told_the_count(scheduler) and isinstance(inner, ReduceLROnPlateau) else None
