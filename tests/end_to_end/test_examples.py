"""Run each example at a small size, and check what it computes against another source."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import soundfile
import torch
from example_inputs import IDS, MODEL, TEXTS, write_inputs
from sklearn.datasets import load_wine
from transformers import pipeline

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run an example in an empty folder, on the CPU, and return its variables."""
    import torchferry as ferry

    def run_example(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Small models gain little from more, and stall on a busy machine.
    ferry.set_default_device("cpu")
    yield run_example
    ferry.set_default_device(None)
    torch.set_num_threads(threads)
    assert set(os.listdir(tmp_path)) <= {"runs"}


@pytest.fixture
def run_on_files(run):
    """Run an example that writes a table, on a tiny model and files of which one row is bad."""

    def run_example(name):
        flags = write_inputs(name)
        with pytest.warns(RuntimeWarning, match=r"1 of \d rows failed"):
            run(name, *flags)

    return run_example


def without_failed_row(table, row, message):
    """Check that only this row has an error, and that it has no results."""
    assert table["error"].dropna().index.tolist() == [row]
    assert message in table["error"][row]
    assert table.iloc[row, 1:-1].isna().all()
    return table.drop(row)


def test_the_docs_list_every_example():
    listed = re.findall(r"\| `(\w+\.py)", (ROOT / "docs" / "examples.md").read_text("utf-8"))
    assert set(listed) == {path.name for path in EXAMPLES.glob("*.py")}


def test_digits(run, capsys):
    with pytest.warns(RuntimeWarning, match="1 of 360 rows failed"):
        run("digits.py", "--timed-rows=10", "--epochs=1")  # Nothing of this may outlast the next.
        capsys.readouterr()
        found = run("digits.py", "--timed-rows=1000")
    printed = capsys.readouterr().out

    with torch.no_grad():
        logits = found["model"].eval()(torch.from_numpy(found["x_test"]))
    accuracy = (logits.argmax(1).numpy() == found["y_test"]).mean()
    assert accuracy >= 0.95
    assert f"{accuracy:.1%}" in printed
    assert len(re.findall(r"[\d,]+ rows/s", printed)) == 2

    losses = [epoch["valid_loss"] for epoch in found["state"].history]
    assert len(losses) == np.argmin(losses) + 1 + 10 < 100
    assert sorted(os.listdir("runs")) == ["digit_scans", "digits.csv", "digits.png"]
    assert plt.imread("runs/digits.png").std() > 0.1
    *cells, curves = found["figure"].axes
    assert [int(cell.get_title()[0]) for cell in cells] == logits.argmax(1)[:18].tolist()
    assert curves.lines[1].get_ydata().tolist() == losses

    table = pd.read_csv("runs/digits.csv")
    assert table["path"].tolist() == sorted(map(str, Path("runs/digit_scans").iterdir()))
    scans = np.stack([plt.imread(path).ravel() for path in table["path"].drop(2)])
    np.testing.assert_allclose(scans, np.delete(found["x_test"], 2, 0), atol=1 / 255)
    with torch.no_grad():
        confidence, digits = found["model"](torch.from_numpy(scans)).softmax(1).max(1)
    good = without_failed_row(table, 2, "cannot be read as an image")
    assert good["digit"].tolist() == digits.tolist()
    np.testing.assert_allclose(good["confidence"], confidence, atol=1e-5)
    assert printed.splitlines()[-6:] == Path("runs/digits.csv").read_text().splitlines()[:6]


def test_semi_supervised_training_gains_from_the_unlabelled_digits(run):
    found = run("semi_supervised.py", "--epochs=200")
    without = run("semi_supervised.py", "--epochs=200", "--weight=0")

    last = found["state"].history[-1]
    assert list(last) == ["loss", "supervised", "consistency"]
    assert last["loss"] == pytest.approx(last["supervised"] + 5 * last["consistency"])
    assert found["accuracy"] > without["accuracy"] > 0.8


def test_a_gan_that_is_stopped_and_rerun_has_the_same_weights(run):
    command = [sys.executable, EXAMPLES / "gan.py", "--steps=1000000"]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=env) as job:
        try:
            while job.poll() is None and not list(Path("runs/gan").glob("[!.]*.pt")):
                time.sleep(0.02)
        finally:
            job.terminate()
    assert job.returncode == -signal.SIGTERM
    saved = max(torch.load(path)["steps_done"] for path in Path("runs/gan").glob("*.pt"))

    steps = f"--steps={saved + 40}"
    # A run that is already past its total does nothing, which shows that it is not a fresh start.
    assert run("gan.py", "--steps=1")["state"].steps_done == saved
    resumed, whole = run("gan.py", steps), run("gan.py", steps, "--folder=runs/whole")

    def weights(found):
        return [m.state_dict() for m in (found["generator"], found["critic"], found["ema"].module)]

    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    np.testing.assert_array_equal(resumed["samples"], whole["samples"])
    latest, _, averaged = weights(whole)
    assert not any(torch.equal(latest[name], averaged[name]) for name in latest)


