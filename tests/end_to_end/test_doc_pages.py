import pytest
from doc_pages import PAGES, ROOT, run_page

README = ROOT / "README.md"


@pytest.mark.parametrize("page", [p for p in PAGES if p != README], ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path):
    run_page(page, tmp_path)


def test_the_readme_gives_the_same_when_it_is_run_twice(tmp_path):
    first = run_page(README, tmp_path)
    assert "valid_loss" in first
    assert run_page(README, tmp_path) == first
