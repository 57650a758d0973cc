"""Kernel launches and copies in a step, counted on the stand-in for NVIDIA's libraries.

    python benchmarks/launches.py [MODEL...]

One `fit` script runs under plain Python on one GPU, and under `samestep run` on four.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import stand_in

ROWS, STEPS, WIDTH = 128, 4, 64
MODELS = {  # Dense layers, whether each has batch norm, and the precision.
    "dense": (6, False, "float32"),
    "mixed_float16": (6, False, "mixed_float16"),
    "batch_norm": (4, True, "float32"),
}


def count(depth, normalizes, policy):
    import keras
    import numpy as np

    keras.mixed_precision.set_global_policy(policy)
    model = keras.Sequential([keras.Input((WIDTH,))])
    for _ in range(depth - 1):
        model.add(keras.layers.Dense(WIDTH, "relu"))
        if normalizes:
            model.add(keras.layers.BatchNormalization())
    model.add(keras.layers.Dense(10, "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

    def epoch(steps):
        x = np.ones((steps * ROWS, WIDTH), "float32")
        with stand_in.counting() as counts:
            model.fit(x, np.zeros(len(x), "int32"), ROWS, verbose=0)
        return counts

    _, short, long = map(epoch, (1, 1, 1 + STEPS))  # Their difference is the steps' alone.
    return {name: np.subtract(long[name], short[name]).max() / STEPS for name in long}


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        stand_in.build(Path(folder))
        variables = os.environ | stand_in.environment(Path(folder)) | {"COUNTING": "1"}
        plain, ours = (
            json.loads(subprocess.check_output([*command, __file__, *names], env=variables))
            for command in ([sys.executable], [sys.executable, "-m", "samestep", "run"])
        )
    print("| Model | Count, on the busiest GPU | Plain | `run` |\n|---|---|--:|--:|")
    for name in names:
        for what in ("launches", "nccl_calls", "bytes_from_host", "bytes_to_host"):
            print(f"| {name} | {what} | {plain[name][what]:,.0f} | {ours[name][what]:,.0f} |")


if __name__ == "__main__":
    if "COUNTING" in os.environ:
        print(json.dumps({name: count(*MODELS[name]) for name in sys.argv[1:]}))
    else:
        main(sys.argv[1:] or list(MODELS))
