"""Kill runs at seeded moments, resume them on other devices, and compare with unbroken ones.

python benchmarks/kill_and_resume.py --kills 30 --scripts 100

`--kills` are of the Trainer on several workers, and `--scripts` are under `samestep run`.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import killed_scripts
import local_cluster
import numpy as np

EPOCHS, STEPS = 6, 78  # 13 steps an epoch; the last has 2 rows, so some replicas have none.


def train(rank, folder, devices, pause_at=None, in_checkpoint=False):
    """Train to the end. With `pause_at`, say when that step is near and dawdle, to be killed."""
    import keras

    import samestep
    from samestep.runs.checkpoints import Checkpoints
    from samestep.runtime.deferred import Deferred
    from samestep.trainer.job.steps import Steps

    def announce():
        (folder / "near").touch()

    if pause_at and rank == 0:
        run, write = Steps.run, Checkpoints.write

        def slow_run(engine, chunk, first_step, mode):
            if (
                mode == "train"
                and not in_checkpoint
                and first_step + len(chunk.batches) >= pause_at
            ):
                announce()
                time.sleep(0.02)
            return run(engine, chunk, first_step, mode)

        def never_read():
            announce()
            time.sleep(600)

        def torn_write(checkpoints, step, snapshot):
            if in_checkpoint and step >= pause_at:  # It stalls after the other arrays are written.
                snapshot = snapshot | {"last": Deferred((), "int32", never_read)}
            write(checkpoints, step, snapshot)

        Steps.run, Checkpoints.write = slow_run, torn_write

    def model():
        layers = keras.layers
        hidden = [layers.Dense(16), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)]
        return keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(4)])

    trainer = samestep.Trainer(
        model=model,
        optimizer=lambda: keras.optimizers.Adam(0.01, global_clipnorm=1.0),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        global_batch_size=16,
        devices=devices,
        precision="float64",
        directory=folder / "run",
        checkpoint_every=5,
    )
    start = trainer.model.get_weights()
    numbers = np.random.default_rng(0)
    data = numbers.normal(size=(194, 8)), numbers.integers(0, 4, 194)
    slower = keras.callbacks.ReduceLROnPlateau(monitor="loss", min_delta=0.05, patience=1)
    trainer.fit(data, epochs=EPOCHS, callbacks=[slower])
    if trainer.is_chief:
        both = start, trainer.model.get_weights()
        np.save(folder / "weights.npy", [np.concatenate([w.ravel() for w in ws]) for ws in both])


def finish(folder, workers, devices):
    with local_cluster.workers(workers, folder, train, folder, devices) as processes:
        if any(code != 0 for code in local_cluster.exit_codes(processes)):
            raise RuntimeError("\n".join(local_cluster.output(folder, r) for r in range(workers)))
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
    return np.load(folder / "weights.npy"), [json.loads(line)["step"] for line in lines]


def kill(folder, workers, victim, step, in_checkpoint, delay):
    """Kill one worker, or all if `victim` is None. Survivors are ended soon after."""
    with local_cluster.workers(workers, folder, train, folder, 1, step, in_checkpoint) as processes:
        while not (folder / "near").exists():
            if not all(process.is_alive() for process in processes):
                raise RuntimeError(local_cluster.output(folder, 0))
            time.sleep(0.002)
        time.sleep(delay)
        victims = processes if victim is None else [processes[victim]]
        for process in victims:
            os.kill(process.pid, signal.SIGKILL)
        if local_cluster.exit_codes(victims) != [-signal.SIGKILL] * len(victims):
            raise RuntimeError("The run ended before it was killed.")
        local_cluster.exit_codes(processes, seconds=0.5)


def trials(folder, kills, seed):
    """Yield a description of each kill, the drift after it, and whether the log is whole."""
    choices = random.Random(seed)
    (start, expected), _ = finish(folder, 1, 1)
    for number in range(kills):
        own = folder / str(number)
        own.mkdir()
        before, after = choices.sample([1, 2, 3], 2)
        in_checkpoint, step = number % 3 == 0, choices.randint(1, STEPS - 15)
        victim = choices.choice([None, 0] if in_checkpoint else [None, *range(before)])
        kill(own, before, victim, step, in_checkpoint, delay=choices.uniform(0, 0.04))
        (_, actual), steps = finish(own, after, choices.choice([1, 2]))
        story = (
            f"{'all' if victim is None else f'worker {victim}'} of {before} near step {step}"
            f"{' in a checkpoint write' if in_checkpoint else ''}, resumed on {after}"
        )
        drift = np.linalg.norm(actual - expected) / np.linalg.norm(expected - start)
        yield story, drift, steps == list(range(1, STEPS + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--scripts", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        wrong = arguments.kills and of_the_trainer(Path(folder), arguments.kills, arguments.seed)
        wrong += of_scripts(Path(folder, "scripts"), arguments.scripts, arguments.seed)
    return bool(wrong)


def of_the_trainer(folder, kills, seed):
    results = []
    for story, drift, whole in trials(folder, kills, seed):
        print(f"{story}: drift {drift:.1e}, log {'whole' if whole else 'BROKEN'}", flush=True)
        results.append((drift, whole))
    passed = sum(drift <= 1e-9 and whole for drift, whole in results)
    print(f"{passed} of {len(results)} equal the unbroken run; largest drift {max(results)[0]:.1e}")
    return len(results) - passed


def of_scripts(folder, count, seed):
    wrong = 0
    for number in range(seed, seed + count):
        story, problem = killed_scripts.trial(folder / str(number), number)
        print(f"{number}: {story}: {f'WRONG, {problem}' if problem else 'right'}", flush=True)
        wrong += bool(problem)
    print(f"{count - wrong} of {count} scripts end as their unbroken runs do")
    return wrong


if __name__ == "__main__":
    sys.exit(main())
