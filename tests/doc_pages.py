"""The pages of the manual that have code, and a way to run one beside the files that it reads."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
REVIEWS = "id,text,label\n001,A joy from start to end.,1\n002,Dull.,0\n003,I would go again,1\n"


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if code_in(page)]


def run_page(page, folder):
    """Run the page's code in a new process, and return what it printed."""
    from PIL import Image  # A machine with a real device may lack it, and runs no page.

    if page.parent.name != "reference":  # Those make their own files.
        (folder / "reviews.csv").write_text(REVIEWS)
        (folder / "photos").mkdir(exist_ok=True)
        for colour in ("red", "blue"):
            Image.new("RGB", (60, 40), colour).save(folder / "photos" / f"{colour}.jpg")
    (folder / "page.py").write_text(code_in(page), encoding="utf-8")
    run = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout
