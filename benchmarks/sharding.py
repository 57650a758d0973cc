"""Peak memory and step time with a sharded optimizer and with sharded weights.

    python benchmarks/sharding.py [PROCESSES]

Adam on 4 logical CPU devices. Each setting runs in a process of its own, and the peak is that
process's, so it counts all devices together.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time

DEVICES, BATCH, STEPS = 4, 64, 6
SETTINGS = [  # The layers' width and number, what is sharded, and whether there are checkpoints.
    (4096, 6, "nothing", False),
    (4096, 6, "optimizer", False),
    (4096, 6, "weights", False),
    (4096, 6, "weights", True),
    (8192, 1, "nothing", False),
    (8192, 1, "optimizer", False),
]


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(width, depth, sharded, directory):
    import samestep  # isort: skip
    import keras
    import numpy as np

    def model():
        layers = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
        return keras.Sequential([keras.Input((width,)), *layers])

    trainer = samestep.Trainer(
        model=model,
        optimizer=keras.optimizers.Adam,
        loss="mse",
        global_batch_size=BATCH,
        devices=DEVICES,
        shard_optimizer=sharded == "optimizer",
        shard_weights=sharded == "weights",
        verify=False,
        directory=directory,
        checkpoint_every=STEPS // 2,
    )
    began, seconds, peaks = [], [], []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_: began.append(time.perf_counter()),
        on_train_batch_end=lambda *_: seconds.append(time.perf_counter() - began[-1]),
        on_train_end=lambda _: peaks.append(peak()),  # Before `model.keras` is written.
    )
    x = np.random.default_rng(0).normal(size=(BATCH * STEPS, width)).astype("float32")
    trainer.fit((x, x), callbacks=[clock], verbose=False)
    return {"GiB": peaks[0], "with the model": peak(), "seconds": statistics.median(seconds[1:])}


def in_a_process(width, depth, sharded, checkpoints):
    with tempfile.TemporaryDirectory() as folder:
        setting = json.dumps([width, depth, sharded, folder if checkpoints else None])
        return json.loads(subprocess.check_output([sys.executable, __file__, setting]))


def main(processes=3):
    """The peak varies by up to 8% from one process to the next."""
    for setting in SETTINGS:
        runs = [in_a_process(*setting) for _ in range(processes)]
        found = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        print(
            "{1} x {0}, sharded: {2}, checkpoints: {3}.".format(*setting),
            f"Peak {found['GiB']:.2f} GiB, at the very end {found['with the model']:.2f}.",
            f"A step takes {found['seconds']:.2f} s.",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        print(json.dumps(measure(*json.loads(sys.argv[1]))))
    else:
        main(*map(int, sys.argv[1:]))
