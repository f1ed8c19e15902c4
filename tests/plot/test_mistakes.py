import io

import numpy as np
import pandas as pd
import pytest
import torch
from figures import titles
from PIL import Image
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry
from torchferry import plot

random = torch.Generator().manual_seed(0)
LOGITS, TARGETS = torch.randn(30, 3, generator=random), torch.randint(3, (30,), generator=random)
IMAGES = torch.arange(30, dtype=torch.uint8).view(30, 1, 1, 1).expand(30, 1, 5, 6)


def shown(figure):
    """Each image is filled with its row's number, which its title must have too."""
    rows = [int(ax.images[0].get_array()[0, 0]) for ax in figure.axes]
    assert [title.splitlines()[0] for title in titles(figure)] == [f"row {row}" for row in rows]
    return rows


def worst(losses, is_wrong):
    return [row for row in losses.argsort(descending=True).tolist() if is_wrong[row]]


WORST = worst(cross_entropy(LOGITS, TARGETS, reduction="none"), LOGITS.argmax(1) != TARGETS)


@pytest.mark.parametrize("outputs", [LOGITS, LOGITS.softmax(1).numpy(), LOGITS.log_softmax(1)])
def test_the_largest_losses_come_first(outputs):
    figure = plot.mistakes(IMAGES, outputs, TARGETS, classes=["$a^$", "ж", "c"], items=4)
    figure.savefig(io.BytesIO())
    assert shown(figure) == WORST[:4]
    assert figure.get_suptitle() == f"{len(WORST)} mistakes in 30 rows: the worst 4"
    chances, true = LOGITS[WORST[0]].softmax(0), TARGETS[WORST[0]]
    assert f"({chances[true]:.0%})\npredicted" in titles(figure)[0]
    assert titles(figure)[0].endswith(f"({chances.max():.0%})")


def test_confident_mistakes_keep_their_order():
    logits = torch.tensor([[0, 900], [0, torch.inf], [0, 2000], [-torch.inf, 0.0]]).bfloat16()
    assert shown(plot.mistakes(IMAGES[:3], logits[:3], [0, 0, 0])) == [1, 2, 0]
    assert shown(plot.mistakes(IMAGES[:4], logits, [0, 1, 1, 0])) == [3, 0]


def test_binary_logits_and_ignored_rows():
    logits, targets = LOGITS[:, 0], (TARGETS > 0).float()
    losses = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    first, *others = worst(losses, (logits > 0) != targets)
    targets[first] = -100
    for outputs in (logits, logits.sigmoid()):
        assert shown(plot.mistakes(IMAGES, outputs[:, None], targets, items=3)) == others[:3]


def test_predicted_classes_come_in_row_order():
    figure = plot.mistakes(IMAGES, LOGITS.argmax(1), TARGETS, items=2)
    assert shown(figure) == sorted(WORST)[:2]
    assert figure.get_suptitle().endswith("the first 2") and "%" not in titles(figure)[0]


def test_no_mistakes_is_said():
    figure = plot.mistakes(IMAGES, LOGITS, LOGITS.argmax(1))
    assert (figure.axes, figure.get_suptitle()) == ([], "No mistakes in 30 rows")


PHOTOS = [Image.fromarray(image[0].numpy().copy()) for image in IMAGES]


@pytest.mark.parametrize(
    "images",
    [
        IMAGES[:, 0].numpy(),
        PHOTOS,
        TensorDataset(IMAGES, TARGETS),
        [{"label": 0, "image": photo} for photo in PHOTOS],
        pd.Series(list(IMAGES.numpy()), index=range(29, -1, -1)),
    ],
    ids=range(5),
)
def test_images_come_from_any_sequence(images):
    assert shown(plot.mistakes(images, LOGITS, TARGETS, items=2)) == WORST[:2]


def test_only_the_files_shown_are_read_and_the_random_state_stays(tmp_path):
    (tmp_path / "cat").mkdir()
    for row, photo in enumerate(PHOTOS):
        path = tmp_path / "cat" / f"{row:02}.png"
        photo.save(path) if row in WORST[:2] else path.write_text("damaged")

    def transform(photo):
        torch.rand(1)
        return photo.convert("L")

    files, before = (
        ferry.read.images(tmp_path, transform=transform, labels=True),
        torch.get_rng_state(),
    )
    assert shown(plot.mistakes(files, LOGITS, TARGETS, items=2)) == WORST[:2]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        (IMAGES[1:], ValueError, "29 rows but outputs has 30"),
        (np.zeros((30, 64)), ValueError, "Reshape flat images"),
        (["a.png"] * 30, ValueError, r"ferry\.read\.images"),
        (DataLoader(IMAGES), TypeError, "pass its dataset"),
    ],
)
def test_bad_images_raise(images, error, message):
    with pytest.raises(error, match=message):
        plot.mistakes(images, LOGITS, TARGETS)
