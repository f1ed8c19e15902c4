"""Take out each wait, `record_stream` and defensive copy in turn: test_streams.py must fail."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torchferry

pytestmark = pytest.mark.simulated

SOURCE = Path(torchferry.__file__).parent
WAITS = {"wait_event", "wait_stream", "synchronize", "record_stream"}


def without(call, in_streams):
    """What is left of a call once its safeguard is gone, or `None` if it is no safeguard."""
    name = getattr(call.func, "attr", getattr(call.func, "id", None))
    arguments = [ast.unparse(value) for value in (*call.args, *call.keywords)]
    if in_streams and name in WAITS:
        return "None"
    if in_streams and name == "clone":
        return ast.unparse(call.func.value)
    if in_streams and name == "own_copy":
        return arguments[0]
    if name == "copied" and len(arguments) == 2:  # A copy into pinned memory.
        return arguments[0]
    return "__import__('contextlib').nullcontext" if name == "thread_context" else None


def mutants():
    for path in sorted(SOURCE.rglob("*.py")):
        text = path.read_text("utf-8")
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Call) and (left := without(node, path.stem == "streams")):
                lines = text.splitlines(keepends=True)
                start = len("".join(lines[: node.lineno - 1])) + node.col_offset
                stop = len("".join(lines[: node.end_lineno - 1])) + node.end_col_offset
                changed = text[:start] + left + text[stop:]
                name = f"{path.stem}-{ast.unparse(node)[:40]}"
                yield pytest.param(path.relative_to(SOURCE), changed, id=name)


MUTANTS = list(mutants())


def test_the_safeguards_are_found():
    assert len(MUTANTS) >= 11


@pytest.mark.parametrize(("file", "text"), MUTANTS)
def test_a_test_fails_without(file, text, tmp_path):
    shutil.copytree(SOURCE, tmp_path / "torchferry")
    (tmp_path / "torchferry" / file).write_text(text, "utf-8")
    folder = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=line", "-p", "no:cacheprovider"]
    command += ["-p", "no:hypothesispytest", f"--confcutdir={folder}", folder / "test_streams.py"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout
    assert "RACE" in run.stdout or "assert" in run.stdout.lower(), run.stdout
