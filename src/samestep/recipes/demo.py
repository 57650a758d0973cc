"""`samestep demo`: the promise measured beside stock Keras, then a whole small job."""

import contextlib
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn import datasets

from samestep.cluster import mesh
from samestep.errors import SamestepError
from samestep.recipes.image import recipe as image
from samestep.recipes.options import TrainingOptions
from samestep.trainer.job import building
from samestep.trainer.verify import drift, verify

DEVICES = 4
BATCH = 64
STEPS = 5


def run(out: Path) -> dict[str, Any]:
    tf.config.set_visible_devices([], "GPU")  # So that it runs alike on every machine.
    _say(f"Running a plain Keras script under `samestep run`, on 1 and on {DEVICES} devices.")
    scripts = {count: _start_script(count) for count in (1, DEVICES)}
    digests = {count: _digest_from(process) for count, process in scripts.items()}
    devices = mesh.connect(DEVICES).devices
    digits = datasets.load_digits()
    x, y = digits.data[: BATCH * STEPS] / 16, digits.target[: BATCH * STEPS]

    _say(f"Training {STEPS} steps in float64 on 1 and {DEVICES} devices: samestep, then stock fit.")
    job: dict[str, Any] = {
        "model": _model,
        "optimizer": _optimizer,
        "loss": "sparse_categorical_crossentropy",
    }
    ours = verify((x, y), steps=STEPS, devices=DEVICES, global_batch_size=BATCH, **job).drift
    start, one = _stock_fit(x, y, contextlib.nullcontext())
    _, many = _stock_fit(x, y, tf.distribute.MirroredStrategy(list(devices)).scope())

    _say(f"Training a classifier of the digits on {DEVICES} devices.")
    with tempfile.TemporaryDirectory() as folder:
        _write_idx(Path(folder, "digits-images-idx3-ubyte"), digits.images * 255 / 16)
        _write_idx(Path(folder, "digits-labels-idx1-ubyte"), digits.target)
        options = TrainingOptions(Path(folder), out, devices=DEVICES, batch_size=BATCH, epochs=6)
        figures = image.train(options, model="cnn", width=16, augment="none") or {}
    return {"drift": ours, "stock_drift": drift(start, one, many), "digests": digests, **figures}


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _start_script(devices: int) -> subprocess.Popen[str]:
    options = ["--devices", str(devices), "--virtual-devices", str(DEVICES)]
    return subprocess.Popen(
        [sys.executable, "-m", "samestep", "run", *options, "-m", "samestep.recipes.demo_script"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def _digest_from(process: subprocess.Popen[str]) -> str:
    printed, notes = process.communicate()
    if process.returncode:
        raise SamestepError(f"The demo's script failed. Run `samestep doctor`.\n{notes}")
    _say(notes.splitlines()[-1])
    return printed.strip()


def _model() -> keras.Model:
    hidden = [layers.Dense(64), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, activation="softmax")])


def _optimizer() -> keras.Optimizer:
    return keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=1.0)


def _stock_fit(x: np.ndarray, y: np.ndarray, scope: Any) -> tuple[list[Any], list[Any]]:
    """The weights before and after, from the same seed and on the same batches each time."""
    with building.precision("float64"), building.seeded(0):
        with scope:
            model = _model()
            model.compile(_optimizer(), "sparse_categorical_crossentropy")
        start = model.get_weights()
        model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0)
    return start, model.get_weights()


def _write_idx(path: Path, array: np.ndarray) -> None:
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(header + array.astype(np.uint8).tobytes())
