"""What the workers in tests/cluster run. Importable by name, as other processes need it to be."""

import functools
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import jobs
import keras
import numpy as np
import tensorflow as tf

import samestep
from samestep.cluster import workers
from samestep.recipes.options import TrainingOptions
from samestep.runtime import copies

DATA = jobs.rows(34)  # The last batch has 2 rows.
JOB = {
    "model": jobs.mlp(keras.layers.BatchNormalization, lambda: keras.layers.Dropout(0.2)),
    "metrics": ["accuracy"],
}


class Mixing(keras.layers.Layer):
    """Its rows meet in a loop, where workers sum them, and after it, where they gather them."""

    def call(self, x):
        states = tf.scan(lambda state, _: tf.tanh(state - tf.reduce_mean(state, 0)), tf.range(2), x)
        return states[-1] * x[::-1]


OTHER_JOBS = {
    "rows that mix": {"model": jobs.mlp(Mixing), "micro_batches": 2},
    "virtual devices": JOB | {"virtual_devices": 5, "precision": "float32"},
}
SHARDED_JOB = {"model": jobs.wide, "optimizer": lambda: keras.optimizers.Adam(global_clipnorm=0.1)}


class Recorded:
    def __init__(self):
        self.read = []

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.read.append(index)
        return DATA[0][index], DATA[1][index]


def error_of(action):
    try:
        action()
    except samestep.InputError as error:
        return str(error)
    return None


def sharded_then_whole_then_sharded(run, job):
    """The weights after two epochs, with a resume at each change."""
    for sharded, stop_after in ((True, 2), (False, 3), (True, None)):
        trainer = jobs.trainer(shard_optimizer=sharded, directory=run, **job)
        trainer.fit(DATA, epochs=2, stop_after=stop_after, verbose=False)
    return jobs.flat(trainer.model)


def many_things(rank, folder):
    """One start serves several tests."""
    folder, found = Path(folder), {}
    # Only the chief's folder counts: the other worker need not see it.
    trainer = jobs.trainer(devices=2, directory=folder / f"run-{rank}", **JOB)
    trainer.fit(DATA, epochs=2, stop_after=7)
    trainer = jobs.trainer(devices=2, directory=folder / f"run-{rank}", **JOB)
    found["history"] = trainer.fit(DATA, validation=DATA, epochs=2).history
    found["weights"] = jobs.flat(trainer.model).tolist()
    found["evaluated"] = trainer.evaluate(DATA)

    for name, job in OTHER_JOBS.items():
        trainer = jobs.trainer(**job)
        trainer.fit(DATA, verbose=False)
        found[name] = jobs.flat(trainer.model).tolist()

    found["sharded"] = sharded_then_whole_then_sharded(folder / "sharded", SHARDED_JOB).tolist()

    rounded, faulty = tf.Variable([1.0, 2.0]), tf.Variable(float(rank))
    with copies.following_the_chief(workers.current(), [rounded.handle, faulty.handle]):
        rounded.assign_add([0.5, 1e-6 * rank])
    found["following"] = [*rounded.numpy().tolist(), float(faulty)]

    rows, trainer = Recorded(), jobs.trainer()
    clear = keras.callbacks.LambdaCallback(on_train_begin=lambda _: rows.read.clear())
    trainer.fit(rows, callbacks=[clear], verbose=False)
    found["read"] = rows.read

    dataset = tf.data.Dataset.from_tensor_slices(DATA)
    trainer = jobs.trainer()
    trainer.fit(dataset.shuffle(34, seed=1), verbose=False)
    found["from a Dataset"] = jobs.flat(trainer.model).tolist()
    found["shuffle"] = error_of(lambda: jobs.trainer().fit(dataset.shuffle(34, seed=rank)))
    found["seed"] = error_of(lambda: jobs.trainer(seed=rank).fit(DATA))
    found["data"] = error_of(lambda: jobs.trainer().fit(jobs.rows(34, seed=rank)))
    found["devices"] = error_of(lambda: jobs.trainer(devices=3 + rank))
    found["folder"] = error_of(lambda: jobs.trainer(directory=folder / "run-0").fit(DATA))
    (folder / f"found-{rank}.json").write_text(json.dumps(found))


def every_optimizer_sharded(rank, folder):
    for kind in jobs.STOCK_OPTIMIZERS:
        job = {"model": jobs.wide, "optimizer": functools.partial(jobs.with_state, kind)}
        weights = sharded_then_whole_then_sharded(Path(folder, kind.__name__), job)
        np.save(Path(folder, f"{kind.__name__}-{rank}.npy"), weights)


def with_a_mishap(rank, folder, victim, mishap):
    def strike(batch, _):
        if rank == victim and batch == 2:
            time.sleep(600) if mishap == "stuck" else os.kill(os.getpid(), getattr(signal, mishap))

    trainer = jobs.trainer(directory=Path(folder, "run"), checkpoint_every=2, **JOB)
    try:
        trainer.fit(
            DATA, epochs=99, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=strike)]
        )
    except samestep.SamestepError as error:
        sys.exit(f"error: {error}")
    finally:
        print("ended at", int(trainer.optimizer.iterations), flush=True)


def recipes(_rank, folder, out, devices):
    """Every recipe on the tiny data in `folder`, with an uneven last batch."""
    for name, (data, own) in json.loads(Path(folder, "recipes.json").read_text()).items():
        options = TrainingOptions(
            Path(folder, data),
            Path(out, name),
            devices=devices,
            batch_size=7,
            epochs=1,
            precision="float64",
            checkpoint_every=1,
        )
        importlib.import_module(f"samestep.recipes.{name}.recipe").train(options, **own)


if __name__ == "__main__":
    trainer = jobs.trainer(**JOB)
    trainer.fit(DATA, epochs=2)
    np.save(sys.argv[1], jobs.flat(trainer.model))
