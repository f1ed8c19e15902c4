"""Adapt a pretrained image model to a folder that has a subfolder of images for each class."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from transformers import AutoImageProcessor, AutoModelForImageClassification

import torchferry as ferry
from torchferry.callbacks import Schedule, Unfreeze

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", nargs="?", help="by default, digits are written under runs/")
parser.add_argument("valid", nargs="?", help="held-out images of the same classes")
parser.add_argument("--model", default="facebook/dinov2-small")
parser.add_argument("--size", type=int, default=56, help="of the images; photos want 224")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--digits", type=int, default=600, help="how many of them to write")
args = parser.parse_args()

out = Path("runs/transfer")
out.mkdir(parents=True, exist_ok=True)
if args.train is None:
    args.train, args.valid, digits = out / "train", out / "valid", load_digits()
    for row, pixels in enumerate(digits.images[: args.digits]):
        folder = Path(args.train if row % 5 else args.valid, str(digits.target[row]))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype("uint8")).save(folder / f"{row}.png")
elif args.valid is None:
    parser.error("give a folder of held-out images too")

train = ferry.read.images(args.train, size=(args.size, args.size), labels=True)
valid = ferry.read.images(args.valid, size=(args.size, args.size), labels=train.classes)

ferry.rng.seed(0)
processor = AutoImageProcessor.from_pretrained(args.model)
model = AutoModelForImageClassification.from_pretrained(
    args.model, num_labels=len(train.classes), ignore_mismatched_sizes=True
)
model.base_model.requires_grad_(False)  # So that find_lr tries the new head alone.


def call(model, images):
    mean, std = torch.tensor([processor.image_mean, processor.image_std], device=images.device)
    return model((images / 255 - mean[:, None, None]) / std[:, None, None]).logits


def mixup(batch):
    images, targets = batch[0].float(), F.one_hot(batch[1], len(train.classes)).float()
    share = torch.distributions.Beta(0.2, 0.2).sample().item()
    return images.lerp(images.roll(1, 0), share), targets.lerp(targets.roll(1, 0), share)


optimizer = torch.optim.AdamW(model.classifier.parameters())
options = {"loss": F.cross_entropy, "optimizer": optimizer, "call": call, "batch_size": 32}
found = ferry.find_lr(model, train, **options)
found.plot().savefig(out / "lr.png")
lr = optimizer.param_groups[0]["lr"] = found.suggestion or 1e-3

ferry.fit(
    model,
    train,
    **options,
    augment=mixup,
    epochs=args.epochs,
    valid=valid,
    callbacks=[
        Unfreeze(model.base_model, epoch=2, lr=1e-5),  # Pretrained weights want far less.
        Schedule(lambda steps: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)),
    ],
)

logits, labels = ferry.predict(model, valid, call=call, has_label=True)
ferry.plot.confusion(logits, labels, classes=train.classes).savefig(out / "confusion.png")
ferry.plot.mistakes(valid, logits, labels, classes=train.classes).savefig(out / "mistakes.png")
accuracy = (logits.argmax(1) == labels).mean()
print(f"Learning rate {lr:.2g}. Accuracy on {len(valid)} held-out images: {accuracy:.1%}")
print(f"Saved lr.png, confusion.png and mistakes.png in {out}")
