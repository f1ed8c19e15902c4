"""The pages of the manual that have code, and a way to run one as a reader would.

A page's `python` blocks run in one process, but one that starts with `# name.py` is saved as that
file. The README and the guides also run their `bash` blocks, in turn, beside a copy of the sample
data. A `text` block straight after a block is what that prints.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
GUIDES = [README, *sorted(ROOT.glob("docs/guides/*.md"))]
SET_UP = ("pip install ", "make ")  # test_installing.py answers for these lines.

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)
_END = "-- end of block --"
_FRACTION = r"(\d+\.\d+(?:e-\d+)?)"


class Block(NamedTuple):
    language: str
    code: str
    shown: str


def blocks_in(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text("utf-8"))]


def steps_in(page):
    """The blocks that a test runs, less their lines of set-up."""
    steps = []
    for block in blocks_in(page):
        if block.language == "python":
            steps.append(block)
        elif block.language == "bash" and page in GUIDES:
            lines = [line for line in block.code.splitlines() if not line.startswith(SET_UP)]
            steps += [block._replace(code="\n".join(lines))] if lines else []
    return steps


PAGES = [page for page in (README, *sorted(ROOT.glob("docs/**/*.md"))) if steps_in(page)]


def environment(python=sys.executable):
    """That of a reader who has activated this Python, with any ranks on loopback."""
    return os.environ | {
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }


def _as_python(step):
    if step.language == "bash":
        status = 1 if "torchferry: error" in step.shown else 0
        command = ["bash", "-e", "-o", "pipefail", "-c", step.code]
        return f"assert __import__('subprocess').call({command!r}) == {status}"
    if saved := re.match(r"# (\w+\.py)\n", step.code):
        return f"__import__('pathlib').Path({saved[1]!r}).write_text({step.code!r})"
    return step.code


def run_steps(steps, folder, env=None):
    """Run the steps in this folder, and return what each printed."""
    shutil.copytree(ROOT / "examples/data", folder / "examples/data", dirs_exist_ok=True)
    script = "".join(f"{_as_python(step)}\nprint({_END!r})\n" for step in steps)
    (folder / "page.py").write_text(script, encoding="utf-8")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    run = subprocess.run(["python", "page.py"], cwd=folder, env=env or environment(), **pipes)
    assert run.returncode == 0, run.stdout
    return run.stdout.split(f"{_END}\n")[:-1]


def _is_same_line(shown, printed):
    """Fractions may differ by another processor's rounding, and `...` is any text."""
    shown, printed = (" ".join(line.split()) for line in (shown, printed))
    texts = re.split(_FRACTION, shown)
    pattern = _FRACTION.join(re.escape(text).replace(r"\.\.\.", ".*") for text in texts[::2])
    if not (match := re.fullmatch(pattern, printed)):
        return False
    pairs = zip(texts[1::2], match.groups(), strict=True)
    return all(abs(float(ours) - float(theirs)) < 0.02 for ours, theirs in pairs)


def assert_shows(shown, printed):
    """Each line that is shown was printed, in that order. Progress may come between them."""
    lines = iter(printed.splitlines())
    for line in filter(lambda line: line.strip(" ."), shown.splitlines()):
        assert any(_is_same_line(line, other) for other in lines), f"{line}\nis not in\n{printed}"


def check_steps(steps, folder, env=None):
    for step, printed in zip(steps, run_steps(steps, folder, env), strict=True):
        assert_shows(step.shown, printed)
