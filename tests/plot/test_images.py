import io
import math
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from figures import titles
from matplotlib.figure import Figure
from PIL import Image

from torchferry import plot
from torchferry.typed import TensorCategory, TensorImage, TensorImageBW, TensorMask

COLOUR = np.random.default_rng(0).integers(0, 256, (5, 6, 3), dtype="uint8")
COLOUR[0, 0], COLOUR[0, 1] = 0, 255
UNIT = torch.from_numpy(COLOUR).permute(2, 0, 1) / 255


def seen(ax):
    """Render the figure, and read the colour at the middle of each pixel of the picture in `ax`."""
    ax.figure.canvas.draw()
    canvas = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3].astype(int)
    rows, cols = np.indices(ax.images[0].get_array().shape[:2])
    x, y = ax.transData.transform(np.stack([cols.ravel(), rows.ravel()], 1)).astype(int).T
    return canvas[y, x].reshape(*rows.shape, 3)


@pytest.mark.parametrize(
    "picture",
    [
        COLOUR,
        COLOUR.transpose(2, 0, 1),
        COLOUR.astype("int64"),
        COLOUR.astype("float32"),
        COLOUR.tolist(),
        Image.fromarray(COLOUR),
        Image.fromarray(COLOUR).convert("CMYK"),
        Image.fromarray(COLOUR).quantize(),
        UNIT,
        UNIT[None],
        UNIT.permute(1, 2, 0),
        UNIT.bfloat16(),
        UNIT.clone().requires_grad_(),
        (UNIT - 0.45) / 0.22,
        torch.cat([(UNIT - 0.45) / 0.22, torch.ones(1, 5, 6)]),
        TensorImage(UNIT),
    ],
)
def test_every_spelling_of_a_colour_image_looks_the_same(picture, caplog):
    np.testing.assert_allclose(seen(plot.image(picture)), COLOUR, atol=2)
    assert "Clipping" not in caplog.text


@pytest.mark.parametrize(
    "picture", [COLOUR[..., 0], COLOUR[..., :1], UNIT[:1].half(), 16 * UNIT[0] - 3, UNIT[0]]
)
def test_one_channel_is_grey(picture):
    for ax in (plot.image(picture), TensorImageBW(picture).show()):
        np.testing.assert_allclose(seen(ax), COLOUR[..., [0, 0, 0]], atol=2)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("values", "grey"),
    [
        ([0.2, 0.4], [51, 102]),
        (np.array([51, 102], "uint8"), [51, 102]),
        ([False, True], [0, 255]),
        ([7.0, 7.0], [255, 255]),
        ([-7.0, -7.0], [0, 0]),
        ([0.2, math.nan], [51, 255]),
    ],
)
def test_dim_flat_and_incomplete_images(values, grey, channels):
    picture = np.tile(values, (channels, 2, 1))
    np.testing.assert_allclose(seen(plot.image(picture))[0, :, 0], grey, atol=1)


def test_an_ambiguous_shape_follows_its_librarys_custom():
    array = COLOUR[:3, :3]
    np.testing.assert_allclose(seen(plot.image(array)), array, atol=1)
    np.testing.assert_allclose(seen(plot.image(UNIT[:, :3, :3])), array, atol=1)


def test_imshow_options_win():
    assert seen(plot.image([[0.5]], vmax=0.5, cmap="spring")).tolist() == [[[255, 255, 0]]]
    assert seen(plot.image(torch.full((3, 1, 1), 0.5), vmax=0.5)).min() == 255
    assert seen(plot.image([[1.0, 10, 100]], norm="log"))[0, 1, 0] == pytest.approx(128, abs=1)
    assert seen(TensorMask([[0, 1]]).show(cmap="gray", alpha=1))[0, :, 0].tolist() == [0, 255]


def test_drawing_leaves_the_data_alone():
    picture = np.full((2, 2, 3), 5.0)
    plot.image(picture)
    assert (picture == 5).all()


@pytest.mark.parametrize("shape", [(), (5,), (2, 5, 5), (2, 3, 5, 5), (0, 5)])
def test_a_shape_that_is_no_image_raises_and_opens_no_figure(shape):
    with pytest.raises(ValueError, match="is not one image"):
        plot.image(torch.zeros(shape))
    assert not plt.get_fignums()


def test_values_that_are_no_image_raise():
    with pytest.raises(TypeError, match="real numbers"):
        plot.image("cat.png")
    with pytest.raises(ValueError, match="argmax"):
        TensorMask([[0.5]]).show()


def test_a_mask_is_translucent_and_its_background_clear():
    mask = TensorMask([[0, -100, 1]])
    over_black, over_white = (seen(mask.show(plot.image([[v] * 3]))) for v in (0.0, 1.0))
    assert over_black[0, :2].max() == 0
    assert over_black[0, 2].max() > 100
    np.testing.assert_allclose((over_white - over_black)[0, 2], 128, atol=2)


def test_a_class_has_one_colour_whatever_else_the_mask_holds():
    every = seen(TensorMask(torch.arange(256).view(16, 16)).show()).reshape(256, 3)
    few = seen(TensorMask(np.array([[[255, 7]]], "uint8")).show())[0]
    np.testing.assert_array_equal(few, every[[255, 7]])
    assert len(np.unique(every[:100], axis=0)) == 100


