"""What holds for all tasks."""

import copy
import logging
import os
import pickle
import pickletools
import subprocess
import sys

import pyarrow as pa
import pytest
import tiny_models as tiny
import torch
import transformers as hf
from tiny_models import JOBS, assert_same_rows

import torchferry as ferry
from torchferry import tasks
from torchferry._model.identity import changes, identity_of

pytestmark = pytest.mark.filterwarnings(r"ignore:\d+ of \d+ rows failed:RuntimeWarning")


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    make, rows = JOBS[request.param]
    task = make(tmp_path_factory.mktemp("model"))
    return task, rows, ferry.predict(task, rows, batch_size=1)


@pytest.mark.parametrize("options", [{}, {"batch_size": 3}, {"batch_size": 2, "threads": 2}])
def test_batches_do_not_change_a_result(job, options):
    task, rows, wanted = job
    assert_same_rows(ferry.predict(task, rows, **options), wanted)


def test_a_task_can_be_called(job):
    task, rows, wanted = job
    task.module.train()
    assert_same_rows(task(rows), wanted)
    assert task.module.training
    task.module.eval()
    with pytest.raises(TypeError, match="list or a column"):
        task("a b")


def test_long_rows_and_cut_answers_are_counted(job):
    task, rows, wanted = job
    task.counts.clear()
    ferry.predict(task, rows)
    if isinstance(task, tasks.Generate):
        assert task.counts == {"ran out of tokens": wanted["truncated"].sum()} != {}
    elif not isinstance(task, tasks.Choose | tasks.Extract):
        # A query leaves no room for the text that just fits alone.
        assert task.counts == {"took several windows": 1 + isinstance(task, tasks.Rerank)}


def test_no_rows_give_the_same_columns(job):
    task, rows, _ = job
    table = pa.table({"row": rows})
    assert ferry.predict_table(task, table[:0]).schema.names == (
        ferry.predict_table(task, table[:1]).schema.names
    )


def test_a_bad_row_fails_alone_and_a_rerun_computes_nothing(job, tmp_path, monkeypatch):
    task, rows, _ = job
    whole = ferry.predict_table(task, pa.table({"row": rows})).to_pylist()
    options = {"inputs": "row", "out": tmp_path / "out.parquet", "resume": True, "max_errors": 1}
    bad = [3.5] if isinstance(rows[0], str) else [[]]
    found = ferry.predict_table(task, ferry.Rows(bad + rows), max_errors=1).to_pylist()
    assert [bool(row.pop("error")) for row in found] == [True] + [False] * len(rows)
    assert_same_rows(found[1:], whole)

    table = pa.table({"row": [*rows, None]})
    first = ferry.predict_table(task, table, **options).to_arrow()
    monkeypatch.delattr(type(task), "_run")
    again = ferry.predict_table(task, table, **options).to_arrow()
    assert again == first and first["error"].null_count == len(rows)


def test_a_pickle_has_public_names_and_the_same_identity(job):
    task, rows, wanted = job
    data = pickle.dumps(ferry.Predictor(task))
    names = [value for _, value, _ in pickletools.genops(data) if isinstance(value, str)]
    assert not [name for name in names if name.startswith("torchferry.")]
    assert_same_rows(pickle.loads(data)(rows), wanted)
    assert not changes(identity_of(copy.deepcopy(task).identity()), identity_of(task.identity()))


@pytest.mark.parametrize("name", JOBS)
def test_identity_ignores_the_folder_and_use_but_not_the_weights(name, tmp_path):
    make, rows = JOBS[name]
    task, moved = make(tmp_path / "here"), make(tmp_path / "there")
    identities = [identity_of(task.identity()), identity_of({"function": lambda: task(rows)})]
    ferry.predict(task, rows)
    assert not changes(identity_of(moved.identity()), identities[0])
    assert not changes(identity_of(task.identity()), identities[0])
    assert not changes(identity_of({"function": lambda: task(rows)}), identities[1])
    next(task.module.parameters()).data[0] += 1
    assert changes(identity_of(task.identity()), identities[0]) == ["the weights of model"]


def test_identity_has_the_prompt_the_options_and_the_tokenizer():
    def identity(template=tiny.CHAT, prompt="{a}", choices=("a", "b"), **options):
        task = tasks.Choose(tiny.language_model(template=template), prompt, choices, **options)
        return identity_of(task.identity())

    assert changes(identity(prompt="{a}?"), identity()) == ["the option prompt"]
    assert changes(identity(choices=["a", "c"]), identity()) == ["the option choices"]
    assert changes(identity(system="Hi"), identity()) == ["the option system"]
    assert "tokenizer" in changes(identity(template=tiny.CHAT + "!"), identity())[0]


