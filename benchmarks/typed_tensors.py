"""What a typed tensor with metadata costs on tiny operations."""

import torch
from harness import OURS, race, report

from torchferry.typed import TensorImage

PLAIN = "plain tensor"
BARE = "bare Tensor subclass"

OPERATIONS = {
    "x + 1": lambda x, y: x + 1,
    "x * y": lambda x, y: x * y,
    "x.sum()": lambda x, y: x.sum(),
    "x[0]": lambda x, y: x[0],
    "x.view(-1)": lambda x, y: x.view(-1),
    "torch.stack([x, y])": lambda x, y: torch.stack([x, y]),
}


class Bare(torch.Tensor):
    """torch's own way to keep a class, with no metadata."""


def main():
    values = torch.rand(3, 4, 4), torch.rand(3, 4, 4)
    operands = {
        OURS: [TensorImage(each, source="scan") for each in values],
        PLAIN: values,
        BARE: [each.as_subclass(Bare) for each in values],
    }
    for title, operation in OPERATIONS.items():
        rivals = {name: bind(operation, *pair) for name, pair in operands.items()}
        report(f"Typed tensors: `{title}`", race(rivals, rounds=15, calls=5000), {PLAIN: 3})


def bind(operation, x, y):
    return lambda: operation(x, y)


if __name__ == "__main__":
    main()
