import re

import pytest
from doc_pages import GUIDES, PAGES, README, assert_shows, blocks_in, check_steps, steps_in


def name_of(page):
    return page.name


@pytest.mark.timeout(900)  # The first run downloads models.
@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path):
    check_steps(steps_in(page), tmp_path)


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_no_command_of_a_guide_goes_unchecked(page):
    for block in blocks_in(page):
        assert block.language in ("bash", "python"), block.code
        if re.search(r"^\s*(torchferry|torchrun) ", block.code, re.M):
            assert block.shown, f"Show what this prints:\n{block.code}"


def test_the_readmes_training_resumes(tmp_path):
    (step,) = (step for step in steps_in(README) if step.language == "python")
    accuracy = "assert (logits.argmax(1) == y.numpy()).mean() > 0.95\n"
    rerun = f"first = logits\n{step.code}assert (logits == first).all()\n"
    check_steps([step._replace(code=step.code + accuracy + rerun)], tmp_path)
    assert list((tmp_path / "runs/first").glob("*.pt"))


@pytest.mark.parametrize("shown", ["3 rows, 0.50", "2 rows, 0.60", "2 rows", "...s.\n2 rows..."])
def test_output_that_is_out_of_date_is_noticed(shown):
    printed = "1/2\n2 rows, 0.501\nDone in 3.0 s."
    assert_shows("2 rows, 0.50\nDone in ... s.", printed)
    with pytest.raises(AssertionError):
        assert_shows(shown, printed)