@pytest.mark.parametrize("name", JOBS)
def test_a_misspelt_option_is_refused(name, tmp_path):
    task = JOBS[name][0](tmp_path)
    make, arguments = task.__reduce__()
    with pytest.raises(TypeError, match="no option 'truncate'"):
        make(*arguments, truncate=True)


def test_a_model_that_would_give_nonsense_is_refused(tmp_path):
    base = tiny.bert(tmp_path / "base", hf.BertModel)
    for task in (tasks.Classify, tasks.Rerank, tasks.Entities):
        with pytest.raises(ValueError, match=r"lacks classifier\.weight"):
            task(base)
    classifier = tiny.bert(tmp_path / "classifier")
    for task in (tasks.Entities, tasks.Generate, tasks.Transcribe):
        with pytest.raises(ValueError, match="is a model for text-classification"):
            task(classifier)
    with pytest.raises(ValueError, match="several scores"):
        tasks.Rerank(classifier)
    with pytest.raises(ValueError, match="entailment"):
        tasks.Classify(classifier, labels=["a", "b"])
    (tmp_path / "classifier/tokenizer.json").unlink()
    (tmp_path / "classifier/tokenizer_config.json").unlink()
    for task in (tasks.Classify, tasks.Embed):
        with pytest.raises(ValueError, match="no tokenizer files"):
            task(classifier)


def test_an_adapter_is_loaded_with_its_base(tmp_path):
    peft = pytest.importorskip("peft")
    base = tiny.bert(tmp_path / "base", hf.BertModel)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    tuned = peft.get_peft_model(hf.BertForSequenceClassification.from_pretrained(base), config)
    folder = tiny.save(tmp_path / "adapter", tuned.eval(), tiny.word_tokenizer())
    wanted = tuned(**tiny.word_tokenizer()("a b", return_tensors="pt")).logits.softmax(1).max()
    assert tasks.Classify(folder)(["a b"])["score"][0] == pytest.approx(wanted.item(), abs=1e-5)


def test_loading_takes_a_dtype_prints_nothing_and_leaves_no_trace(tmp_path, capfd):
    def settings():
        hub = sys.modules["huggingface_hub.constants"].HF_HUB_DISABLE_TELEMETRY
        hook = hf.logging.set_tqdm_hook(None)
        return dict(os.environ), logging.getLogger("transformers").level, hub, hook

    folder = tiny.bert(tmp_path)
    before, _ = settings(), capfd.readouterr()
    assert tasks.Classify(folder, dtype="bfloat16").module.dtype == torch.bfloat16
    assert tasks.Embed(folder, dtype=torch.float16).module.dtype == torch.float16
    assert settings() == before and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpu_without_bfloat16_computes_in_float32(tmp_path, monkeypatch, is_native, dtype):
    owner = tiny.language_model()
    folder = tiny.save(tmp_path, owner.model.bfloat16(), owner.tokenizer)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr("torchferry.tasks._loading.cpu_has", lambda _: is_native)
    assert tasks.Generate(folder).module.dtype == dtype


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Classify", "Embed", "Rerank", "Entities", "Choose"])
def test_a_task_can_be_optimized(name, tmp_path):
    make, rows = JOBS[name]
    task = make(tmp_path)
    fast = ferry.optimize_for_inference(task, rows[2:5], compile=False)
    assert fast.module is not task.owner
    assert_same_rows(ferry.predict(pickle.loads(pickle.dumps(fast)), rows), task(rows))


def test_a_task_that_generates_cannot_be_optimized():
    with pytest.raises(TypeError, match="generates"):
        ferry.optimize_for_inference(tasks.Generate(tiny.language_model()), ["a"])


RANKS = """
import pickle
import torchferry as ferry

for name, (task, rows) in pickle.load(open("jobs.pkl", "rb")).items():
    ferry.predict_table(task, ferry.Rows(rows), out=f"{name}.parquet", distributed=True)
"""


@pytest.mark.slow
def test_two_ranks_give_the_same_tables(tmp_path):
    jobs = {name: (make(tmp_path / name), rows) for name, (make, rows) in JOBS.items()}
    (tmp_path / "jobs.pkl").write_bytes(pickle.dumps(jobs))
    (tmp_path / "job.py").write_text(RANKS)
    launch = (
        "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 job.py"
    )
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *launch.split()], cwd=tmp_path, env=environment, check=True)
    for name, (task, rows) in jobs.items():
        found = ferry.read.table(tmp_path / f"{name}.parquet").to_arrow()
        assert_same_rows(found.to_pylist(), ferry.predict_table(task, ferry.Rows(rows)).to_pylist())
