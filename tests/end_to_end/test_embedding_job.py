"""Kill the embedding example again and again, and compare with a run that was left alone.

The test starts this file as a script. That process imports the heavy libraries once, runs no
torch operation, and forks each attempt, which would otherwise spend seconds on its imports.
"""

import gc
import json
import multiprocessing
import random
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "embed_parquet.py"
ROWS, KILLS = 240, 20
# Progress is saved about once a second. Slow batches let a small job outlast that on any machine.
BATCH_SECONDS = 0.1
MOST_BATCHES = 18


def run_example(folder, out, report, pace):
    """Run the example as it is, and report the rows of each call that the model finishes."""
    import transformers

    last = time.monotonic()

    def after_call(module, inputs, output):
        nonlocal last
        if isinstance(module, transformers.BertModel):
            time.sleep(max(last + pace - time.monotonic(), 0))
            last = time.monotonic()
            report.send(len(output.last_hidden_state))

    torch.set_num_threads(1)
    torch.nn.modules.module.register_module_forward_hook(after_call)
    sys.argv = ["", str(folder / "texts.parquet"), f"--out={out}", "--read-rows=40"]
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def attempt(folder, out, *, calls=None, delay=0.0):
    """Run the job, and kill it `delay` seconds after the model's call number `calls`."""
    context = multiprocessing.get_context("fork")
    reports, report = context.Pipe(duplex=False)
    pace = BATCH_SECONDS if calls else 0
    job = context.Process(target=run_example, args=(folder, out, report, pace))
    job.start()
    report.close()
    sizes = []
    try:
        while True:
            sizes.append(reports.recv())
            if len(sizes) == calls:
                time.sleep(delay)
                job.kill()
    except EOFError:
        job.join()
    return {"code": job.exitcode, "rows": sum(sizes), "published": out.exists()}


def kill_repeatedly(folder):
    """Take one job after another to its end, until enough attempts have been killed."""
    from transformers import AutoModel, AutoTokenizer, BertModel, BertTokenizer  # noqa: F401

    from torchferry import predict  # noqa: F401

    gc.freeze()  # Or the collector would make each child copy most of these pages.
    chance, jobs, kills = random.Random(0), [], 0
    alone = attempt(folder, folder / "alone.npy")
    while kills < KILLS:
        out, attempts = folder / f"{len(jobs)}.npy", []
        jobs.append(attempts)
        while not out.exists():
            calls = chance.randint(1, MOST_BATCHES) if kills < KILLS else None
            attempts.append(
                attempt(folder, out, calls=calls, delay=chance.random() * BATCH_SECONDS)
            )
            if attempts[-1]["code"] not in (0, -signal.SIGKILL):
                sys.exit("An attempt failed by itself.")
            kills += not out.exists()
    (folder / "report.json").write_text(json.dumps({"alone": alone, "jobs": jobs}))


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
def test_a_job_killed_at_random_moments_ends_with_the_same_embeddings(tmp_path):
    words, chance = topics["types"].split(), random.Random(0)
    texts = [" ".join(words[row * 5 :][: chance.randint(1, 30)]) for row in range(ROWS)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "texts.parquet", row_group_size=100)

    driver = subprocess.run([sys.executable, __file__, tmp_path], capture_output=True, text=True)
    assert driver.returncode == 0, driver.stderr
    report = json.loads((tmp_path / "report.json").read_text())

    expected = np.load(tmp_path / "alone.npy")
    assert expected.shape == (ROWS, 384)
    assert len(np.unique(expected, axis=0)) > 0.9 * ROWS
    for number in range(len(report["jobs"])):
        np.testing.assert_array_equal(np.load(tmp_path / f"{number}.npy"), expected)

    # These kills came after the model had begun, and before the result had its name.
    killed = [run for job in report["jobs"] for run in job if not run["published"]]
    assert len(killed) >= KILLS
    assert all(run["code"] == -signal.SIGKILL and run["rows"] for run in killed)

    # The attempt that ended the first job had only the rows to do that the killed ones had left.
    assert report["jobs"][0][-1]["rows"] < ROWS <= report["alone"]["rows"]


if __name__ == "__main__":
    kill_repeatedly(Path(sys.argv[1]))
