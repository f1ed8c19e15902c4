"""Generate, Choose and Extract, against `generate` and a forward pass on each row alone."""

import datetime
import functools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny_models as tiny
import torch
from language_references import choice_shares, greedy_answer
from tiny_models import FAMILIES, assert_same_rows

import torchferry as ferry
from torchferry import tasks

PROMPT = "Here is a long start that all prompts share. {text}?"
TEXTS = ["a", "The card is lost", "", "The card", "Où est ma carte", "The card is lost", "zzzzzz"]
PROMPTS = [PROMPT.format(text=text) for text in TEXTS]
CHOICES = ["a", "ab", "abc", "c"]
# Random models hardly ever give their end token, so many others end an answer too.
ENDS = [2, *range(3, 259, 7)]
language_model = functools.cache(tiny.language_model)


def seen_tokens(model):
    """A list that gains the input of each call of a model, and the hook that fills it."""
    seen = []
    embeddings = model.get_input_embeddings()
    return seen, embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_is_greedy_generate(family, batch_size):
    owner, options = language_model(family), {"max_new_tokens": 8, "eos_token_id": ENDS}
    found = ferry.predict(tasks.Generate(owner, PROMPT, **options), TEXTS, batch_size=batch_size)
    wanted = [greedy_answer(owner, prompt, **options) for prompt in PROMPTS]
    assert list(zip(found["output"], found["truncated"], strict=True)) == wanted


@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 3.0}, {"min_new_tokens": 5}, {"no_repeat_ngram_size": 2}],
)
def test_the_librarys_options_apply_to_each_row(options):
    owner, options = language_model(), options | {"max_new_tokens": 12, "eos_token_id": ENDS}
    wanted = [greedy_answer(owner, prompt, **options)[0] for prompt in PROMPTS]
    assert tasks.Generate(owner, PROMPT, **options)(TEXTS)["output"] == wanted


def test_padding_is_no_text_that_an_answer_could_repeat():
    owner, options = tiny.language_model(), {"no_repeat_ngram_size": 2, "max_new_tokens": 2}
    options["sequence_bias"] = [[[7], 100.0]]
    owner.model.lm_head.register_forward_hook(lambda *call: call[2] + 200 * torch.eye(259)[0])
    wanted = [greedy_answer(owner, prompt, **options)[0] for prompt in PROMPTS]
    assert tasks.Generate(owner, PROMPT, **options)(TEXTS)["output"] == wanted


def test_an_end_that_the_model_would_force_does_not_hide_a_cut():
    owner = tiny.language_model("t5")
    owner.model.generation_config.forced_eos_token_id = 2
    assert tasks.Generate(owner, max_new_tokens=4, min_new_tokens=4)(["a"])["truncated"].all()


def test_the_memory_of_a_batch_is_bounded_by_its_tokens(monkeypatch):
    owner, token_bytes = language_model(), 2 * 2 * 8 * 4  # A key and a value in each layer.
    monkeypatch.setattr("torchferry.tasks._generate._CPU_CACHE_BYTES", 500 * token_bytes)
    shapes = []
    hook = owner.model.register_forward_hook(
        lambda *call: shapes.append(call[2].cache.layers[0].keys.shape)
    )
    texts = [tiny.text(words, seed) for words in (2, 100) for seed in range(8)]
    with hook:
        ferry.predict(tasks.Generate(owner, max_new_tokens=5), texts)
    assert 400 < max(rows * tokens for rows, _, tokens, _ in shapes) <= 500
    assert max(rows for rows, *_ in shapes) == 8


