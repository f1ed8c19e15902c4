"""Other libraries' models give what their own methods give. All are tiny and random."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import soundfile
import torch
from PIL import Image
from torch.utils.data import DataLoader

import torchferry as ferry

hf = pytest.importorskip("transformers")
st = pytest.importorskip("sentence_transformers")
datasets = pytest.importorskip("datasets")
tiny_models = pytest.importorskip("tiny_models")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d", "extraordinarily"]
TEXTS = ["a b c d a", "extraordinarily", "", "b", "c d", "d c b a d c b a", "d a", "b b c"]
PAIRS = list(zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True))
FIRST, SECOND = map(list, zip(*PAIRS, strict=True))
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TINY["initializer_range"] = 1.0


def tokenizer():
    vocab = {word: number for number, word in enumerate(WORDS)}
    return hf.BertTokenizer(vocab=vocab, model_max_length=32)


def bert(cls, **config):
    torch.manual_seed(0)
    return cls(hf.BertConfig(vocab_size=len(WORDS), max_position_embeddings=32, **TINY, **config))


def text_pipeline(task, cls, **config):
    return hf.pipeline(task, model=bert(cls, **config).eval(), tokenizer=tokenizer(), device="cpu")


def saved(model, factory):
    folder = factory.mktemp("model")
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return st.SentenceTransformer(saved(bert(hf.BertModel), tmp_path_factory), device="cpu")


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    model = bert(hf.BertForSequenceClassification, num_labels=1)
    return st.CrossEncoder(saved(model, tmp_path_factory), device="cpu")


@pytest.fixture
def classifier():
    return text_pipeline("text-classification", hf.BertForSequenceClassification)


@pytest.fixture
def viewer():
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **TINY))
    processor = hf.ViTImageProcessorPil(size={"height": 8, "width": 8})
    return hf.pipeline(
        "image-classification", model=model.eval(), image_processor=processor, device="cpu"
    )


@pytest.fixture
def listener():
    sizes = {"conv_dim": [4], "conv_stride": [5], "conv_kernel": [10]}
    config = hf.Wav2Vec2Config(**sizes, num_conv_pos_embedding_groups=1, **TINY)
    config.initializer_range = 0.3
    model, extractor = hf.Wav2Vec2ForSequenceClassification(config), hf.Wav2Vec2FeatureExtractor()
    return hf.pipeline(
        "audio-classification", model=model.eval(), feature_extractor=extractor, device="cpu"
    )


def assert_close(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        assert type(found) is list
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, str | None):
        assert found == expected
    else:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def batches_seen(module):
    shapes = []
    module.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: shapes.append(tuple(inputs[0].shape))
    )
    return shapes


TEXT_FORMS = {
    "list": list,
    "array": np.array,
    "pandas": lambda texts: pd.Series(texts, index=range(len(texts), 0, -1)),
    "categories": lambda texts: pd.Series(texts, dtype="category"),
    "polars": pl.Series,
    "arrow": lambda texts: pa.chunked_array([texts[:3], texts[3:]]),
    "frame": lambda texts: pd.DataFrame({"body": texts}),
    "tuple": lambda texts: (texts,),
    "rows": ferry.Rows,
    "stream of rows": lambda texts: ferry.Rows(iter(texts)),
    "stream of pieces": lambda texts: iter([texts[:1], [], texts[1:]]),
    "loader": lambda texts: DataLoader(texts, batch_size=3),
    "dataset": lambda texts: datasets.Dataset.from_dict({"body": texts}),
    "dataset column": lambda texts: datasets.Dataset.from_dict({"body": texts})["body"],
}
PAIR_FORMS = {
    "tuples": lambda: PAIRS,
    "lists": lambda: list(map(list, PAIRS)),
    "array": lambda: np.array(PAIRS),
    "rows": lambda: ferry.Rows(PAIRS),
    "columns": lambda: (FIRST, pa.chunked_array([SECOND])),
    "dict": lambda: {"query": FIRST, "passage": SECOND},
    "dicts": lambda: [{"text": a, "text_pair": b} for a, b in PAIRS],
    "frame": lambda: pl.DataFrame({"query": FIRST, "passage": SECOND}),
    "series": lambda: pa.array(map(list, PAIRS)),
    "stream of two at a time": lambda: (PAIRS[at : at + 2] for at in range(0, 8, 2)),
    "stream of three at a time": lambda: (PAIRS[at : at + 3] for at in range(0, 8, 3)),
    "loader": lambda: DataLoader(PAIRS, batch_size=2),
    "batches": lambda: ferry.Batches(ferry.Rows(PAIRS), 2),
    "loader of lists": lambda: DataLoader(PAIRS, batch_size=2, collate_fn=list),
    "dataset": lambda: datasets.Dataset.from_dict({"query": FIRST, "passage": SECOND}),
}


@pytest.mark.parametrize("form", TEXT_FORMS.values(), ids=TEXT_FORMS)
def test_text_in_any_form(encoder, classifier, form):
    assert_close(ferry.predict(encoder, form(TEXTS)), encoder.encode(TEXTS))
    assert_close(ferry.predict(classifier, form(TEXTS)), classifier(TEXTS))


@pytest.mark.parametrize("form", PAIR_FORMS.values(), ids=PAIR_FORMS)
def test_pairs_in_any_form(ranker, classifier, form):
    assert_close(ferry.predict(ranker, form()), ranker.predict(PAIRS))
    expected = classifier([{"text": a, "text_pair": b} for a, b in PAIRS])
    assert_close(ferry.predict(classifier, form()), expected)


@pytest.mark.parametrize("rows", [1, 2, 8])
@pytest.mark.parametrize("batch_size", [None, 1, 2])
@pytest.mark.parametrize(
    ("task", "cls", "options"),
    [
        ("text-classification", "BertForSequenceClassification", {"top_k": None}),
        ("ner", "BertForTokenClassification", {"aggregation_strategy": "simple"}),
        ("fill-mask", "BertForMaskedLM", {"top_k": 1}),
        ("feature-extraction", "BertModel", {}),
        ("zero-shot-classification", "BertForSequenceClassification", {"candidate_labels": "a,b"}),
    ],
)
def test_each_row_keeps_its_own_result(task, cls, options, rows, batch_size):
    pipe = partial(text_pipeline(task, getattr(hf, cls)), **options)
    texts = [f"{text} [MASK]" for text in TEXTS]
    assert_close(ferry.predict(pipe, texts[:rows], batch_size=batch_size), pipe(texts)[:rows])


def test_a_batch_in_which_nothing_is_found_is_still_rows():
    finder = text_pipeline("ner", hf.BertForTokenClassification)
    nothing = partial(finder, ignore_labels=list(finder.model.config.label2id))
    assert ferry.predict(nothing, ["a", "b c", "d"]) == [[], [], []]


def test_keywords_reach_the_method(encoder, ranker, classifier):
    for options in ({"prompt": "a b ", "truncate_dim": 4}, {"output_value": "token_embeddings"}):
        method = partial(encoder.encode, **options)
        assert_close(ferry.predict(method, TEXTS), method(TEXTS))
    method = partial(ranker.predict, activation_fn=torch.tanh)
    assert_close(ferry.predict(method, PAIRS), method(PAIRS))
    method, texts = partial(classifier, truncation=True), ["a b " * 99, *TEXTS]
    assert_close(ferry.predict(method, texts), method(texts))


def test_a_shared_field_is_still_a_keyword(encoder):
    found = ferry.predict(encoder.encode, {"inputs": TEXTS, "prompt": "a "})
    assert_close(found, encoder.encode(TEXTS, prompt="a "))


def test_features_of_one_length_are_still_an_array():
    pipe = text_pipeline("feature-extraction", hf.BertModel)
    pipe = partial(pipe, tokenize_kwargs={"padding": "max_length"})
    assert_close(ferry.predict(pipe, TEXTS), np.array(pipe(TEXTS)))


def test_tensors_go_to_forward(encoder):
    features = dict(encoder.tokenizer(TEXTS, padding=True, return_tensors="pt"))
    rows = [(row,) for row in ferry.unbatch(features)]
    for data in [(features,), {"input": features}, ferry.Rows(rows), DataLoader(rows, 3)]:
        assert_close(ferry.predict(encoder, data)["sentence_embedding"], encoder.encode(TEXTS))


@pytest.mark.parametrize("form", [list, ferry.Rows, pa.array])
def test_text_is_sorted_by_tokens(classifier, form):
    seen = batches_seen(classifier.model)
    ferry.predict(classifier, form(["extraordinarily", "a b c d a b c d"] * 20))
    assert seen[-2:] == [(20, 10), (20, 3)]


@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_are_not_padded_where_that_changes_them(side):
    config = hf.GPT2Config(vocab_size=len(WORDS), n_embd=8, n_layer=1, n_head=1)
    for task, cls, options in [
        ("text-generation", hf.GPT2LMHeadModel, {"do_sample": False, "max_new_tokens": 2}),
        ("text-classification", hf.GPT2ForSequenceClassification, {}),
    ]:
        pipe = hf.pipeline(task, model=cls(config).eval(), tokenizer=tokenizer(), device="cpu")
        pipe.tokenizer.padding_side, seen = side, batches_seen(pipe.model)
        found = ferry.predict(partial(pipe, **options), TEXTS[:4], batch_size=4)
        assert_close(found, pipe(TEXTS[:4], **options))
        assert {rows for rows, _ in seen} == {1}


def test_a_batch_size_among_the_keywords_holds(classifier):
    seen = batches_seen(classifier.model)
    ferry.predict(partial(classifier, batch_size=3), ["a"] * 9)
    assert max(rows for rows, _ in seen) == 3


def test_labels_pass_by(ranker, classifier):
    ids = list(range(8))
    for model, rows, own in [(ranker, PAIRS, ranker.predict), (classifier, TEXTS, classifier)]:
        zipped = list(zip(rows, ids, strict=True))
        mapping = {"inputs": rows, "labels": ids}
        for data in [(rows, ids), zipped, ferry.Rows(iter(zipped)), mapping, DataLoader(zipped, 2)]:
            output, labels = ferry.predict(model, data, has_label=True)
            assert_close(output, own(rows))
            assert labels.tolist() == ids
    with pytest.raises(TypeError, match="has_label needs"):
        ferry.predict(classifier, TEXTS, has_label=True)


def test_no_rows(encoder, ranker, classifier):
    assert ferry.predict(encoder, []).shape == (0, 8)
    assert ferry.predict(ranker, ([], [])).shape == (0,)
    assert ferry.predict(classifier, pa.array([], pa.string())) == []


def test_rows_that_would_be_misread_are_refused(encoder, ranker, classifier):
    for missing in (["a", None, "b"], pd.Series(["a", None, "b"]), pa.array(["a", None, "b"])):
        with pytest.raises(ValueError, match="missing value"):
            ferry.predict(encoder, missing)
    with pytest.raises(TypeError, match="scores pairs"):
        ferry.predict(ranker, ["a", "b"])
    with pytest.raises(TypeError, match="a text or a pair"):
        ferry.predict(classifier, {"title": TEXTS, "text": TEXTS})


def test_the_other_entry_points(encoder, ranker, classifier):
    parts = ferry.predict_iter(classifier, TEXTS, batch_size=3)
    assert_close([row for part in parts for row in part], classifier(TEXTS))
    assert_close(ferry.predict(encoder, TEXTS * 9, threads=2), encoder.encode(TEXTS * 9))
    score = pickle.loads(pickle.dumps(ferry.Predictor(ranker)))
    for rows in (8, 1, 3):
        assert_close(score(FIRST[:rows], SECOND[:rows]), ranker.predict(PAIRS[:rows]))


def test_a_path_that_a_pipeline_opens_counts_by_the_files_bytes(tmp_path):
    classify = hf.pipeline("image-classification", tiny_models.vit(tmp_path / "vit"), device="cpu")
    paths = [str(tmp_path / f"{number}.png") for number in range(5)]
    for number, path in enumerate(paths):
        tiny_models.photo(number).save(path)
    run = partial(ferry.predict_table, classify, paths, out=tmp_path / "out.parquet", resume=True)
    before = run().to_arrow()["output"].to_pylist()
    tiny_models.photo(9).save(paths[2])
    after = run().to_arrow()["output"].to_pylist()
    assert [row for row in range(5) if before[row] != after[row]] == [2]


def test_a_resume_knows_the_keywords(classifier, tmp_path):
    texts = [*TEXTS * 20, "a", None, "a"]
    run = partial(ferry.predict, batch_size=40, out=tmp_path / "out", resume=True)
    with pytest.raises(ValueError, match="missing value"):
        run(classifier, texts)
    texts[-2] = "d d d"
    with pytest.raises(ValueError, match="change in the option function_to_apply"):
        run(partial(classifier, function_to_apply="none"), texts)
    assert_close(list(run(partial(classifier, batch_size=3), texts)), classifier(texts))


def test_nothing_of_the_callers_changes(encoder, classifier, caplog, capsys):
    caplog.set_level("INFO", "sentence_transformers")  # At which it shows a bar by default.
    state = torch.get_rng_state()
    ferry.predict(encoder.train(), TEXTS)
    ferry.predict(classifier, TEXTS)
    assert encoder.training
    assert torch.equal(torch.get_rng_state(), state)
    assert "Batches" not in capsys.readouterr().err


def test_a_pipeline_follows_its_model_to_the_device(classifier):
    ferry.predict_iter(classifier, TEXTS, device="meta")
    assert classifier.device == classifier.model.device == torch.device("meta")


def test_images(viewer, tmp_path):
    pixels = [torch.randint(256, (3, 3, 3 + n), dtype=torch.uint8) for n in range(5)]
    images = [Image.fromarray(row.permute(1, 2, 0).numpy()) for row in pixels]
    for number, image in enumerate(images):
        (tmp_path / str(number)).mkdir()
        image.save(tmp_path / f"{number}/a.png")
    for data in (images, ferry.read.images(tmp_path), [{"image": image} for image in images]):
        assert_close(ferry.predict(viewer, data), viewer(images))
    stored = [{"bytes": path.read_bytes(), "path": None} for path in sorted(tmp_path.glob("*/*"))]
    assert_close(ferry.predict(viewer, pa.array(stored)), viewer(images))
    labelled = ferry.read.images(tmp_path, labels=True)
    assert_close(ferry.predict(viewer, labelled, has_label=True)[0], viewer(images))
    with pytest.raises(TypeError, match="Drop transform="):
        ferry.predict(viewer, ferry.read.images(tmp_path, transform=lambda _: torch.ones(3, 3, 3)))


def test_sound(listener, tmp_path):
    waves = [torch.randn(100 * n).numpy() for n in range(1, 5)]
    dicts = [{"raw": wave, "sampling_rate": 16000} for wave in waves]
    for number, wave in enumerate(waves):
        soundfile.write(tmp_path / f"{number}.wav", wave, 16000, "FLOAT")
    stored = pa.array(path.read_bytes() for path in sorted(tmp_path.glob("*.wav")))
    for data in (waves, dicts, ferry.read.audio(tmp_path), pa.array(waves), stored):
        assert_close(ferry.predict(listener, data), listener(waves))
    with pytest.raises(ValueError, match="sample_rate=16000"):
        ferry.predict(listener, ferry.read.audio(tmp_path, sample_rate=8000))
