"""The running state of a metric object, for a checkpoint in the middle of an epoch."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from torchferry._convert.move import to_device


def metric_state(metric: Any) -> dict[str, Any]:
    if parts := _torchmetrics_in(metric):  # Their `state_dict` leaves the running state out.
        return {name: (part.metric_state, part.update_count) for name, part in parts.items()}
    if hasattr(metric, "state_dict") and (state := metric.state_dict()):
        return {"state_dict": state}
    inherited = vars(nn.Module()) if isinstance(metric, nn.Module) else {}
    own = {k: v for k, v in vars(metric).items() if k not in inherited and not callable(v)}
    return {"attributes": own}


def load_metric_state(metric: Any, state: Mapping[str, Any]) -> None:
    if parts := _torchmetrics_in(metric):
        for name, part in parts.items():
            values, count = state[name]
            # Without its count, `compute` warns that there has been no update.
            vars(part).update(to_device(values, part.device), _update_count=count)
    elif "state_dict" in state:
        metric.load_state_dict(state["state_dict"])
    else:
        vars(metric).update(state["attributes"])


def _torchmetrics_in(metric: object) -> dict[str, Any]:
    modules = metric.named_modules() if isinstance(metric, nn.Module) else ()
    return {name: module for name, module in modules if hasattr(module, "update_count")}
