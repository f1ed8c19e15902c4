"""ResNet-18 over folders of JPEGs, large and small, against a Pillow Dataset in a DataLoader."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import OURS, fastest, race, report
from networks import resnet
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, Dataset

import torchferry as ferry

MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


def write_photos(folder, size, count):
    """scikit-learn's two photos in turn, with noise like a sensor's, so that files are as big."""
    random = np.random.default_rng(0)
    for number, photo in enumerate(load_sample_images().images):
        pixels = np.asarray(Image.fromarray(photo).resize(size, Image.Resampling.BICUBIC))
        noisy = pixels + random.integers(-8, 9, (*pixels.shape[:2], 1), np.int16)
        first = folder / f"{number:03}.jpg"
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(first, quality=90)
        for copy in range(number + 2, count, 2):
            shutil.copy(first, folder / f"{copy:03}.jpg")


def crop_and_normalize(image):
    """torchvision's CenterCrop(224), ToTensor and Normalize."""
    left, top = (image.width - 224) // 2, (image.height - 224) // 2
    pixels = torch.from_numpy(np.array(image.crop((left, top, left + 224, top + 224))))
    return pixels.permute(2, 0, 1).contiguous().float().div_(255).sub_(MEAN).div_(STD)


class Photos(Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        size = [256 * side // min(image.size) for side in image.size]
        return crop_and_normalize(image.resize(size, Image.Resampling.BILINEAR))


def agree(ours, theirs):
    """Decoding at reduced size moves each logit far less than the other photo does."""
    assert np.abs(ours - theirs).max() < 0.1 * np.abs(theirs[0] - theirs[1]).max()


def compare(model, folder):
    def ours():
        photos = ferry.read.images(folder, size=256, transform=crop_and_normalize)
        return ferry.predict(model, photos, progress=False)

    @torch.inference_mode()
    def loop(workers):
        loader = DataLoader(Photos(folder), batch_size=8, num_workers=workers)
        return torch.cat([model(batch) for batch in loader]).numpy()

    rivals = {
        OURS: ours,
        "DataLoader, batches of 8": lambda: loop(0),
        "DataLoader, batches of 8, 2 workers": lambda: loop(2),
    }
    return race(rivals, agree=agree, rounds=3)


def main():
    model = resnet(18)
    for size, count, target in [((4000, 3000), 32, 0.5), ((500, 375), 96, 1.0)]:
        with tempfile.TemporaryDirectory() as folder:
            write_photos(Path(folder), size, count)
            times = compare(model, Path(folder))
        title = f"ResNet-18 over {count} JPEGs of {size[0]} by {size[1]} pixels"
        report(title, times, {fastest(times): target})


if __name__ == "__main__":
    main()