@pytest.mark.parametrize("text", ["$5 or $6", r"$\frac$", "_a^b 50% #{", "é\nß"])
def test_a_title_is_shown_as_written(text):
    figure = plot.image(UNIT, title=text).figure
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    assert all(f">{line}<" in svg.getvalue() for line in text.splitlines())


def test_control_characters_are_escaped_and_long_titles_stay_in_their_cells():
    figure = plot.batch((torch.zeros(3, 2, 2), ["a\0\udc80", "word " * 500, "x" * 500]))
    figure.canvas.draw()
    assert titles(figure)[0] == r"a\x00\udc80"
    assert titles(figure)[1].endswith("…")
    assert figure.axes[1].title.get_window_extent().x1 < figure.axes[2].title.get_window_extent().x0


@pytest.mark.parametrize(
    ("count", "drawn", "layout"), [(1, 1, (1, 1)), (5, 5, (2, 3)), (20, 9, (3, 3))]
)
def test_a_grid_has_one_cell_a_sample(count, drawn, layout):
    greys = torch.arange(count, dtype=torch.uint8) * 10
    figure = plot.batch([greys.view(-1, 1, 1, 1).expand(-1, 1, 2, 2), TensorCategory(range(count))])
    assert titles(figure) == [str(row) for row in range(drawn)]
    assert figure.axes[0].get_gridspec().get_geometry() == layout
    assert seen(figure.axes[-1]).max() == pytest.approx(greys[drawn - 1], abs=1)


def test_labels_of_every_kind_become_the_title():
    images = torch.zeros(1, 2, 2)
    batch = {"x": images, "id": ["a"], "p": torch.tensor([[0.25, 1 / 3]]), "none": None}
    assert titles(plot.batch(batch)) == ["id: a\np: 0.25, 0.3333"]
    assert titles(plot.batch({"x": images, "y": np.array([7])})) == ["7"]
    assert titles(plot.batch(images)) == [""]


def test_masks_in_a_batch_lie_over_their_images():
    mask = torch.randint(3, (5, 6))
    expected = seen(TensorMask(mask).show(plot.image(UNIT)))
    for batch in [(TensorMask(mask[None]), UNIT[None]), (UNIT[None], mask[None, None])]:
        np.testing.assert_allclose(seen(plot.batch(batch).axes[0]), expected, atol=1)
    with pytest.raises(ValueError, match="cannot cover"):
        plot.batch((UNIT[None], TensorMask(mask[None, :2])))


def test_a_detection_batch_shows_images_of_any_size():
    images = [torch.rand(3, 5, 6), torch.rand(3, 7, 5)]
    targets = [{"boxes": torch.rand(n, 4), "labels": torch.arange(n)} for n in (1, 2)]
    figure = plot.batch((images, targets))
    assert [seen(ax).shape for ax in figure.axes] == [(5, 6, 3), (7, 5, 3)]
    assert titles(figure) == ["0", "0, 1"]


def test_show_draws_each_cell():
    waves = torch.randn(2, 5)
    figure = plot.batch(waves, figsize=(3, 1), show=lambda sample, ax: ax.plot(sample.numpy()))
    assert [ax.lines[0].get_ydata().tolist() for ax in figure.axes] == waves.tolist()
    assert figure.get_size_inches().tolist() == [3, 1]


def test_bad_batches_raise():
    with pytest.raises(ValueError, match="no samples"):
        plot.batch(torch.zeros(0, 2, 2))
    with pytest.raises(ValueError, match="Reshape flat images"):
        plot.batch(torch.zeros(2, 64))
    with pytest.raises(ValueError, match="cols must be at least 1"):
        plot.batch(UNIT, cols=0)


def test_cross_image():
    row = np.tile(np.arange(5) == 2, (5, 1)).T
    np.testing.assert_array_equal(plot.cross_image(), row | row.T)
    np.testing.assert_array_equal(plot.cross_image(color=True), [row, row.T, 0 * row])


def test_pictures_share_a_figure_without_pyplot():
    left, right = Figure().subfigures(1, 2)
    assert plot.batch(UNIT, figure=left) is left
    assert plot.history([{"loss": 1.0}], figure=right) is right
    assert (len(left.axes), len(right.axes), plt.get_fignums()) == (3, 1, [])
    with pytest.raises(ValueError, match="either figsize or figure"):
        plot.batch(UNIT, figure=left, figsize=(1, 1))


@pytest.mark.slow
def test_without_matplotlib_importing_works_and_drawing_names_the_extra():
    code = """
import sys
sys.modules["matplotlib"] = None
from torchferry import plot
plot.image(plot.cross_image())
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "torchferry[plot]" in run.stderr.splitlines()[-1]


def test_a_float_mask_is_filled_and_a_second_outlined_wherever_the_image_stands():
    picture, truth = torch.rand(1, 3, 6, 6), torch.zeros(1, 1, 6, 6)
    truth[..., 1:4, 1:4] = 1
    (ax,) = plot.batch({"truth": truth, "image": picture, "found": truth.long().roll(1, 3)}).axes
    under, filled, outlined = (layer.get_array() for layer in ax.images)
    np.testing.assert_allclose(under[..., :3], picture[0].permute(1, 2, 0), atol=1e-6)
    np.testing.assert_array_equal(filled[..., 3], truth[0, 0])
    ring = truth[0, 0].roll(1, 1)
    ring[2, 3] = 0
    np.testing.assert_array_equal(outlined[..., 3], ring)
