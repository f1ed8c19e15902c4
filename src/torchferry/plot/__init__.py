"""Plots of images, batches and training curves, with matplotlib. Needs the `plot` extra."""

from torchferry.plot._history import history
from torchferry.plot._images import batch, cross_image, image

__all__ = ["batch", "cross_image", "history", "image"]
