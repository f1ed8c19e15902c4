"""`images`: image files as rows, decoded by Pillow."""

import contextlib
import math
import struct
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import torch

from torchferry._base.extras import require
from torchferry._base.options import check_integer, optional_integer
from torchferry.read._files import Files, Labels, Paths

if TYPE_CHECKING:
    from PIL import Image

Size = int | tuple[int, int] | None

_ORIENTATION = 0x0112
# By EXIF orientation. The last four swap width and height.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_SIDEWAYS = {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def images(
    paths: Paths,
    *,
    size: Size = None,
    transform: Callable[[Any], Any] | None = None,
    labels: Labels = False,
    workers: int | None = None,
) -> Files:
    """`Rows` of images, each upright and RGB. It has `.paths`, and with labels `.classes`.

    An image of more pixels than `PIL.Image.MAX_IMAGE_PIXELS`, 89 million by default, is refused
    before it is decoded. This needs the `images` extra.

    Args:
        paths: A folder, with its subfolders, a glob, or a column of paths, of bytes or of
            Hugging Face's `{"bytes": ..., "path": ...}`.
        size: A number scales the short side to it. `(height, width)` scales the image to cover
            that, and crops the centre. Large JPEGs then decode several times faster.
        transform: Turns the PIL image into the row. Without it, a row is a uint8 tensor of shape
            `(3, height, width)`. In training it runs in order on the calling thread.
        labels: `True` pairs each row with the number of its subfolder among `.classes`. A list of
            names, such as `train.classes`, fixes the numbering.
        workers: Threads that decode ahead of the model. `None` is one for each core.
    """
    return Images(paths, size, transform, labels, workers)


class Images(Files):
    _kind = "image"
    # Pillow needs a plugin for the last two. They fail as rows, and are not silently left out.
    _extensions = (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp"),
        *(".gif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".heic", ".heif"),
    )
    _stacking_fix = (
        "Images must have one shape. Pass size=(height, width) or a transform that crops them, "
        "or take the list of rows with prepare=."
    )

    def __init__(
        self,
        paths: Paths,
        size: Size,
        transform: Callable[[Any], Any] | None,
        labels: Labels,
        workers: int | None,
    ) -> None:
        require("PIL.Image", "images")
        self._size: Size
        if not isinstance(size, tuple | list):
            self._size = optional_integer("size", size)
        elif len(size) == 2:
            self._size = check_integer("size[0]", size[0]), check_integer("size[1]", size[1])
        else:
            raise ValueError(f"size must be a number or (height, width), not {size!r}.")
        super().__init__(paths, labels, workers, transform)

    def _options(self) -> dict[str, object]:
        return {"size": self._size, "transform": self._load}

    def _read(self, file: IO[bytes], name: str) -> Any:
        from PIL import Image, UnidentifiedImageError

        Image.init()
        formats = [kind for kind in Image.ID if kind != "EPS"]  # That one would run Ghostscript.
        try:
            image = _decoded(Image.open(file, formats=formats), self._size)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise ValueError(
                f"{name} is too large: the limit is {Image.MAX_IMAGE_PIXELS:,} pixels. "
                "If you trust the file, raise PIL.Image.MAX_IMAGE_PIXELS."
            ) from error
        except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
            is_unknown = isinstance(error, UnidentifiedImageError)
            reason = "Pillow does not know its format" if is_unknown else error
            raise OSError(f"{name} cannot be read as an image: {reason}.") from error
        if self._load is not None:
            return image
        # NumPy copies on this thread alone, where torch would start threads of its own.
        return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())


def _decoded(image: "Image.Image", size: Size) -> "Image.Image":
    from PIL import Image

    _check_pixels(image.size)
    reduced = None
    if size is not None:  # A JPEG decodes at a half, a quarter or an eighth, if that is enough.
        side = size if isinstance(size, int) else max(size)
        reduced = image.draft(None, (side, side))
    image.load()  # This turns a TIFF upright, and drops its tag.
    orientation = 1
    with contextlib.suppress(SyntaxError, struct.error):  # Viewers too pass over damaged EXIF.
        orientation = image.getexif().get(_ORIENTATION, 1)
    image = _opaque_8_bit(image)
    if size is not None:
        # The last pixel of a reduced JPEG may reach beyond the picture.
        width, height = reduced[1][2:] if reduced else image.size
        box = (0.0, 0.0, width, height)
        if isinstance(size, int):
            short = min(width, height)
            target = int(size * width / short), int(size * height / short)
        else:
            target = size if orientation in _SIDEWAYS else size[::-1]
            scale = min(width / target[0], height / target[1])
            left, top = (
                max(width - scale * target[0], 0) / 2,
                max(height - scale * target[1], 0) / 2,
            )
            box = (left, top, width - left, height - top)
        _check_pixels(target)  # A thin strip may grow without bound.
        image = image.resize(target, Image.Resampling.BILINEAR, box)
    if turn := (_TURNS | _SIDEWAYS).get(orientation):
        image = image.transpose(Image.Transpose[turn])
    if image.mode != "RGB" or type(image) is not Image.Image:
        image = image.convert("RGB")
    image.info = {}  # Or a transform that reads the EXIF tag would turn it again.
    return image


def _check_pixels(size: tuple[int, int]) -> None:
    from PIL import Image

    if math.prod(size) > (Image.MAX_IMAGE_PIXELS or math.inf):  # Pillow would only warn.
        raise Image.DecompressionBombError(f"It has {size[0]} by {size[1]} pixels.")


def _opaque_8_bit(image: "Image.Image") -> "Image.Image":
    """Grey or RGB. Pillow's `convert` would clip deep images, and show what transparency hides."""
    from PIL import Image

    if image.mode[0] in "IF":
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        black, white = min(values.min(), 0), max(values.max(), 1 if image.mode == "F" else 65535)
        if "transparency" in image.info:
            values[values == image.info["transparency"]] = white
        return Image.fromarray(np.rint((values - black) * (255 / (white - black))).astype(np.uint8))
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
