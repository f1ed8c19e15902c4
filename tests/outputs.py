"""Models whose outputs have a size `k` that is not the batch's, though it may equal it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

import torchferry as ferry


def models(k):
    """Each with the right result for rows `x`, or `None` where there is none."""

    def labels(x):
        return [[f"{row[0]:.0f}-{number}" for number in range(k)] for row in x.tolist()]

    def entities(x):
        return [[{"at": at} for at in range(int(row[0]) % 3)] for row in x.tolist()]

    def records(x):
        return [{"v": row} for row in x]

    def heads(x):
        return [{"h": x * number} for number in range(k)]

    def several(x):
        return [x + number for number in range(k)]

    def said(x):
        return ferry.Rows(entities(x))

    return {
        "labels": (labels, labels),
        "nested labels": (lambda x: {"top": labels(x)},) * 2,
        "entities": (said, entities),
        "records": (records, records),
        "heads": (heads, heads),
        "several": (several, several),
        "a constant list": (lambda x: [1.0] * k, None),
        "a constant array": (lambda x: torch.ones(k, 2), None),
        "similarities": (lambda x: x @ x.T, None),
        "lists as columns": (lambda x: tuple(x.T.tolist()), None),
    }


def awkward_predictions():
    x = torch.arange(14.0).reshape(7, 2)
    return {name: (model, x) for name, (model, _) in models(2).items()}


def plain(value):
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return [plain(item) for item in value] if is_list else value


def outcome(model, data, **options):
    try:
        return plain(ferry.predict(model, data, **options))
    except ValueError:
        return "refused"
