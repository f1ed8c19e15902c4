"""A faster equivalent of a model, found by trying each step on an example."""

from torchferry._optimize.api import optimize_for_inference

__all__ = ["optimize_for_inference"]
