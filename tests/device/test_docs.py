"""The doc pages and the examples, with the accelerator as what "auto" means."""

import gc
import runpy
import sys

import pytest
import torch
from doc_pages import PAGES, ROOT, check_steps, steps_in

pytestmark = pytest.mark.simulated

SMALL = {
    "detection.py": ["--epochs=1", "--scenes=4"],
    "digits.py": ["--epochs=1", "--timed-rows=100"],
    "embed_parquet.py": [],
    "gan.py": ["--steps=3"],
    "ner.py": ["We sail to Oslo."],
    "score_frame.py": ["--epochs=1"],
    "search_documents.py": [str(ROOT / "examples/data/handbook"), "When does my parcel come?"],
    "semi_supervised.py": ["--epochs=2"],
    "train_folder.py": ["--epochs=1", "--digits=50"],
    "transfer.py": ["--epochs=1", "--digits=50", "--size=14"],
}


def has_commands(page):
    """test_tasks.py has their tasks on tiny models, and test_predicting.py their processes."""
    return any(step.language == "bash" for step in steps_in(page))


@pytest.mark.parametrize("page", [p for p in PAGES if not has_commands(p)], ids=lambda p: p.name)
def test_a_page_runs(page, tmp_path):
    check_steps(steps_in(page), tmp_path)


@pytest.mark.filterwarnings(r"ignore:1 of \d+ rows failed:RuntimeWarning")
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs_on_the_device(example, tmp_path, monkeypatch):
    from example_inputs import write_inputs  # A machine with a real device may lack transformers.

    monkeypatch.chdir(tmp_path)
    flags = SMALL[example.name] if example.name in SMALL else write_inputs(example.name)
    monkeypatch.setattr(sys, "argv", [example.name, *flags])
    if example.stem == "embed_parquet":  # It embeds Python's help pages.
        monkeypatch.setattr("pydoc_data.topics.topics", {"a": "One.\n\nTwo.", "b": "Three."})
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    runpy.run_path(str(example), run_name="__main__")
    assert torch.accelerator.max_memory_allocated() > before
