"""Plots of images, training curves and a classifier's mistakes. Needs the `plot` extra."""

from torchferry.plot._confusion import confusion
from torchferry.plot._history import history
from torchferry.plot._images import batch, cross_image, image
from torchferry.plot._mistakes import mistakes

__all__ = ["batch", "confusion", "cross_image", "history", "image", "mistakes"]