def test_lora_saves_the_best_adapter_and_resumes(run):
    from peft import AutoPeftModelForCausalLM

    flags = [*write_inputs("lora.py"), "--texts=40", "--max-length=8"]
    run("lora.py", *flags, "--epochs=1")
    found = run("lora.py", *flags, "--epochs=2")
    whole = run("lora.py", *flags, "--epochs=2", "--out=runs/whole")
    assert found["state"].history == whole["state"].history

    model = AutoPeftModelForCausalLM.from_pretrained("runs/lora/adapter")
    batch = found["tokenize"](found["valid"])
    with torch.no_grad():
        loss = model(**batch).loss.item()
        with model.disable_adapter():
            assert loss < model(**batch).loss.item()
    assert loss == pytest.approx(min(row["valid_loss"] for row in found["state"].history))
    size = Path(MODEL, "model.safetensors").stat().st_size
    assert all(path.stat().st_size < size / 20 for path in Path("runs/lora").glob("*.pt"))


def test_embeddings_equal_those_of_sentence_transformers(run):
    from sentence_transformers import SentenceTransformer

    texts = [*topics["types"].split("\n\n")[:40], "", "naïve 渡し船 ⛴", topics["types"]]
    Path("runs").mkdir()
    pl.DataFrame({"id": range(len(texts)), "body": texts}).write_parquet("runs/texts.parquet")
    found = run("embed_parquet.py", "runs/texts.parquet", "--column=body", "--read-rows=21")

    expected = SentenceTransformer(found["MODEL"], device="cpu").encode(texts, batch_size=4)
    np.testing.assert_allclose(np.load("runs/embeddings.npy"), expected, atol=1e-5)


def test_embedding_makes_its_own_texts_when_given_none(run, monkeypatch):
    monkeypatch.setattr("pydoc_data.topics.topics", {"a": "One.\n\nTwo.", "b": "One."})
    one, two, again = run("embed_parquet.py")["embeddings"]
    assert one @ again == pytest.approx(1, abs=1e-5)
    assert one @ two < 0.99


@pytest.mark.parametrize("flags", [[], ["--batch-size=3", "It rained.", "", "We sail to Oslo."]])
def test_ner_equals_the_transformers_pipeline(run, capsys, flags):
    found = run("ner.py", *flags)
    model, tokenizer, result = found["model"], found["tokenizer"], found["result"]
    tagger = pipeline("ner", model=model, tokenizer=tokenizer, ignore_labels=[], device="cpu")
    for text, ids, tags in zip(found["args"].texts, result["ids"], result["tags"], strict=True):
        expected = tagger(text)
        assert tokenizer.convert_ids_to_tokens(ids) == [token["word"] for token in expected]
        assert [model.config.id2label[tag] for tag in tags] == [t["entity"] for t in expected]
    assert ("Oslo/B-LOC" if flags else "Paris/B-LOC") in capsys.readouterr().out


def test_detection_gives_each_scene_its_own_digits(run):
    found = run("detection.py", "--epochs=5")

    right, total, counts = 0, 0, set()
    for row, classes, shifts in zip(found["detections"], *found["truth"], strict=True):
        assert row["boxes"].shape == (len(row["labels"]), 4) == (len(row["scores"]), 4)
        counts.add(len(row["labels"]))
        for y, x in np.argwhere(classes != 10):
            left, top = shifts[y, x] + (12 * x, 12 * y)
            is_near = (abs(row["boxes"] - (left, top, left + 8, top + 8)) < 2).all(1)
            right += row["labels"][is_near].tolist() == [classes[y, x]]
            total += 1
    assert right / total > 0.7
    assert {0, 1, 2, 3} <= counts


