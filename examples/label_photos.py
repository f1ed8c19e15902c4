"""Label each photo in a folder. If the job is killed, run it again to finish it."""

import argparse

from transformers import AutoImageProcessor, AutoModelForImageClassification

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", help="a folder or a glob")
parser.add_argument("--out", default="runs/labels.csv")
parser.add_argument("--model", default="microsoft/resnet-50")
args = parser.parse_args()

processor = AutoImageProcessor.from_pretrained(args.model)
model = AutoModelForImageClassification.from_pretrained(args.model)


def preprocess(photo):
    return processor(photo).pixel_values[0]


def classify(pixels):
    scores, best = model(pixels).logits.softmax(1).max(1)
    return {"label": [model.config.id2label[number] for number in best.tolist()], "score": scores}


# Large JPEGs decode faster at reduced size. This is about twice what the processor keeps.
photos = ferry.read.images(args.photos, size=512, transform=preprocess)
ferry.predict_table(classify, photos, out=args.out, resume=True, max_errors=10, device="auto")
print(f"Saved {args.out}")
