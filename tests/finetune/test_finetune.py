"""`finetune` and `torchferry train`, on tiny models."""

import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import torchferry as ferry
from torchferry._cli import main
from torchferry._finetune import api, labels, network

LETTERS = {"billing": "abc", "shipping": "klm", "<b>technical": "xyz"}
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def tickets(rows=60, seed=0):
    random = np.random.default_rng(seed)
    teams = [list(LETTERS)[row % 3] for row in range(rows)]
    texts = [" ".join(random.choice([*LETTERS[team]], random.integers(4, 12))) for team in teams]
    return pd.DataFrame({"id": range(rows), "text": texts, "team": teams})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory, with a sentence encoder and a table."""
    monkeypatch.chdir(tmp_path)
    tiny_models.normalizing_encoder(tmp_path / "base")
    tickets().to_csv("tickets.csv", index=False)


def train(data="tickets.csv", model="base", **options):
    usual = {"inputs": "text", "label": "team", "out": "router", "epochs": 1}
    return ferry.finetune(model, data, **usual | options)


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_three_lines_are_the_whole_job(capsys):
    new = tickets(30, seed=1)
    new.to_csv("new.csv", index=False)
    for line in (
        "train base tickets.csv router/ --inputs text --label team",
        "predict router/ new.csv routed.csv --inputs text --keep *",
        "report routed.csv --truth team --html report.html",
    ):
        assert main(line.split()) == 0
    routed = pd.read_csv("routed.csv")
    accuracy = (routed["label"] == routed["team"]).mean()
    assert accuracy > 0.6 and f"Accuracy {accuracy:.1%}" in capsys.readouterr().out
    assert f"Accuracy {accuracy:.1%}" in Path("report.html").read_text()
    assert not list(Path().glob("router.*")) and not list(Path("router").rglob("*.pt"))
    assert "of 6 rows" in Path("router/report.html").read_text()

    plain = hf.pipeline("text-classification", "router", device="cpu")(list(new["text"]))
    assert [row["label"] for row in plain] == list(routed["label"])
    np.testing.assert_allclose([row["score"] for row in plain], routed["score"], atol=1e-4)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_a_sentence_encoder_starts_as_a_regression_on_its_embeddings(family):
    sizes = {"vocab_size": 40, "pad_token_id": 0, "hidden_dim": 16, **tiny_models.SIZES}
    encoder = getattr(hf, f"{family}Model")(getattr(hf, f"{family}Config")(**sizes)).eval()
    tokenizer = tiny_models.word_tokenizer(model_input_names=["input_ids", "attention_mask"])
    tiny_models.save("base", encoder, tokenizer)
    data = tickets()
    train(data, lr=1e-12, valid=data)

    tokens = tokenizer(list(data["text"]), padding=True, return_tensors="pt")
    with torch.no_grad():
        summed = (encoder(**tokens)[0] * tokens["attention_mask"][..., None]).sum(1)
        found = hf.AutoModelForSequenceClassification.from_pretrained("router")(**tokens).logits
    vectors = torch.nn.functional.normalize(summed).numpy()
    vectors /= np.linalg.norm(vectors - vectors.mean(0), axis=1).mean()
    wanted = LogisticRegression(C=10).fit(vectors, data["team"]).predict_proba(vectors)
    np.testing.assert_allclose(found.softmax(1), wanted, atol=0.04)


def test_a_decoder_without_a_padding_token_learns():
    decoder = tiny_models.language_model("gpt2")
    decoder.tokenizer.pad_token = decoder.model.config.pad_token_id = None
    tiny_models.save("gpt", decoder.model, decoder.tokenizer)
    new = tickets(30, seed=1)
    found = ferry.predict(train(tickets(150), "gpt", epochs=3, lr=3e-3), new["text"])
    assert (found["label"] == new["team"]).mean() > 0.6


def test_a_pair_is_read_as_a_pair():
    data = tickets().assign(subject="q")[["subject", "text", "team"]].sample(frac=1, random_state=0)
    task = train(data, inputs=None)  # The shuffled index is no input.
    found = ferry.predict(task, (data["subject"], data["text"]))
    assert (found["label"] == data["team"]).mean() > 0.6


def test_a_long_text_trains_on_the_windows_that_classify_reads():
    task, text = train(), tiny_models.text(100)
    seen = []
    task.module.register_forward_pre_hook(
        lambda _, args, batch: seen.extend(batch["input_ids"].tolist()), with_kwargs=True
    )
    task([text])
    rows, numbers = network.Network("base", ["a", "b"], False).data(
        [labels.Example(0, (text,), "", "b")], {}
    )
    assert [row["input_ids"] for row in rows] == [[n for n in row if n] for row in seen]
    assert numbers.tolist() == [1] * len(seen) and len(seen) > 3


def test_documents_in_subfolders():
    for number, text, team in tickets(12).itertuples(index=False):
        Path("mail", team).mkdir(parents=True, exist_ok=True)
        Path("mail", team, f"{number}.txt").write_text(text)
    assert main(["train", "base", "mail", "router", "--epochs", "1"]) == 0
    assert hf.AutoConfig.from_pretrained("router").label2id.keys() == LETTERS.keys()


def colours(folder, count=8):
    for channel, name in enumerate(["red", "green", "blue"]):
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            pixels = np.array(tiny_models.photo([channel, number, count])) // 4
            pixels[..., channel] += 180
            Image.fromarray(pixels).save(f"{folder}/{name}/{number}.png")
    return sorted(map(str, Path(folder).rglob("*.png")))


def resnet(folder):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 16})
    return tiny_models.save(folder, hf.ResNetForImageClassification(config), processor)


@pytest.mark.parametrize("make", [tiny_models.vit, resnet])
def test_photos_in_subfolders(make):
    colours("photos")
    new = colours("new", 3)
    assert main(["train", make("vision"), "photos", "sorter", "--valid", "new"]) == 0
    found = ferry.predict(ferry.tasks.Classify("sorter"), new)["label"]
    assert found == [Path(path).parent.name for path in new]
    plain = hf.pipeline("image-classification", "sorter", device="cpu")(new)
    assert found == [row[0]["label"] for row in plain]


def test_a_damaged_photo_is_named(capsys):
    Path(colours("photos")[3]).write_bytes(b"No image.")
    assert main(["train", tiny_models.vit("vision"), "photos", "sorter"]) == 1
    error = capsys.readouterr().err
    assert "photos/blue/3.png" in error and "--max-errors" not in error


def test_photos_and_class_numbers_in_a_hugging_face_dataset():
    paths = colours("photos")
    names = datasets.ClassLabel(names=["blue", "green", "red"])
    rows = {"image": [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]}
    rows["label"] = [names.str2int(Path(path).parent.name) for path in paths]
    features = datasets.Features({"image": datasets.Image(), "label": names})
    data = datasets.Dataset.from_dict(rows, features)
    task = ferry.finetune(tiny_models.vit("vision"), data, out="sorter", epochs=1)
    assert task([Image.open(io.BytesIO(rows["image"][0]["bytes"]))])["label"] == ["blue"]


def test_the_best_epoch_is_kept_and_a_run_that_gets_worse_stops(monkeypatch):
    states = []
    monkeypatch.setattr(api, "fit", lambda *a, **k: states.append(ferry.fit(*a, **k)))
    wrong = tickets(12, seed=1).assign(team=lambda rows: np.roll(rows["team"], 1))
    task = train(valid=wrong, epochs=30, lr=3e-3)
    errors = [epoch["valid_brier"] for epoch in states[0].history]
    assert len(errors) < 30 and errors[-1] > min(errors) + 0.01
    found = ferry.tasks.Classify(task.owner, top_k=None)(list(wrong["text"]))
    is_true = np.array(found["label"]) == np.array(wrong["team"])[:, None]
    assert ((found["score"] - is_true) ** 2).sum(1).mean() == pytest.approx(min(errors), abs=1e-3)


def test_rows_without_a_label_or_a_text_are_counted(capsys):
    data = tickets().assign(team=[1.0, 2.0, 10.0] * 20)
    data.loc[:1, "team"] = np.nan
    data.loc[2, "text"] = None
    before = torch.get_rng_state()
    assert train(data).module.config.id2label == {0: "1", 1: "2", 2: "10"}
    assert "51 rows of 3 classes, and validating on 6. Left out 3 rows" in capsys.readouterr().err
    assert torch.equal(before, torch.get_rng_state())


def relabelled(*names):
    return tickets().assign(team=lambda rows: [*names, *rows["team"][len(names) :]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": tickets().assign(team="billing")}, r"two classes.*\['billing'\]"),
        ({"data": relabelled("legal")}, "Validation would have no row .*'legal'"),
        ({"valid": tickets(2)}, "Validation would have no row .*'<b>technical'"),
        ({"valid": relabelled("legal")}, "Training would have no row .*'legal'"),
        ({"data": relabelled("Billing")}, "'Billing' and 'billing' differ only in case"),
        ({"data": relabelled("billing ")}, "'billing' and 'billing ' differ only"),
        ({"data": tickets().assign(team=np.arange(60) / 8)}, "'team' holds measurements.*0.125"),
        ({"label": "id"}, "'0', '1'.*Are these numbers measurements"),
        ({"label": "tame"}, r"no column 'tame'.*\['id', 'text', 'team'\]"),
        ({"inputs": ["text", "team"]}, "other than the label"),
        ({"inputs": None}, r"takes text, not \(0, "),
        ({"valid": 10}, "fraction"),
        ({"lr": float("nan")}, "lr must be"),
    ],
)
def test_bad_labels_and_options_are_named_before_any_work(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(**options)
    assert not list(Path().glob("router*"))


def test_a_model_that_would_learn_nothing_is_refused():
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(ValueError, match=r"lacks bert\.encoder\.layer\.2"):
        train()
    tiny_models.save("bare", hf.BertModel(hf.BertConfig(vocab_size=40, **tiny_models.SIZES)))
    with pytest.raises(ValueError, match="no tokenizer"):
        train(model="bare")


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from("abc")), max_size=60),
    st.floats(0.01, 0.99),
    st.integers(0, 2**64 - 1),
)
def test_the_split_is_by_class_and_keeps_equal_inputs_together(rows, share, seed):
    examples = [labels.Example(0, None, f"{name}{n}", name) for n, name in rows]
    kept, held_out = labels.split(examples, share, seed)
    assert sorted(kept + held_out) == sorted(examples) and not {*kept} & {*held_out}
    assert {*labels.split(examples[::-1], share, seed)[1]} == {*held_out}
    for name in "abc":
        total, held = (len({e for e in side if e.label == name}) for side in (examples, held_out))
        assert abs(held - share * total) <= 1 and (total < 2 or 0 < held < total)


def test_another_runs_model_is_replaced_only_when_asked(capsys):
    train()
    before = contents("router")
    train()
    assert "up to date" in capsys.readouterr().err
    other = tiny_models.bert("other", hf.BertModel)
    changes = {"the rows": {"data": tickets(61)}, "lr": {"lr": 1}, "the model": {"model": other}}
    for name, change in changes.items():
        with pytest.raises(FileExistsError, match=f"change in: {name}.*overwrite"):
            train(**change)
    assert contents("router") == before
    train(lr=0.01, overwrite=True)
    assert contents("router").keys() == before.keys() and contents("router") != before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("out", ["base", ".", "tickets.csv", "router", "next"])
def test_what_training_did_not_write_is_never_replaced(out, overwrite):
    if out == "router":
        train()
    for notes in (Path("router/notes.txt"), Path("next.partial/notes.txt")):
        notes.parent.mkdir(exist_ok=True)
        notes.write_text("Mine.")
    before = contents(".")
    with pytest.raises(FileExistsError, match=r"Training (did not write|cannot replace)"):
        train(out=out, overwrite=overwrite)
    assert contents(".") == before


def test_a_replacement_that_fails_at_the_end_leaves_the_old_model_and_goes_on(monkeypatch, capsys):
    train()
    before = contents("router")
    wrong = tickets(12, seed=1).assign(team=lambda rows: np.roll(rows["team"], 1))
    options = {"valid": wrong, "epochs": 3, "lr": 3e-3}  # The last epoch is not the best.
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(api, "Report", lambda *_: 1 / 0)
        train(overwrite=True, **options)
    assert contents("router") == before
    train(**options)
    assert "Resuming from" in capsys.readouterr().err
    train(out="whole", **options)
    torch.testing.assert_close(weights("router"), weights("whole"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(capsys):
    tickets(300).to_csv("tickets.csv", index=False)
    line = "train base tickets.csv router --inputs text --label team --batch-size 2 --epochs 3"
    command = [sys.executable, "-m", "torchferry", *line.split()]
    # It has as many threads as this process, since their number changes the rounding.
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not list(Path().glob("router.partial/checkpoints/step-*.pt")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not Path("router").exists()
    assert main([*line.split(), "--seed", "1"]) == 1
    assert main(line.split()) == 0
    assert "Resuming from" in capsys.readouterr().err
    assert main(line.replace("router", "whole").split()) == 0
    torch.testing.assert_close(weights("router"), weights("whole"), rtol=0, atol=0)


@pytest.mark.slow
def test_two_ranks_train_the_same_model():
    config = json.loads(Path("base/config.json").read_text())
    config |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    Path("base/config.json").write_text(json.dumps(config))
    line = "train base tickets.csv spread --inputs text --label team --epochs 2 --lr 0.01"
    torchrun = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    command = [sys.executable, "-m", *f"{torchrun} -m torchferry {line}".split()]
    run = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0 and run.stderr.count("Training on") == 1, run.stderr
    texts = list(tickets(seed=1)["text"])
    alone, spread = train(epochs=2, lr=0.01)(texts), ferry.tasks.Classify("spread")(texts)
    np.testing.assert_allclose(spread["score"], alone["score"], atol=5e-3)
    assert not np.allclose(train(out="start", lr=1e-9)(texts)["score"], alone["score"], atol=0.02)