def test_scores_keep_their_ids(run):
    found = run("score_frame.py")

    scores, wine = pl.read_parquet("runs/scores.parquet"), load_wine()
    assert scores["id"].to_list() == found["new"]["id"].to_list()
    rows = [int(name.removeprefix("wine-")) for name in scores["id"]]
    with torch.no_grad():
        chances = found["model"].eval()(torch.from_numpy(wine.data[rows]).float()).softmax(1)
    np.testing.assert_allclose(scores["confidence"], chances.amax(1), atol=1e-5)
    assert (scores["cultivar"].to_numpy() == wine.target[rows]).mean() > 0.9


def test_training_from_a_folder(run, capsys):
    found = run("train_folder.py", "--epochs=8", "--digits=600")

    paths = sorted(Path("runs/digit_images/valid").glob("*/*.png"))
    grey = torch.from_numpy(np.stack([plt.imread(path) for path in paths]))[:, None]
    images = torch.nn.functional.interpolate(grey, 16, mode="bilinear").expand(-1, 3, -1, -1)
    with torch.no_grad():
        guesses = found["model"](images).argmax(1).numpy()
    accuracy = (guesses == [int(path.parent.name) for path in paths]).mean()
    assert len(paths) == 120 and accuracy > 0.9
    printed = re.search(r"([\d.]+)%$", capsys.readouterr().out)
    assert float(printed[1]) / 100 == pytest.approx(accuracy, abs=0.02)


def test_photo_labels_equal_the_pipelines(run_on_files):
    run_on_files("label_photos.py")

    table = pd.read_csv("runs/labels.csv")
    assert table["path"].tolist() == sorted(map(str, Path("runs/photos").iterdir()))
    good = without_failed_row(table, 1, "cannot be read as an image")
    classify = pipeline("image-classification", MODEL, device="cpu")
    expected = pd.DataFrame(best for best, *_ in classify(good["path"].tolist()))
    assert good["label"].tolist() == expected["label"].tolist()
    np.testing.assert_allclose(good["score"], expected["score"], atol=1e-4)
    assert good["label"].nunique() > 1


def test_sentiment_equals_the_pipelines(run_on_files):
    run_on_files("review_sentiment.py")

    table = pd.read_parquet("runs/sentiment.parquet")
    assert table["id"].tolist() == IDS
    good = without_failed_row(table, TEXTS.index(None), "is missing")
    classify = pipeline("sentiment-analysis", MODEL, device="cpu")
    texts = list(filter(None, TEXTS))
    expected = pd.DataFrame(classify(texts, truncation=True))
    fits = [len(classify.tokenizer.tokenize(text, verbose=False)) <= 30 for text in texts]
    assert good["label"][fits].tolist() == expected["label"][fits].tolist()
    assert np.isclose(good["score"], expected["score"], rtol=0, atol=1e-5).tolist() == fits
    assert good["score"].nunique() == len(good)


def test_entities_equal_the_pipelines(run_on_files):
    run_on_files("find_entities.py")

    table = pd.read_json("runs/entities.jsonl", lines=True, dtype=False)
    assert table["id"].tolist() == IDS
    good = without_failed_row(table, TEXTS.index(None), "is missing")
    find = pipeline("ner", MODEL, aggregation_strategy="first", stride=4, device="cpu")
    for entities, text in zip(good["output"], filter(None, TEXTS), strict=True):
        assert entities == [pytest.approx(entity, abs=1e-4) for entity in find(text)]
    # Some lie beyond the 32 tokens that the model takes at once.
    assert max(entity["end"] for entities in good["output"] for entity in entities) > 150


def test_transcripts_equal_the_pipelines(run_on_files):
    run_on_files("transcribe.py")

    table = pd.read_csv("runs/transcripts.csv")
    assert table["path"].tolist() == sorted(map(str, Path("runs/recordings").iterdir()))
    good = without_failed_row(table, 0, "cannot be read as sound")
    transcribe = pipeline("automatic-speech-recognition", MODEL, device="cpu")
    waves = [soundfile.read(path, dtype="float32")[0] for path in good["path"]]
    assert good["text"].tolist() == [transcribe(wave)["text"] for wave in waves]
    assert good["text"].nunique() == 3


@pytest.mark.slow
def test_search_documents(run):
    Path("runs/docs").mkdir(parents=True)
    Path("runs/docs/bread.md").write_text("Knead the dough, and let it rise for an hour.")
    Path("runs/docs/ferry.html").write_text("<p>The boat leaves the harbour at noon.")
    for question, name in [("How do I bake?", "bread.md"), ("When do we sail?", "ferry.html")]:
        found = run("search_documents.py", "runs/docs", question)
        assert found["best"][0]["path"] == f"runs/docs/{name}"