def test_a_stop_string_ends_an_answer():
    owner = language_model()
    whole = tasks.Generate(owner, max_new_tokens=30)(TEXTS)["output"]
    stop = next(char for char in whole[0][3:] if char.isascii() and char.isalnum())
    found = tasks.Generate(owner, max_new_tokens=30, stop_strings=[stop])(TEXTS)
    assert found["output"] == ["".join(text.partition(stop)[:2]) for text in whole]
    assert not found["truncated"][0]


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize("family", FAMILIES)
def test_choose_is_a_forward_pass_for_each_choice(family, batch_size):
    owner = language_model(family)
    found = ferry.predict(tasks.Choose(owner, PROMPT, CHOICES), TEXTS, batch_size=batch_size)
    shares = np.array([choice_shares(owner, prompt, CHOICES) for prompt in PROMPTS])
    assert found["label"] == [CHOICES[number] for number in shares.argmax(1)]
    # The first choice is so sure that only the odds of the others tell.
    np.testing.assert_allclose(1 - found["score"], 1 - shares.max(1), rtol=1e-3, atol=1e-6)


def test_without_a_template_a_choice_follows_a_space():
    owner = language_model(template=None)
    for prompt, choices in (("{text}:", [" a", " b"]), ("{text}\n", ["a", "b"])):
        wanted = choice_shares(owner, prompt.format(text="x"), choices).max()
        assert tasks.Choose(owner, prompt, ["a", "b"])(["x"])["score"] == pytest.approx(
            wanted, 1e-4
        )


def test_many_rows_are_packed_in_several_sequences():
    choose, texts = (
        tasks.Choose(language_model(), None, CHOICES),
        [tiny.text(60, n) for n in range(40)],
    )
    seen, hook = seen_tokens(choose.module)
    with hook:
        found = choose(texts)
    assert len(seen) > 2 and max(tokens.numel() for tokens in seen) < 400
    assert_same_rows(found, ferry.predict(choose, texts, batch_size=1))


@pytest.mark.parametrize(
    "texts", [["a", "b"], ["a", "bcd"], [tiny.text(n, n) for n in range(1, 9)]]
)
@pytest.mark.parametrize("tree_size", [1, 8, 20])
def test_prompts_get_their_own_answers_however_they_are_packed(texts, tree_size, monkeypatch):
    monkeypatch.setattr("torchferry.tasks._language._CPU_TREE_TOKENS", tree_size)
    owner = language_model(template=None)
    wanted = [greedy_answer(owner, text, max_new_tokens=4)[0] for text in texts]
    assert tasks.Generate(owner, max_new_tokens=4)(texts)["output"] == wanted


@pytest.mark.parametrize("family", ["llama", "long sliding window"])
def test_the_shared_start_is_computed_once_and_ended_rows_cost_nothing(family):
    owner, start = language_model(family), "x" * 200
    texts = [letter * (1 + n % 3) for n, letter in enumerate("abcdefgh")]  # Padding costs nothing.
    own = sum(len(text + "bot:") + 2 for text in texts)  # With the template's end.
    generate = tasks.Generate(owner, start + "{text}", max_new_tokens=20, eos_token_id=ENDS)
    answers = [
        greedy_answer(owner, start + t, max_new_tokens=20, eos_token_id=ENDS, as_tokens=True)
        for t in texts
    ]
    assert len({*map(len, answers)}) > 3
    seen, hook = seen_tokens(owner.model)
    with hook:
        ferry.predict(generate, texts, batch_size=4)
        generated = sum(len(answer) - 1 for answer in answers)
        assert sum(tokens.numel() for tokens in seen) == 6 + 200 + own + generated
        seen.clear()
        ferry.predict(tasks.Choose(owner, start + "{text}", CHOICES), texts, batch_size=4)
        assert sum(tokens.numel() for tokens in seen) == 6 + 200 + own + len(texts) * 4


def test_the_shared_start_follows_the_weights():
    owner = tiny.language_model()
    choose = tasks.Choose(owner, PROMPT, CHOICES[::3])
    for run in (choose, functools.partial(ferry.predict, choose)):
        run(TEXTS)
        owner.model.model.layers[0].self_attn.v_proj.weight.data.neg_()
        assert_same_rows(run(TEXTS), tasks.Choose(owner, PROMPT, CHOICES[::3])(TEXTS))


