"""Classify, Embed, Rerank, Entities and Transcribe, against the libraries' own calls."""

import io

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import tiny_models as tiny
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from tiny_models import WINDOW, assert_same_rows, text

import torchferry as ferry
from torchferry import tasks
from torchferry.tasks._tokens import split_into_windows

FITTING = [text(3), text(WINDOW - 2, 1), "", text(9, 2)]
LONG = text(100, 3)
WORDS, BYTES = tiny.word_tokenizer(), tiny.byte_tokenizer()


def columns(ranked, top_k=1):
    """A pipeline's lists of labels and scores, as the columns of `Classify`."""
    picked = {
        key: [[entry[key] for entry in row[:top_k]] for row in ranked] for key in ranked[0][0]
    }
    return picked if top_k != 1 else {key: [row[0] for row in rows] for key, rows in picked.items()}


@given(
    st.lists(st.sampled_from(["a", "bc ", " ", "é", "日本", "\n"]), max_size=300),
    st.integers(8, 60),
)
def test_windows_fit_and_leave_no_character_out(pieces, room):
    # Each piece gets a number, so that a window can be found again in the text.
    whole = "".join(f"{piece}{n}" for n, piece in enumerate(pieces))
    windows = split_into_windows((whole,), BYTES, room)
    assert all(len(part.encode()) == tokens <= room for (part,), tokens in windows)
    covered = 0
    for (part,), _ in windows:
        start = whole.rindex(part, 0, covered + len(part))
        covered = max(covered, start + len(part))
    assert covered == len(whole) and (len(windows) == 1) == (len(whole.encode()) <= room)


def test_windows_overlap_and_keep_the_short_text_of_a_pair():
    windows = split_into_windows(("a b", text(1000)), WORDS, 100)
    assert all(first == "a b" and 80 < tokens <= 100 for (first, _), tokens in windows)
    assert 1050 < sum(tokens - 2 for _, tokens in windows) < 1150
    both = split_into_windows((text(150), text(150)), WORDS, 100)
    assert len(both) == 16 and all(tokens <= 100 for _, tokens in both)
    with pytest.raises(ValueError, match="1000 and 1000 tokens"):
        split_into_windows((text(1000), text(1000)), WORDS, 100)


@pytest.mark.parametrize("top_k", [1, 2, None])
@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_texts_that_fit_get_the_pipelines_labels(tmp_path, top_k, problem):
    folder = tiny.bert(tmp_path, num_labels=3, problem_type=problem)
    wanted = hf.pipeline("text-classification", folder)(FITTING, top_k=None)
    assert_same_rows(tasks.Classify(folder, top_k=top_k)(FITTING), columns(wanted, top_k))


def test_pairs_and_options(tmp_path):
    pipeline = hf.pipeline("text-classification", tiny.bert(tmp_path))
    wanted = pipeline([{"text": "a b", "text_pair": "c"}], top_k=1, function_to_apply="none")
    classify = tasks.Classify(pipeline, function_to_apply="none")
    assert_same_rows(ferry.predict(classify, (["a b"], ["c"])), columns(wanted))


def test_a_long_text_gets_the_mean_of_its_windows_or_is_cut(tmp_path):
    pipeline = hf.pipeline("text-classification", tiny.bert(tmp_path))
    windows = split_into_windows((LONG,), WORDS, WINDOW - 2)
    results = pipeline([part for (part,), _ in windows])
    second = [row["score"] if row["label"] == "LABEL_1" else 1 - row["score"] for row in results]
    mean = np.average(second, weights=[tokens for _, tokens in windows])
    classify = tasks.Classify(pipeline)
    wanted = {"label": [f"LABEL_{round(mean)}"], "score": [max(mean, 1 - mean)]}
    assert_same_rows(classify([LONG]), wanted)
    assert classify.counts == {"took several windows": 1}
    for options in ({"long": "cut"}, {"truncation": True}, {"truncation": True, "max_length": 8}):
        cut = pipeline([LONG], top_k=1, truncation=True, max_length=options.get("max_length"))
        assert_same_rows(tasks.Classify(pipeline, **options)([LONG]), columns(cut))
    assert pipeline.tokenizer.model_max_length == WINDOW


