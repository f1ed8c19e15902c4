"""Images, decoded by Pillow."""

import contextlib
import functools
import importlib
import io
import math
import struct
from typing import IO, Any

import numpy as np
from PIL import Image, ImageCms, ImageSequence, JpegImagePlugin, UnidentifiedImageError

from torchferry._base.messages import option

Size = int | tuple[int, int] | None
Range = tuple[float, float] | None

_ORIENTATION, _SUBFILE_TYPE = 0x0112, 0x00FE
# By EXIF orientation. The last four swap width and height.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_SIDEWAYS = {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def read_image(file: IO[bytes], name: str, size: Size, range: Range) -> Image.Image:
    try:
        return _decoded(_open(file), size, range)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(
            f"{name} is too large: the limit is {Image.MAX_IMAGE_PIXELS:,} pixels, and three "
            "times that for a JPEG. If you trust the file, raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error) as error:
        raise OSError(f"{name} cannot be read as an image: {error}.") from error


def _open(file: IO[bytes]) -> Image.Image:
    start = file.read(12)
    file.seek(0)
    if start.startswith(b"\xff\xd8\xff"):  # `Image.open` would refuse a phone's largest photos.
        return JpegImagePlugin.JpegImageFile(file)
    if is_heic := start[4:11] in (b"ftyphei", b"ftyphev", b"ftypmif"):
        with contextlib.suppress(ImportError):
            importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    try:  # EPS would run Ghostscript.
        image = Image.open(file, formats=[name for name in Image.ID if name != "EPS"])
    except UnidentifiedImageError:
        cure = ". For HEIC, install pillow-heif" if is_heic else ""
        raise OSError(f"Pillow does not know its format{cure}") from None
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        # The lowest bit of that tag marks a smaller copy of a page.
        pages = ImageSequence.Iterator(image)
        if sum(not page.getexif().get(_SUBFILE_TYPE, 0) & 1 for page in pages) > 1:
            raise ValueError("it has several pages. Save each as a file of its own")
        image.seek(0)
    return image


def _decoded(image: Image.Image, size: Size, range: Range) -> Image.Image:
    _check_pixels(image.size, 3 if image.format == "JPEG" else 1)
    profile = image.info.get("icc_profile")
    reduced = None
    if size is not None:  # A JPEG decodes at a half, a quarter or an eighth, if that is enough.
        side = size if isinstance(size, int) else max(size)
        reduced = image.draft(None, (side, side))
    image.load()  # This turns a TIFF upright, and drops its tag.
    orientation = 1
    with contextlib.suppress(SyntaxError, struct.error):  # Viewers too pass over damaged EXIF.
        orientation = image.getexif().get(_ORIENTATION, 1)
    image = _opaque_8_bit(image, range)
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
            left = max(width - scale * target[0], 0) / 2
            top = max(height - scale * target[1], 0) / 2
            box = (left, top, width - left, height - top)
        _check_pixels(target)  # A thin strip may grow without bound.
        image = image.resize(target, Image.Resampling.BILINEAR, box)
    if turn := (_TURNS | _SIDEWAYS).get(orientation):
        image = image.transpose(Image.Transpose[turn])
    if profile and (to_srgb := _to_srgb(profile, image.mode)):
        image = to_srgb.apply(image)
    if image.mode != "RGB" or type(image) is not Image.Image:
        image = image.convert("RGB")
    image.info = {}  # Or a transform that reads the EXIF tag would turn it again.
    return image


def _check_pixels(size: tuple[int, int], factor: int = 1) -> None:
    if math.prod(size) > factor * (Image.MAX_IMAGE_PIXELS or math.inf):  # Pillow would only warn.
        raise Image.DecompressionBombError(f"It has {size[0]} by {size[1]} pixels.")


def _opaque_8_bit(image: Image.Image, range: Range) -> Image.Image:
    """Pillow's `convert` would clip deep images, and show what transparency hides."""
    if image.mode[0] in "IF":
        values = np.array(image, np.float32)
        black, white = range or (0, 1 if image.mode == "F" else 65535)
        is_32_bit = image.mode == "I" and image.format not in ("PNG", "PPM")
        if range is None and (is_32_bit or not black <= values.min() <= values.max() <= white):
            raise ValueError(
                f"its values go from {values.min():g} to {values.max():g}. "
                f"Say which are black and white, as with {option('range', (0, 255))}"
            )
        if "transparency" in image.info:
            values[values == image.info["transparency"]] = white
        shades = np.nan_to_num((values - black) / (white - black)).clip(0, 1)
        return Image.fromarray(np.rint(255 * shades).astype(np.uint8))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """Return `None` for sRGB itself, and as viewers do, for a profile that cannot be applied."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        if not ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
            # Without its cache of one pixel, threads can share a transform.
            return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    return None