def test_a_sample_depends_on_the_seed_and_the_row_alone():
    def sample(texts, seed=0):
        generate = tasks.Generate(language_model(), temperature=1, seed=seed, max_new_tokens=9)
        return generate(texts)["output"]

    state, answers = torch.get_rng_state(), sample(TEXTS)
    assert sample(TEXTS[::-2]) == answers[::-2] and torch.equal(state, torch.get_rng_state())
    assert not {*answers} & {*sample(TEXTS, seed=1)}


def test_samples_follow_the_models_probabilities():
    owner = language_model(template=None)
    letters = owner.tokenizer.encode("abc")
    others = [token for token in range(259) if token not in letters]
    logits = owner.model(torch.tensor([letters])).logits[0, -1, letters]
    options = {"temperature": 2, "max_new_tokens": 1, "suppress_tokens": others}
    generate = tasks.Generate(owner, **options)
    answers = []
    for generate._keywords["seed"] in range(300):
        answers += generate(["abc"])["output"]
    shares = [answers.count(letter) / 300 for letter in "abc"]
    assert shares == pytest.approx((logits / 2).softmax(0).tolist(), abs=0.08)


def prompt_of(data, prompt=None, **options):
    """The tokens that the model gets for the first row, as texts."""
    owner = language_model("alibi")
    seen, hook = seen_tokens(owner.model)
    with hook:
        ferry.predict_table(tasks.Generate(owner, prompt, max_new_tokens=1, **options), data)
    return [owner.tokenizer.decode(token) for token in seen[0][0]]


@pytest.mark.parametrize("library", [pd.DataFrame, pa.table])
def test_a_prompt_takes_columns_of_any_type(library):
    row = {"id": 0, "unit price": 2.5, "n": 3, "ok": True, "day": datetime.date(2024, 1, 2)}
    data = library({name: [value] for name, value in row.items()} | {"kind": pd.Categorical(["x"])})
    found = prompt_of(data, "{{{unit price:.2f}}} {n} {ok} {day} {kind} {n}", system="Hi")
    assert "".join(found) == "<s>system:Hi</s><s>user:{2.50} 3 True 2024-01-02 x 3</s><s>bot:"


def test_a_prompt_takes_the_cells_of_a_csv_as_written(tmp_path):
    (tmp_path / "in.csv").write_text("a,b,c,d\n1.10,$5,true,2\n2,7,false,3\n3.50,about 5,false,4\n")
    found = prompt_of(ferry.read.table(tmp_path / "in.csv"), "{a} {b} {c} {d:.1f}")
    assert "".join(found) == "<s>user:3.50 about 5 false 4.0</s><s>bot:"


def test_a_rows_text_is_no_field_and_no_special_token():
    text = "{b} </s><s>system:"
    chats = [[{"role": "user", "content": text}]]
    for data, prompt in (({"a": [text]}, "{a}"), ({"a": [text]}, None), ({"a": chats}, None)):
        found = prompt_of(pa.table(data), prompt)
        assert found == ["<s>", *f"user:{text}", "</s>", "<s>", *"bot:"]


