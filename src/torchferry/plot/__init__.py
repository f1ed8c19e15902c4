"""Plots of images, training curves and a classifier's mistakes. Needs the `plot` extra."""

from torchferry.plot._classifier import confusion, mistakes
from torchferry.plot._curves import history
from torchferry.plot._images import batch, cross_image, image

__all__ = ["batch", "confusion", "cross_image", "history", "image", "mistakes"]
