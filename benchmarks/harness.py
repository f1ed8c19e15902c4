"""Time rivals on one job: check that they agree, then run them in shuffled order."""

import gc
import random
import statistics
import time

import numpy as np

OURS = "torchferry"


def same_arrays(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=tolerance, atol=tolerance)


def race(rivals, *, agree=same_arrays, rounds=7, calls=1):
    """Return each rival's median seconds per call. `rivals` maps names to functions.

    The first call of each is a warm-up, whose result `agree` compares with the first rival's.
    """
    names = list(rivals)
    reference = rivals[names[0]]()
    for name in names[1:]:
        agree(reference, rivals[name]())
    del reference
    times = {name: [] for name in names}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(names, len(names)):
            run = rivals[name]
            gc.collect()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale or unit == "µs":
            return f"{seconds / scale:.3g} {unit}"


def report(title, times, targets=None):
    """Print a Markdown table. `targets` maps a rival's name to the most that our ratio may be."""
    print(f"\n### {title}\n\n| | time | ours / theirs | target |\n|---|---|---|---|")
    for name, seconds in times.items():
        ratio = times[OURS] / seconds
        limit = (targets or {}).get(name)
        goal = "" if limit is None else verdict(ratio, limit)
        shown = "" if name == OURS else f"{ratio:.2f}"
        print(f"| {name} | {duration(seconds)} | {shown} | {goal} |", flush=True)


def verdict(figure, limit):
    return f"≤ {limit}: {'met' if figure <= limit else 'MISSED'}"


def fastest(times, *names):
    """The name of the quickest among `names`, or among all our rivals."""
    return min(names or (name for name in times if name != OURS), key=times.get)
