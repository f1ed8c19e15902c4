"""The images among a run's metrics, as pixels for TensorBoard."""

import io
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._convert.arrays import Array, is_image
from torchferry.plot import _pixels


def images_in(values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each image, batch of images or figure, as uint8 of shape (images, height, width, 3)."""
    found = {name: _images(value) for name, value in values.items()}
    return {name: _as_bytes(images) for name, images in found.items() if images}


def _images(value: Any) -> list[Array]:
    figures = sys.modules.get("matplotlib.figure")
    if figures is not None and isinstance(value, figures.Figure):
        from PIL import Image  # matplotlib depends on it.

        value.savefig(buffer := io.BytesIO(), format="png")
        value = Image.open(buffer)
    if is_image(value):
        return [_pixels.read(value)]
    if not isinstance(value, Tensor | np.ndarray) or value.ndim not in (3, 4):
        return []
    try:
        return [_pixels.read(image) for image in (value if value.ndim == 4 else [value])]
    except (TypeError, ValueError):  # Not every array that a callback keeps is an image.
        return []


def _as_bytes(images: list[Array]) -> Tensor:
    """One range of values serves the whole batch, so that its images can be compared."""
    column = np.concatenate(images)
    if column.ndim == 2:
        column = np.stack([column] * 3, axis=-1)
    rgba = _pixels.colours(column, None, None)
    on_white = 1 - rgba[..., 3:] * (1 - rgba[..., :3])
    pixels = torch.from_numpy((255 * on_white).round().astype(np.uint8))
    return pixels.reshape(len(images), -1, *pixels.shape[1:])
