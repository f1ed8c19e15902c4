"""What importing torchferry adds to importing torch, each time in a new process."""

import statistics
import subprocess
import sys

from harness import duration, verdict

TIMED = """
import time, torch
start = time.perf_counter()
import torchferry as ferry
{use}
print(time.perf_counter() - start)
"""
USES = {
    "`import torchferry`": "",
    "and `to_device`": "ferry.to_device",
    "and `predict`": "ferry.predict",
    "and `fit`, with the callbacks": "ferry.fit, ferry.callbacks",
    "and every public name": "[getattr(ferry, name) for name in ferry.__all__]",
}


def seconds(use):
    return float(subprocess.check_output([sys.executable, "-c", TIMED.format(use=use)]))


def main():
    # An installed package is compiled, and a checkout may not be.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "src"], check=True)
    print("\n### Importing, after torch\n\n| | time | target, in ms |\n|---|---|---|")
    for title, use in USES.items():
        median = statistics.median(seconds(use) for _ in range(5))
        goal = "" if use else verdict(median * 1000, 50)
        print(f"| {title} | {duration(median)} | {goal} |", flush=True)


if __name__ == "__main__":
    main()
