"""Each task on the accelerator gives what it gives on the CPU."""

import functools
import threading

import pytest
import torch

import torchferry as ferry

tiny = pytest.importorskip("tiny_models")  # A machine with a real device may lack transformers.


@pytest.mark.parametrize("name", tiny.JOBS)
def test_a_task_gives_the_result_of_the_cpu(name, tmp_path, device):
    make, rows = tiny.JOBS[name]
    task = make(tmp_path)
    wanted = ferry.predict(task, rows, device="cpu")
    for batch_size in (None, 2):
        tiny.assert_same_rows(
            ferry.predict(task, rows, device=device, batch_size=batch_size), wanted
        )
    assert next(task.module.parameters()).device == device
    tiny.assert_same_rows(task(rows), wanted)


@pytest.mark.parametrize("family", ["short sliding window", "t5"])
def test_the_slower_ways_of_a_language_model(family, device):
    owner = tiny.language_model(family)
    choose = ferry.tasks.Choose(owner, None, ["a", "b"])
    generate = ferry.tasks.Generate(owner, max_new_tokens=4, eos_token_id=list(range(2, 259, 5)))
    for task in (choose, generate):
        wanted = ferry.predict(task, tiny.TEXTS, device="cpu")
        tiny.assert_same_rows(ferry.predict(task, tiny.TEXTS, device=device), wanted)


def test_a_task_that_has_run_on_the_cpu_takes_the_batches_of_its_new_device(tmp_path, device):
    used, fresh = (ferry.tasks.Classify(tiny.bert(tmp_path)) for _ in range(2))
    ferry.predict(used, ["a b"], device="cpu")
    on_cpu = used.batch_size(8)
    for task in (used, fresh):
        ferry.predict(task, ["a b"], device=device)
    assert used.batch_size(8) == fresh.batch_size(8) != on_cpu


def test_texts_are_tokenized_ahead_on_another_thread(tmp_path, device, monkeypatch):
    classify, threads = ferry.tasks.Classify(tiny.bert(tmp_path)), []
    preprocess = classify.owner.preprocess

    def watched(*args, **keywords):
        threads.append(threading.current_thread())
        return preprocess(*args, **keywords)

    monkeypatch.setattr(classify.owner, "preprocess", watched)
    ferry.predict(classify, ["a b"] * 8, device=device, batch_size=2)
    assert [thread is threading.main_thread() for thread in threads] == [True] * 2 + [False] * 6


def test_a_model_that_a_device_map_has_spread_is_not_moved(tmp_path, device):
    pytest.importorskip("accelerate")
    places = {"model": "cpu", "lm_head": "disk"}
    model = tiny.hf.AutoModelForCausalLM.from_pretrained(
        tiny.chat(tmp_path), device_map=places, offload_folder=tmp_path / "offloaded"
    )
    pipeline = tiny.hf.pipeline("text-generation", model, tokenizer=tiny.byte_tokenizer())
    wanted = ferry.tasks.Choose(tmp_path, None, ["a", "b"])(tiny.TEXTS)
    choose = ferry.tasks.Choose(pipeline, None, ["a", "b"])
    tiny.assert_same_rows(ferry.predict(choose, tiny.TEXTS, device="auto"), wanted)
    ferry.predict(functools.partial(pipeline, max_new_tokens=1), ["a"], device="auto")
    assert model.device == pipeline.device == torch.device("cpu")


def test_fine_tuning_gives_the_model_of_the_cpu(tmp_path, device):
    base = tiny.bert(tmp_path / "base", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    texts = [tiny.text(3 + seed % 9, seed) for seed in range(40)]
    data, found = {"text": texts, "label": ["a", "b"] * 20}, []
    for place in (device, "cpu"):
        ferry.set_default_device(place)
        task = ferry.finetune(base, data, out=tmp_path / str(len(found)), epochs=1, lr=1e-3)
        found.append(task(texts)["score"])
    torch.testing.assert_close(*found, atol=0.01, rtol=0)