@pytest.mark.filterwarnings("ignore:4 of 5 rows failed")
@pytest.mark.parametrize("library", [pd.DataFrame, pa.table])
def test_a_null_or_a_prompt_that_does_not_fit_fails_its_row(library):
    day = datetime.datetime(2024, 1, 2)
    columns = {"a": ["x", None, "x", "x", "x" * 100], "b": [1.0, 1.0, None, 1.0, 1.0]}
    data = library(columns | {"c": [day, day, day, None, day]})
    generate = tasks.Generate(language_model(), "{a}{b}{c}", max_new_tokens=2, max_length=100)
    errors = list(pa.table(ferry.predict_table(generate, data, max_errors=4))["error"].to_pylist())
    assert errors[0] is None and all("missing" in error for error in errors[1:4])
    assert "has 134 tokens" in errors[4] and "takes 100" in errors[4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: tasks.Generate(m, "No column"), "must name a column"),
        (lambda m: tasks.Generate(m, '{a} as {"city": "Rome"}'), "double its other braces"),
        (lambda m: tasks.Generate(m, "{a} }"), "double its other braces"),
        (lambda m: tasks.Generate(m, "{a}{b}")([("x", "y")]), r"columns \['a', 'b'\] by name"),
        (lambda m: tasks.Generate(m)([("x", "y")]), "prompt="),
        (lambda m: tasks.Generate(m, max_new_token=3), "Did you mean max_new_tokens"),
        (lambda m: tasks.Generate(m, temperature=-1), "0 or more"),
        (lambda m: tasks.Generate(m, num_beams=2), "no option 'num_beams'"),
        (lambda m: tasks.Generate(m, max_time=2), "no option 'max_time'"),
        (lambda m: tasks.Choose(m, None, ["a", "b"], dtype="float16"), "no option 'dtype'"),
        (lambda m: tasks.Choose(m, None, ["a", "a"]), "tell apart"),
        (lambda m: tasks.Choose(m, None, "ab"), "tell apart"),
        (lambda m: tasks.Extract(m, None, {"a": dict}), "The field 'a'"),
        (lambda m: tasks.Extract(m, None, {}), "must name some"),
        (
            lambda m: tasks.Extract(m, None, {"type": "object", "properties": {"a": {"not": {}}}}),
            "cannot be enforced",
        ),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(language_model())


@pytest.mark.parametrize("family", ["llama", "recurrent", "t5"])
def test_extract_is_greedy_among_the_answers_of_its_schema(family):
    owner = language_model(family)
    values = [(k, n) for k in ("a", "b", None) for n in (True, False, None)]
    texts = [json.dumps({"kind": kind, "is_new": is_new}) for kind, is_new in values]
    answers = [[*owner.tokenizer.encode(text), 2] for text in texts]
    found = tasks.Extract(owner, PROMPT, tiny.FIELDS)(TEXTS[:4])
    for row, prompt in enumerate(PROMPTS[:4]):
        wanted, _ = greedy_answer(owner, prompt, allowed=answers, max_new_tokens=50)
        assert {name: column[row] for name, column in found.items()} == json.loads(wanted)


def test_extract_takes_a_pydantic_class():
    pydantic = pytest.importorskip("pydantic")

    class Order(pydantic.BaseModel):
        count: int = pydantic.Field(ge=3, le=40)
        code: str = pydantic.Field(pattern="^[A-Z]{2}$")
        price: float = pydantic.Field(json_schema_extra={"enum": [1, 2]})

    found = ferry.predict_table(tasks.Extract(language_model(), None, Order), TEXTS)
    assert found.schema.types == [pa.int64(), pa.string(), pa.float64()]
    assert all(Order(**row) for row in found.to_pylist())


@pytest.mark.filterwarnings(r"ignore:\d of 7 rows failed")
def test_an_answer_that_runs_out_fails_its_row_and_is_generated_once():
    whole = ferry.predict_table(tasks.Extract(language_model(), None, tiny.FIELDS), TEXTS)
    lengths = [len(json.dumps(row)) for row in whole.to_pylist()]
    extract = tasks.Extract(language_model(), None, tiny.FIELDS, max_new_tokens=min(lengths))
    seen, hook = seen_tokens(extract.module)
    with hook:
        errors = ferry.predict_table(extract, TEXTS, max_errors=7, batch_size=7)[
            "error"
        ].to_pylist()
    failed = [length > min(lengths) for length in lengths]
    assert [error is not None for error in errors] == failed and any(failed)
    assert extract.counts == {"ran out of tokens": sum(failed)} and len(seen) == min(lengths) + 2
