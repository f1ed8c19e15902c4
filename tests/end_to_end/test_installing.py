"""The manual's lines of set-up: `pip install`, and `make`."""

import csv
import shutil
import subprocess
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
from doc_pages import (
    GUIDES,
    README,
    ROOT,
    assert_shows,
    blocks_in,
    check_steps,
    environment,
    steps_in,
)

LINES = [line for page in GUIDES for block in blocks_in(page) for line in block.code.splitlines()]
INSTALLS = sorted({line for line in LINES if line.startswith("pip install ")})
WHEEL = 'pip wheel --no-deps -w dist . && pip install "$(ls dist/*.whl)[tables,tasks]"'


def shell(command, folder, env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    run = subprocess.run(["bash", "-ec", command], cwd=folder, env=env, **pipes)
    assert run.returncode == 0, run.stdout
    return run.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the package's files as they are now."""
    folder = tmp_path / "clone"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    commit = "git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit"
    shell(f"git init && git add . && {commit} -m Test", folder, None)
    return folder


@pytest.fixture
def activated(tmp_path):
    """A new environment with links to all of our packages but torchferry, so none is fetched."""
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "torchferry" not in path.name:
            (packages / path.name).symlink_to(path)
    (folder / "bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (folder / "bin/pip").chmod(0o755)
    (folder / "pins.txt").write_text(f"torch=={version('torch')}")
    env = environment(folder / "bin/python") | {"PIP_CONSTRAINT": str(folder / "pins.txt")}
    env.pop("PYTHONPATH", None)
    return env


@pytest.mark.parametrize("line", [*INSTALLS, WHEEL])
def test_an_install_runs_the_readmes_first_command(line, clone, activated, tmp_path):
    assert "does not provide the extra" not in shell(line, clone, activated)
    shutil.rmtree(clone)

    where = "command -v torchferry; python -c 'import torchferry; print(torchferry.__file__)'"
    for path in shell(where, tmp_path, activated).splitlines():
        assert Path(path).is_relative_to(tmp_path / "venv")
    first = steps_in(README)[0]
    code = first.code[: first.code.index("\n", first.code.index("torchferry predict"))]
    first = first._replace(code=code, shown=first.shown.splitlines()[0])
    check_steps([first], tmp_path / "elsewhere", activated)


def test_ci_runs_each_make_line():
    def targets(lines):
        return {line.split()[1] for line in lines if line.startswith("make ")}

    assert {"demo"} <= targets(LINES) <= targets((ROOT / ".ci/run").read_text().splitlines())


def test_the_demo_computes_only_the_rows_that_it_changed(tmp_path):
    printed = shell(f"'{ROOT}/examples/demo.sh'", tmp_path, environment())
    assert_shows("... (0 reused, 20 computed, ...\n... (18 reused, 2 computed, ...", printed)
    with open(tmp_path / "runs/demo/scored.csv") as file:
        labels = {row["id"]: row["label"] for row in csv.DictReader(file)}
    assert '"002","The lid broke after a week.","NEGATIVE"' in printed
    assert labels["002"] == labels["021"] == "POSITIVE" and "003" not in labels
