import io
import struct
import warnings
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageCms, ImageFile, ImageOps
from sklearn.datasets import load_sample_image

import torchferry as ferry
from torchferry.read import images

PHOTO = load_sample_image("china.jpg")
GREY = np.arange(0, 256, 17, dtype=np.uint8).reshape(2, 8)
RGB = np.stack([GREY, 255 - GREY, GREY // 2], -1)


@pytest.fixture
def saved(tmp_path):
    def save(image, name="a.png", **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(tmp_path / name, **options)
        return tmp_path / name

    return save


def pixels(path, **options):
    row = images(path, **options)[0]
    assert row.dtype == torch.uint8 and row.is_contiguous() and len(row) == 3
    return row.permute(1, 2, 0).numpy().astype(int)


def palette():
    image = Image.frombytes("P", (8, 2), bytes(range(16)))
    image.putpalette(RGB.tobytes())
    return image


def over_white(colours, alpha):
    return colours * (alpha[..., None] / 255) + (255 - alpha[..., None])


DEEP, THREE = GREY.astype(np.uint16) * 257, np.stack([GREY] * 3, -1)
HOLE = np.where(GREY == 17, 0, 255)
MODES = {
    "bits.png": (GREY > 127, {}, (THREE > 127) * 255),
    "grey.png": (GREY, {}, THREE),
    "16.png": (DEEP, {}, THREE),
    "16.pgm": (DEEP.astype(np.int32), {}, THREE),
    "16-big-endian.tif": (DEEP.astype(">u2"), {}, THREE),
    "16-hole.png": (DEEP, {"transparency": 17 * 257}, over_white(THREE, HOLE)),
    "float.tif": (GREY / np.float32(255), {}, THREE),
    "cmyk.tif": (Image.fromarray(RGB).convert("CMYK"), {}, RGB),
    "cmyk.jpg": (Image.new("CMYK", (8, 2), (0, 255, 255, 0)), {}, np.full((2, 8, 3), (255, 0, 0))),
    "palette.png": (palette(), {}, RGB),
    "palette-hole.gif": (palette(), {"transparency": 1}, over_white(RGB, HOLE)),
    "palette-alpha.png": (palette(), {"transparency": GREY.tobytes()}, over_white(RGB, GREY)),
    "alpha.png": (np.dstack([RGB, GREY]), {}, over_white(RGB, GREY)),
    "grey-alpha.png": (np.dstack([GREY, GREY]), {}, over_white(THREE, GREY)),
    "colour.webp": (RGB, {"lossless": True}, RGB),
}


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("name", MODES)
def test_every_mode_becomes_rgb(name, size, saved):
    image, options, wanted = MODES[name]
    np.testing.assert_allclose(pixels(saved(image, name, **options), size=size), wanted, atol=1)


def resized(array, shape):
    batch = torch.tensor(array).permute(2, 0, 1)[None].float()
    return F.interpolate(batch, shape, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()


# How a camera stores an upright picture under each tag.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("tag", STORED)
def test_a_photo_is_upright(tag, name, saved):
    upright, exif = PHOTO[100:200, 100:300], Image.Exif()
    exif[0x0112] = tag
    options = {} if name == "a.tif" else {"quality": 98}
    path = saved(STORED[tag](upright).copy(), name, exif=exif, **options)
    assert abs(pixels(path) - upright).mean() < 4
    assert abs(pixels(path, size=20) - resized(upright, (20, 40))).mean() < 4
    assert abs(pixels(path, size=(20, 30)) - resized(upright, (20, 40))[:, 5:35]).mean() < 4
    again = images(path, transform=ImageOps.exif_transpose)[0]
    np.testing.assert_array_equal(again, pixels(path))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_damaged_exif_is_passed_over(name, saved):
    assert pixels(saved(RGB, name, exif=b"Exif\0\0nonsense")).shape == (2, 8, 3)


@pytest.mark.parametrize(
    ("size", "scaled", "crop"),
    [
        (64, (64, 102), np.s_[:]),
        (500, (500, 800), np.s_[:]),
        ((100, 100), (100, 160), np.s_[:, 30:130]),
        ([20, 160], (100, 160), np.s_[40:60]),
    ],
)
def test_size_agrees_with_torch(size, scaled, crop, saved):
    wanted = resized(PHOTO[:400], scaled)[crop]
    np.testing.assert_allclose(pixels(saved(PHOTO[:400]), size=size), wanted, atol=1.1)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_large_jpeg_is_decoded_small_and_close(progressive, saved, monkeypatch):
    path = saved(Image.fromarray(PHOTO).resize((2001, 1403)), "a.jpg", progressive=progressive)
    wanted, sizes, resize = resized(pixels(path), (128, 182)), [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda i, *a: sizes.append(i.size) or resize(i, *a))
    assert abs(pixels(path, size=128) - wanted).mean() < 1.5
    assert sizes == [(251, 176)]


@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.gif", "a.bmp"])
def test_a_truncated_image_fails(name, size, saved):
    path = saved(PHOTO, name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(OSError, match=f"{name}' cannot be read"):
        pixels(path, size=size)
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_postscript_is_not_run(saved):
    with pytest.raises(OSError, match="does not know its format"):
        pixels(saved(RGB, "a.jpg", format="EPS"))


@pytest.mark.parametrize("action", ["error", "ignore"])
@pytest.mark.parametrize("side", [10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side, action, tmp_path):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    png = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    (tmp_path / "a.png").write_bytes(
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    warnings.simplefilter(action)
    filters = list(warnings.filters)
    with pytest.raises(ValueError, match=r"a\.png' is too large.*89,478,485 pixels"):
        pixels(tmp_path, size=8)
    assert warnings.filters == filters and Image.MAX_IMAGE_PIXELS == 89_478_485


def test_the_limit_holds_after_scaling_and_is_pillows(saved, monkeypatch):
    path = saved(np.zeros((1, 5000), np.uint8))
    with pytest.raises(ValueError, match="too large"):
        pixels(path, size=256)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert pixels(path, size=2).shape == (2, 10_000, 3)


def test_images_of_several_shapes_say_what_to_do(saved):
    rows = images([saved(RGB), saved(PHOTO, "b.png")])
    with pytest.raises(ValueError, match=r"size=\(height, width\)"):
        ferry.predict(lambda x: x, rows)
    widths = ferry.predict(lambda x: x, rows, prepare=lambda x: np.array([i.shape[2] for i in x]))
    assert widths.tolist() == [8, 640]


def test_an_error_in_the_transform_is_its_own(saved):
    with pytest.raises(ZeroDivisionError) as caught:
        images(saved(RGB), transform=lambda image: 1 / 0)[0]
    assert "a.png" in caught.value.__notes__[0]


@pytest.mark.parametrize("values", [GREY.astype(np.int32) * 4 - 20, GREY * np.float32(4) - 20])
def test_deep_values_need_a_range(values, saved):
    with pytest.raises(OSError, match=r"from -20 to 1000.*range="):
        pixels(path := saved(values, "a.tif"))
    np.testing.assert_array_equal(pixels(path, range=(-20, 1000)), THREE)
    np.testing.assert_array_equal(pixels(path, range=(-20, 490)), (THREE * 2.0).clip(0, 255))


def test_a_tiff_of_several_pages_fails(saved):
    with pytest.raises(OSError, match="several pages"):
        pixels(saved(RGB, "a.tif", save_all=True, append_images=[Image.fromarray(GREY)]))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_colour_profile_is_applied(name, saved):
    """Its primaries are those of sRGB with red and blue swapped, and its name is another."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    colour = Image.new("RGB", (8, 8), (200, 100, 30))
    for profile, wanted in [(swapped, (30, 100, 200)), (b"damaged", (200, 100, 30))]:
        np.testing.assert_allclose(
            pixels(saved(colour, name, icc_profile=profile))[0, 0], wanted, atol=3
        )


def test_a_photo_of_200_megapixels_is_read(saved):
    path = saved(np.full((16, 16), 128, np.uint8), "a.jpg")
    data = path.read_bytes()
    # A flat grey block takes six bits: no change of brightness, and no detail.
    scan = data.index(b"\xff\xda") + 10
    blocks = b"\x28\xa2\x8a" * (16_320 * 12_240 // 256)
    head = data[:scan].replace(b"\x08\0\x10\0\x10", b"\x08" + struct.pack(">HH", 12_240, 16_320))
    path.write_bytes(head + blocks + b"\xff\xd9")
    assert (pixels(path, size=(24, 24)) == 128).all()


def test_heic_names_its_plugin(tmp_path):
    (tmp_path / "a.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(OSError, match="pillow-heif"):
        pixels(tmp_path)
