"""Kernel launches and copies in a step, counted on the stand-in for NVIDIA's libraries.

    python benchmarks/launches.py [MODEL...]

One `fit` script runs under plain Python on one GPU, and under `samestep run` on four.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import stand_in

ROWS, STEPS, WIDTH = 32, 4, 64


def dense(depth, normalizes=False, policy="float32"):
    import keras

    keras.mixed_precision.set_global_policy(policy)
    model = keras.Sequential([keras.Input((WIDTH,))])
    for _ in range(depth - 1):
        model.add(keras.layers.Dense(WIDTH, "relu"))
        if normalizes:
            model.add(keras.layers.BatchNormalization())
    model.add(keras.layers.Dense(10, "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    keras.mixed_precision.set_global_policy("float32")
    return model


def resnet(name, size, classes):
    import keras

    from samestep.recipes.image import models

    model = models.build(name, 64, size, 3, classes)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


RESNETS = {"resnet18": (32, 100), "resnet50": (224, 1000)}  # The pictures' size, and classes.
MODELS = {
    "dense": lambda: dense(6),
    "mixed_float16": lambda: dense(6, policy="mixed_float16"),
    "batch_norm": lambda: dense(4, normalizes=True),
    **{name: functools.partial(resnet, name, *sizes) for name, sizes in RESNETS.items()},
}


def count(model):
    import numpy as np

    def epoch(steps):
        x = np.ones((steps * ROWS, *model.input_shape[1:]), "float32")
        with stand_in.counting() as counts:
            model.fit(x, np.zeros(len(x), "int32"), ROWS, verbose=0)
        return counts

    _, short, long = map(epoch, (1, 1, 1 + STEPS))  # Their difference is the steps' alone.
    return {name: np.subtract(long[name], short[name]).max() / STEPS for name in long}


def counted(names, *runner):
    """Each model's counts, when this script is run by `python *runner`."""
    with tempfile.TemporaryDirectory() as folder:
        stand_in.build(Path(folder))
        variables = os.environ | stand_in.environment(Path(folder)) | {"COUNTING": "1"}
        command = [sys.executable, *runner, __file__, *names]
        return json.loads(subprocess.check_output(command, env=variables))


def under_run(names):
    return counted(names, "-m", "samestep", "run")


def main(names):
    plain, ours = counted(names), under_run(names)
    print("| Model | Count, on the busiest GPU | Plain | `run` |\n|---|---|--:|--:|")
    for name in names:
        for what in ("launches", "nccl_calls", "bytes_from_host", "bytes_to_host"):
            print(f"| {name} | {what} | {plain[name][what]:,.0f} | {ours[name][what]:,.0f} |")


if __name__ == "__main__":
    if "COUNTING" in os.environ:
        print(json.dumps({name: count(MODELS[name]()) for name in sys.argv[1:]}))
    else:
        main(sys.argv[1:] or list(MODELS))
