"""Plots of one image, or of a grid of the samples in a batch."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchferry import tree
from torchferry._base.options import check_callable, check_integer
from torchferry._batch.collate import unbatch
from torchferry._convert.arrays import is_image
from torchferry._convert.subclasses import Mask
from torchferry._convert.tensors import to_numpy
from torchferry._convert.values import ArrayLike, is_values
from torchferry.plot import _figures, _pixels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure


def image(
    image: ArrayLike, *, title: object = None, ax: "Axes | None" = None, **imshow: Any
) -> "Axes":
    """Draw a tensor, array or PIL image, with its channels first or last, and return the axes.

    uint8 runs from 0 to 255 and floats from 0 to 1. Other values, as in a normalised image, are
    stretched to fit. A `TensorMask` is laid over what `ax` holds. Other keywords go to `imshow`.

    >>> image(cross_image(), title="a cross").get_title()
    'a cross'
    """
    pixels = _pixels.read(image)
    if isinstance(image, Mask):
        imshow = {"alpha": 0.5, "interpolation": "nearest", **imshow}
        if "cmap" not in imshow:
            pixels = _pixels.mask_colours(pixels)
    elif pixels.ndim == 3:
        pixels = _pixels.colours(pixels, imshow.pop("vmin", None), imshow.pop("vmax", None))
    else:
        low, high = _pixels.value_range(pixels)
        limits = {} if "norm" in imshow else {"vmin": low, "vmax": high}
        imshow = {"cmap": "gray", **limits, **imshow}
    if ax is None:
        ax = _figures.new_figure(4, 4).add_subplot()
    ax.imshow(pixels, **imshow)
    ax.set_axis_off()
    if title is not None:
        _figures.set_title(ax, _as_text(title))
    return ax


def batch(
    batch: Any,
    *,
    items: int = 9,
    cols: int = 3,
    figsize: tuple[float, float] | None = None,
    show: Callable[..., object] | None = None,
    figure: "Figure | SubFigure | None" = None,
) -> "Figure | SubFigure":
    """Draw the first `items` samples of a batch in a grid, and return the figure.

    A cell shows the sample's first image, its masks over that, and its labels as the title.
    `show(sample, ax=ax)` draws the cell instead. `figure` is a figure or subfigure to draw in.

    >>> figure = batch((torch.rand(2, 3, 8, 8), ["cat", "dog"]))
    >>> [ax.get_title() for ax in figure.axes]
    ['cat', 'dog']
    """
    cols = check_integer("cols", cols)
    check_callable(show=show)
    samples = unbatch(batch, limit=check_integer("items", items))
    if not samples:
        raise ValueError("The batch has no samples to draw.")
    target, axes = _figures.grid(
        len(samples), cols, cell_size=(2.2, 2.4), figsize=figsize, figure=figure
    )
    for sample, ax in zip(samples, axes, strict=True):
        (show or _show_sample)(sample, ax=ax)
    return target


def cross_image(color: bool = False) -> Tensor:
    """Make a test image: a 5-by-5 cross, or with `color` a red row and a green column.

    >>> cross_image()[1:3]
    tensor([[0., 0., 1., 0., 0.],
            [1., 1., 1., 1., 1.]])
    """
    channels = torch.zeros(3, 5, 5)
    channels[0, 2, :] = 1
    channels[1, :, 2] = 1
    return channels if color else channels.amax(0)


def image_in(sample: Any) -> Any:
    """Return a sample's first picture that is not a mask of the next, or `None` if it has none."""
    pictures = _pictures_in(sample)
    plain = [picture for picture in pictures if not isinstance(picture, Mask)]
    if len(plain) > 1:
        with suppress(TypeError, ValueError):  # The second may be no image at all.
            size = _pixels.read(plain[1]).shape[:2]
            if _is_mask(plain[0], size) and not _is_mask(plain[1], size):
                return plain[1]
    return next(iter(plain or pictures), None)


def _show_sample(sample: Any, ax: "Axes") -> None:
    first = image_in(sample)
    if first is None:
        raise ValueError(
            "A sample holds nothing of two or more axes to draw. Reshape flat images, "
            "use plot.image for a single one, or pass show=."
        )
    image(first, ax=ax)
    size = _pixels.read(first).shape[:2]
    masks = [leaf for leaf in _pictures_in(sample) if leaf is not first and _is_mask(leaf, size)]
    for number, mask in enumerate(map(_pixels.read, masks)):
        if mask.shape[:2] != size:
            raise ValueError(f"A mask of size {mask.shape[:2]} cannot cover an image of {size}.")
        if number == 0:
            ax.imshow(_pixels.mask_colours(mask), alpha=0.5, interpolation="nearest")
        else:  # A second fill, such as a prediction's, could not be told from the first.
            ax.imshow(_pixels.mask_outlines(mask), interpolation="nearest")
    _figures.set_title(ax, _caption(sample))


def _pictures_in(sample: Any) -> list[Any]:
    return [leaf for leaf in tree.leaves(sample, is_leaf=is_values) if _is_picture(leaf)]


def _is_picture(leaf: object) -> bool:
    return getattr(leaf, "ndim", 0) >= 2 or is_image(leaf)


def _is_mask(leaf: object, size: tuple[int, ...]) -> bool:
    """Whether `leaf` is a `TensorMask`, or has this size and holds integers or only 0 and 1."""
    if isinstance(leaf, Mask):
        return True
    if tuple(getattr(leaf, "shape", ())) not in (size, (1, *size), (*size, 1)):
        return False
    values = np.asarray(to_numpy(leaf))
    return values.dtype.kind in "biu" or bool(np.isin(values, (0, 1)).all())


def _caption(sample: Any) -> str:
    """Write one line for each label, with its key if the sample is a mapping of several."""
    fields = sample.items() if isinstance(sample, Mapping) else [(None, sample)]
    labels = [
        (key, _as_text(leaf))
        for key, field in fields
        for leaf in tree.leaves(field, is_leaf=is_values)
        if leaf is not None and not _is_picture(leaf)
    ]
    return "\n".join(
        text if key is None or len(labels) == 1 else f"{key}: {text}" for key, text in labels
    )


def _as_text(label: object) -> str:
    if isinstance(label, Tensor | np.ndarray | np.generic):
        label = label.tolist()
    if isinstance(label, list | tuple):
        return ", ".join(map(_as_text, label))
    return f"{label:.4g}" if isinstance(label, float) else str(label)
