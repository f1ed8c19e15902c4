"""Conversion of images and masks to pixels that `imshow` draws without clipping."""

import colorsys

import numpy as np
from torch import Tensor

from torchferry._convert.arrays import Array, is_image
from torchferry._convert.tensors import to_numpy
from torchferry._convert.values import ArrayLike

_CHANNELS = (1, 3, 4)
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def read(image: ArrayLike) -> Array:
    """Return an array of shape (height, width) or (height, width, 3 or 4)."""
    if is_image(image) and image.mode not in ("1", "L", "I", "I;16", "F", "RGB"):
        image = image.convert("RGBA")  # A palette or CMYK image from PIL.
    pixels: Array = np.asanyarray(to_numpy(image))
    if pixels.dtype.kind not in "biuf":
        raise TypeError(
            f"An image holds real numbers, but this {type(image).__name__} holds {pixels.dtype}."
        )
    shape = pixels.shape
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 3:
        may_be_first = pixels.shape[0] in _CHANNELS
        may_be_last = pixels.shape[-1] in _CHANNELS
        if may_be_first and (not may_be_last or isinstance(image, Tensor)):
            pixels = np.moveaxis(pixels, 0, -1)
        if pixels.shape[-1] == 1:
            pixels = pixels[..., 0]
    if not pixels.size or not (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))):
        raise ValueError(
            f"Shape {shape} is not one image: (height, width), with 1, 3 or 4 channels first or "
            "last. Use plot.batch for a batch."
        )
    return pixels


def value_range(pixels: Array) -> tuple[float, float]:
    """Return the values drawn as black and white: the usual ones if they fit, else the extremes."""
    if pixels.dtype == np.uint8:
        return 0, 255
    finite = np.ma.masked_invalid(pixels).compressed()
    low = float(finite.min()) if finite.size else 0
    high = float(finite.max()) if finite.size else 1
    # Resizing, or undoing a normalisation, overshoots a little. That must not shift the contrast.
    if low >= -0.001 and high <= 1.001:
        return 0, 1
    if pixels.ndim == 3 and pixels.dtype.kind in "iu" and low >= 0 and high <= 255:
        return 0, 255
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def colours(pixels: Array, low: float | None, high: float | None) -> Array:
    """Scale a colour image into [0, 1]. A pixel that holds NaN becomes transparent."""
    usual_low, usual_high = value_range(pixels[..., :3])
    low = usual_low if low is None else low
    high = usual_high if high is None else high
    if not low < high:
        raise ValueError(f"vmin must be below vmax, but they are {low} and {high}.")
    values = np.ma.filled(pixels.astype(np.float64), np.nan)
    rgba = np.ones((*pixels.shape[:2], 4))
    rgba[..., :3] = (values[..., :3] - low) / (high - low)
    if pixels.shape[-1] == 4:
        rgba[..., 3] = values[..., 3] / value_range(pixels[..., 3:])[1]
    rgba[np.isnan(values).any(axis=-1)] = 0
    return rgba.clip(0, 1)


def mask_colours(pixels: Array) -> Array:
    """Colour each class by its index alone. The background, 0, and negative indices are clear."""
    classes, inverse = np.unique(pixels, return_inverse=True)
    if pixels.ndim != 2 or not all(float(index).is_integer() for index in classes):
        raise ValueError(
            f"A mask holds one integer per pixel, not {pixels.dtype} values of shape "
            f"{pixels.shape}. Take the argmax of scores, or threshold them."
        )
    palette = np.array([_class_colour(int(index)) for index in classes])
    return palette[inverse.reshape(pixels.shape)]


def mask_outlines(pixels: Array) -> Array:
    """Like `mask_colours`, but lighter, and only where a class touches another."""
    around = np.pad(pixels, 1, mode="edge")
    neighbours = (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:])
    outlines = mask_colours(pixels)
    outlines[..., :3] = (outlines[..., :3] + 1) / 2
    outlines[..., 3] *= np.any([side != pixels for side in neighbours], axis=0)
    return outlines


def _class_colour(index: int) -> tuple[float, ...]:
    # Steps of the golden ratio never repeat a hue, and keep neighbouring classes far apart.
    hue = (index - 1) * _GOLDEN_RATIO % 1
    brightness = (1.0, 0.65)[(index - 1) // 5 % 2]  # Hues five classes apart come close.
    return (*colorsys.hsv_to_rgb(hue, 0.9, brightness), float(index > 0))
