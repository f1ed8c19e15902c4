"""`finetune` at its defaults, beside Hugging Face's Trainer and a regression on frozen embeddings.

All get the same training rows, and are scored on the same other rows. The Trainer has its default
settings, and as many epochs as `finetune` chose. Each runs once, from the model's name to its saved
folder. The regression picks its penalty on the rows that `finetune` validates on.

The texts are BANKING77, collected and labelled by PolyAI (Casanueva, Temčinas, Gerz, Henderson and
Vulić, 2020; CC BY 4.0): banking_data/train.csv in github.com/PolyAI-LDN/task-specific-datasets.
The photos are Fashion-MNIST, Zalando's product photos (Xiao, Rasul and Vollgraf, 2017; MIT), as
Debian's package dataset-fashion-mnist installs them.
"""

import argparse
import contextlib
import gzip
import io
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers as hf
from harness import OURS, report
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize

import torchferry as ferry
from torchferry._finetune.api import default_epochs

TEXT_MODEL, PHOTO_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-18"
# Labelled rows, their classes, and the rows to score on. BANKING77 has 10,003 in all.
CASES = {"text-200": (200, 20, 1000), "text-10000": (9000, 77, 1003), "photos": (200, 10, 300)}
REGRESSION = "logistic regression"


def texts(path, classes):
    rows = pd.read_csv(path).set_axis(["input", "label"], axis=1)
    names = sorted(set(rows["label"]))
    return rows[rows["label"].isin(random.Random(0).sample(names, classes))]


def photos(source, folder):
    def array(name, header):
        content = gzip.decompress((source / f"t10k-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    paths = [f"{folder}/{number}.png" for number in range(1000)]
    for path, pixels in zip(paths, array("images-idx3", 16).reshape(-1, 28, 28), strict=False):
        Image.fromarray(pixels).save(path)
    return pd.DataFrame({"input": paths, "label": array("labels-idx1", 8)[:1000].astype(str)})


def opened(paths):
    return [Image.open(path).convert("RGB") for path in paths]


def ours(name, train, valid, out):
    ferry.finetune(name, train, valid=valid, out=out)


def trainer(name, train, valid, out):
    hf.set_seed(0)
    numbers = {label: number for number, label in enumerate(sorted(set(train["label"])))}
    head = {"id2label": dict(enumerate(numbers)), "ignore_mismatched_sizes": True}
    if name == TEXT_MODEL:
        model = hf.AutoModelForSequenceClassification.from_pretrained(name, **head)
        processor = hf.AutoTokenizer.from_pretrained(name)
        inputs = processor(list(train["input"]), truncation=True)
    else:
        model = hf.AutoModelForImageClassification.from_pretrained(name, **head)
        processor = hf.AutoImageProcessor.from_pretrained(name)
        inputs = processor(opened(train["input"]), return_tensors="pt")  # Once for all epochs.
    rows = [
        {key: values[row] for key, values in inputs.items()} | {"labels": numbers[label]}
        for row, label in enumerate(train["label"])
    ]
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = hf.TrainingArguments(out, num_train_epochs=default_epochs(len(rows)), **quiet)
    run = hf.Trainer(model, arguments, train_dataset=rows, processing_class=processor)
    with contextlib.redirect_stdout(io.StringIO()):
        run.train()
    run.save_model()


def regression(name, train, valid, test):
    inputs = [*train["input"], *valid["input"], *test["input"]]
    if name == TEXT_MODEL:
        vectors = SentenceTransformer(name, device="cpu").encode(inputs)
    else:
        embed = hf.pipeline("image-feature-extraction", name, pool=True, device="cpu")
        vectors = np.reshape(embed(opened(inputs), batch_size=8), (len(inputs), -1))
    x, x_valid, x_test = np.split(normalize(vectors), np.cumsum([len(train), len(valid)]))
    fits = [LogisticRegression(C=c, max_iter=300).fit(x, train["label"]) for c in (1, 10, 100)]
    best = min(fits, key=lambda fit: log_loss(valid["label"], fit.predict_proba(x_valid)))
    return best.predict(x_test)


def compare(case, name, rows, folder):
    labelled, classes, tested = CASES[case]
    rows = rows.sample(frac=1, random_state=0).reset_index(drop=True)
    # A small sample is drawn by class, or the rarest would be missing.
    given = rows.groupby("label").head(labelled // classes) if labelled < 1000 else rows[:labelled]
    test = rows.drop(given.index)[:tested]
    valid = given.groupby("label").sample(frac=0.1, random_state=0)
    train = given.drop(valid.index)
    hf.AutoModel.from_pretrained(name)  # The download and the imports are not timed.
    torch.optim.AdamW([torch.zeros(1)])
    rivals, times, found = {OURS: ours, "Trainer": trainer}, {}, {}
    for rival in random.sample(list(rivals), 2):
        start = time.perf_counter()
        rivals[rival](name, train, valid, f"{folder}/{rival}")
        times[rival] = time.perf_counter() - start
        found[rival] = ferry.predict(ferry.tasks.Classify(f"{folder}/{rival}"), test["input"])[
            "label"
        ]
    found[REGRESSION] = regression(name, train, valid, test)

    title = f"{name}: {len(given):,} rows of {classes} classes, {default_epochs(len(train))} epochs"
    report(title, times, {"Trainer": 0.6})
    accuracies = {rival: (test["label"] == labels).mean() for rival, labels in found.items()}
    print(f"\n| | accuracy on {len(test):,} other rows | ours is at least that |\n|---|---|---|")
    for rival in (*rivals, REGRESSION):
        verdict = "met" if accuracies[OURS] >= accuracies[rival] else "MISSED"
        print(f"| {rival} | {accuracies[rival]:.1%} | {'' if rival == OURS else verdict} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--texts", type=Path, default="train.csv", help="BANKING77's file")
    parser.add_argument("--photos", type=Path, default="/usr/share/datasets/fashion-mnist")
    args = parser.parse_args()
    ferry.set_default_device("cpu")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for case in args.case:
        with tempfile.TemporaryDirectory() as folder:
            if not (source := args.photos if case == "photos" else args.texts).exists():
                print(f"\nSkipped {case}: there is no {source}. --help says where to get it.")
            elif case == "photos":
                compare(case, PHOTO_MODEL, photos(source, folder), folder)
            else:
                compare(case, TEXT_MODEL, texts(source, CASES[case][1]), folder)


if __name__ == "__main__":
    main()
