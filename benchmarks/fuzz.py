"""Random steps against TensorFlow on one device: `python benchmarks/fuzz.py [COUNT [FIRST_SEED]]`.

Each step that is wrong, crashes or fails the first-call check is shrunk and printed.
A step that TensorFlow itself cannot run is not counted.
"""

import gc
import itertools
import sys
from collections import Counter
from pathlib import Path

from samestep.cluster import mesh


def main(count=2000, first=0):
    mesh.prepare(4, repeatable=True)
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import fuzzing

    gc.freeze()  # Or else searching the traced graphs for cycles takes much of the time.
    gc.set_threshold(100_000)
    tally, checked = Counter(), 0
    for seed in itertools.count(first):
        kind, detail = fuzzing.outcome(step := fuzzing.generate(seed))
        if kind in ("wrong", "crashed", "false alarm"):
            print(f"seed {seed}, {fuzzing.report(step, kind)}", flush=True)
        elif kind in ("one device", "undefined"):
            print(f"seed {seed}, {kind}: {detail}", flush=True)
        if kind != "invalid":
            tally[kind] += 1
            checked += detail == "the same"
            if tally.total() % 100 == 0 or tally.total() == count:
                print(f"seeds {first} to {seed}: {dict(tally)}, {checked} checked", flush=True)
        if tally.total() == count:
            break
    faults = tally["wrong"] + tally["crashed"] + tally["false alarm"]
    return int(faults > 0 or tally["one device"] > 0.03 * count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
