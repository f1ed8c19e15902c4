import re
from operator import attrgetter
from pathlib import Path

import pytest

import torchferry

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")
NAMES = sorted(set(re.findall(r"\bferry\.(\w+(?:\.\w+)*)", PAGE)))


def test_the_page_names_many_replacements():
    assert len(NAMES) >= 90


@pytest.mark.parametrize("name", NAMES)
def test_each_new_name_exists_and_is_public(name):
    assert attrgetter(name)(torchferry) is not None
    owner = torchferry
    for part in name.split("."):
        assert part in getattr(owner, "__all__", dir(owner))
        owner = getattr(owner, part)