def test_the_window_is_found_if_the_tokenizer_states_none(tmp_path):
    config = hf.RobertaConfig(
        vocab_size=40, max_position_embeddings=20, pad_token_id=0, **tiny.SIZES
    )
    model = hf.RobertaForSequenceClassification(config)
    classify = tasks.Classify(
        tiny.save(tmp_path, model, tiny.word_tokenizer(model_max_length=None))
    )
    classify([text(words) for words in (17, 18, 19)])
    assert classify.counts == {"took several windows": 2}


@pytest.mark.parametrize("task", ["Classify", "Entities", "their own pipeline"])
def test_a_small_job_runs_few_more_tokens_than_the_pipeline(tmp_path, task):
    texts, tokens = [text(400), text(100), "a", "b"], []
    find = hf.pipeline("ner", tiny.tagger(tmp_path), aggregation_strategy="first", stride=4)
    model = tasks.Entities(find) if task == "Entities" else find
    if task == "Classify":  # No pipeline classifies a long text whole.
        model = tasks.Classify(tiny.bert(tmp_path))
    for network in {find.model, getattr(model, "module", find.model)}:
        embeddings = network.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].numel()))
    find(texts)
    plain = sum(tokens)
    tokens.clear()
    ferry.predict_table(model, pa.table({"text": texts}), out=tmp_path / "out.jsonl", resume=True)
    assert 502 < sum(tokens) <= 1.3 * plain


@pytest.mark.parametrize("options", [{}, {"multi_label": True, "hypothesis_template": "a {} b"}])
def test_zero_shot_texts(tmp_path, options):
    folder, labels, texts = tiny.nli(tmp_path), ["a", "b c", "d"], FITTING[::3]
    wanted = hf.pipeline("zero-shot-classification", folder)(texts, labels, **options)
    classify = tasks.Classify(folder, labels=labels, top_k=3, **options)
    assert_same_rows(
        classify(texts),
        {"label": [row["labels"] for row in wanted], "score": [row["scores"] for row in wanted]},
    )
    seen = set()
    embeddings = classify.module.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, ids: seen.update(ids[0].flatten().tolist()))
    for words in range(20, 32):  # Around the longest text that fits beside each hypothesis.
        seen.clear()
        classify(["e " * words + "z"])
        assert tiny.WORDS.index("z") in seen


@pytest.mark.parametrize("zero_shot", [False, True])
def test_pictures_in_any_form(tmp_path, zero_shot):
    photos = [tiny.photo(seed, (9 + seed, 12)) for seed in range(5)]
    if zero_shot:
        folder, labels = tiny.clip(tmp_path), ["a", "b c", "d"]
        wanted = hf.pipeline("zero-shot-image-classification", folder)(photos, labels)
    else:
        folder, labels = tiny.vit(tmp_path), None
        wanted = hf.pipeline("image-classification", folder)(photos)
    paths = [tmp_path / f"{number}.png" for number in range(5)]
    for photo, path in zip(photos, paths, strict=True):
        photo.save(path)
    classify = tasks.Classify(folder, labels=labels, top_k=2)
    rows = [photos[0], paths[1], str(paths[2]), paths[3].read_bytes(), {"path": str(paths[4])}]
    for data in (ferry.Rows(rows), ferry.read.images(paths)):
        assert_same_rows(ferry.predict(classify, data), columns(wanted, 2))


def test_a_path_counts_by_its_file_and_is_no_url(tmp_path):
    classify, path = tasks.Classify(tiny.vit(tmp_path)), tmp_path / "a.png"
    table = pa.table({"path": [str(path)]})
    for seed in range(2):
        tiny.photo(seed).save(path)
        found = ferry.predict_table(classify, table, out=tmp_path / "out.parquet", resume=True)
        assert_same_rows(found.to_arrow().to_pydict(), classify([tiny.photo(seed)]))
    with pytest.raises(FileNotFoundError):
        classify(["http://127.0.0.1:9/a.png"])


def test_sounds_are_not_padded_and_long_ones_are_averaged(tmp_path):
    folder, sounds = tiny.wav2vec2(tmp_path), [tiny.sound(seconds) for seconds in (1, 2, 50)]
    pipeline, classify = (
        hf.pipeline("audio-classification", folder),
        tasks.Classify(folder, top_k=2),
    )
    file = io.BytesIO()
    soundfile.write(file, sounds[1], 100, format="WAV", subtype="FLOAT")
    assert_same_rows(classify([sounds[0], file.getvalue()]), columns(pipeline(sounds[:2]), 2))
    found = classify(sounds[2:])
    halves = pipeline(np.split(sounds[2], 2))
    scores = [e["score"] for half in halves for e in half if e["label"] == found["label"][0][0]]
    assert found["score"][0, 0] == pytest.approx(np.mean(scores), abs=1e-5)
    with pytest.raises(TypeError, match="one channel"):
        classify([np.zeros((2, 100))])


