"""Process pools against joblib and the standard library: running workers, then start-up."""

import multiprocessing
import subprocess
import sys

import joblib
from harness import OURS, fastest, race, report

from torchferry import parallel

WORKERS = joblib.cpu_count()

# Each rival's whole life in a new interpreter: import, start the workers, use them, exit.
COLD = {
    OURS: "from torchferry import parallel; parallel.map(abs, items, workers=n)",
    "joblib": "import joblib; joblib.Parallel(n)(joblib.delayed(abs)(i) for i in items)",
    **{
        f"multiprocessing.Pool, {method}": "import multiprocessing\n"
        f"with multiprocessing.get_context('{method}').Pool(n) as pool: pool.map(abs, items)"
        for method in ("spawn", "fork")
        if method in multiprocessing.get_all_start_methods()
    },
}


def burn(steps):
    total = 0
    for step in range(steps):
        total += step * step % 7
    return total


def tiny(number):
    return number * number + 1


def equal(ours, theirs):
    assert ours == theirs


def running(title, fn, items, ours, standard, rounds):
    rivals = {
        OURS: lambda: list(ours.map(fn, items)),
        "joblib": lambda: joblib.Parallel(WORKERS)(joblib.delayed(fn)(item) for item in items),
        "multiprocessing.Pool": lambda: standard.map(fn, items),  # It picks large chunks itself.
    }
    times = race(rivals, agree=equal, rounds=rounds)
    report(f"{title}, on {WORKERS} running workers", times, {fastest(times): 1.1})


def cold(title, count):
    def script(code):
        command = [sys.executable, "-c", f"n, items = {WORKERS}, range({count})\n{code}"]
        return lambda: subprocess.run(command, check=True).returncode

    rivals = {name: script(code) for name, code in COLD.items()}
    report(f"{title}, in a new interpreter", race(rivals, agree=equal, rounds=5))


def main():
    # Forking is unsafe once torch has run, and how a running worker began makes no difference.
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(WORKERS) as standard, parallel.Pool(WORKERS) as ours:
        running("64 CPU-bound tasks", burn, [200_000] * 64, ours, standard, rounds=7)
        running("100,000 tiny tasks", tiny, list(range(100_000)), ours, standard, rounds=15)
    cold("Start-up and exit", WORKERS)
    cold("Start-up, 100,000 tiny tasks and exit", 100_000)


if __name__ == "__main__":
    main()