@pytest.mark.parametrize(
    "options", [{}, {"prompt": "a b "}, {"truncate_dim": 4, "normalize_embeddings": True}]
)
def test_embed_gives_the_encoders_vectors(tmp_path, options):
    folder, texts = tiny.normalizing_encoder(tmp_path), [*FITTING[2:], LONG]
    wanted = SentenceTransformer(folder).encode(texts, **options)
    assert_same_rows(tasks.Embed(folder, long="cut", **options)(texts), wanted)
    found = tasks.Embed(folder, **options)(texts)
    assert_same_rows(found[:2], wanted[:2])
    assert found.dtype == np.float32 and np.linalg.norm(found[2]) == pytest.approx(1)


def test_each_window_gets_the_prompt_and_counts_by_its_tokens(tmp_path):
    encoder = SentenceTransformer(tiny.bert(tmp_path, hf.BertModel))
    windows = split_into_windows((LONG,), WORDS, WINDOW - 5)
    vectors = encoder.encode([f"a b c {part}" for (part,), _ in windows])
    wanted = np.average(vectors, 0, [tokens for _, tokens in windows])
    assert_same_rows(tasks.Embed(encoder, prompt="a b c ")([LONG]), [wanted])


def test_embed_takes_pictures_beside_texts(tmp_path):
    folder, path = tiny.clip(tmp_path), tmp_path / "a.png"
    tiny.photo(0).save(path)
    encoder = SentenceTransformer(folder)
    wanted = [encoder.encode(row) for row in (tiny.photo(0), "a b", tiny.photo(0))]
    assert_same_rows(tasks.Embed(folder)([str(path), "a b", tiny.photo(0)]), wanted)
    with pytest.raises(FileNotFoundError):
        tasks.Embed(folder)(["http://127.0.0.1:9/a.png"])


@pytest.mark.parametrize("name", ["a.webp", "a.jfif", "a.svg"])
def test_embed_takes_no_pictures_path_for_a_text(tmp_path, name):
    with pytest.raises(FileNotFoundError):
        tasks.Embed(tiny.clip(tmp_path))([name])


def test_rerank_takes_the_best_window(tmp_path):
    folder = tiny.bert(tmp_path, num_labels=1)
    score = CrossEncoder(folder).predict
    windows = [texts for texts, _ in split_into_windows(("a b", LONG), WORDS, WINDOW - 3)]
    wanted = {"score": [score(("c", "d e")), score(windows).max()]}
    assert_same_rows(ferry.predict(tasks.Rerank(folder), (["c", "a b"], ["d e", LONG])), wanted)
    with pytest.raises(TypeError, match="a pair of texts"):
        tasks.Rerank(folder)(["a"])


def test_entities_are_whole_words_from_all_of_a_text(tmp_path):
    folder, texts = tiny.tagger(tmp_path), [*FITTING, "ax bxx"]
    wanted = hf.pipeline("ner", folder, aggregation_strategy="first")(texts)
    *found, long = tasks.Entities(folder)([*texts, LONG])
    assert_same_rows(found, wanted)
    # Each word begins an entity, since neither label is "O".
    assert [LONG[entity["start"] : entity["end"]] for entity in long] == LONG.split()


def test_ctc_gives_the_pipelines_text_and_chunks_a_long_sound(tmp_path):
    folder, sounds = tiny.wav2vec2(tmp_path, hf.Wav2Vec2ForCTC), [tiny.sound(3), tiny.sound(70)]
    pipeline = hf.pipeline("automatic-speech-recognition", folder, return_timestamps="word")
    wanted = [pipeline(sounds[0]), pipeline(sounds[1], chunk_length_s=30)]
    found = tasks.Transcribe(folder, timestamps=True)(sounds)
    assert_same_rows(found, {key: [row[key] for row in wanted] for key in ("text", "chunks")})
    assert found["chunks"][1][-1]["timestamp"][1] > 69
    with pytest.raises(ValueError, match="Only Whisper"):
        tasks.Transcribe(folder, language="de")
