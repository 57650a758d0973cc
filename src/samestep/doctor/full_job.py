"""One check of `samestep doctor --full`, named by the argument. Prints a line of JSON."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.cluster import devices as local
from samestep.doctor.job import build_model, split_a_single_gpu
from samestep.exporting.keras_model import export
from samestep.trainer.trainer import Trainer
from samestep.trainer.verify import verify

_ROWS_ON_A_DEVICE, _TIMED_STEPS = 64, 30
_LOAD = """
import json, sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
outputs = model.signatures["serving_default"](x=tf.constant(json.loads(sys.argv[2])))
print(json.dumps([output.numpy().tolist() for output in outputs.values()]))
"""


def build_rnn() -> keras.Model:
    layers = [keras.layers.GRU(8), keras.layers.Dense(4)]
    return keras.Sequential([keras.Input((5, 3), name="x"), *layers])


def _rows(count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    return generator.normal(size=(count, *shape)).astype("float32"), generator.integers(
        4, size=count
    )


def _job(**changes: Any) -> dict[str, Any]:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return {
        "model": build_model,
        "optimizer": lambda: keras.optimizers.SGD(0.1),
        "loss": loss,
    } | changes


def _devices() -> int:
    return len(tf.config.list_logical_devices("GPU")) or 4


def _compare(shape: tuple[int, ...] = (8, 8, 3), **changes: Any) -> tuple[bool, str]:
    """One device against all, with the kernels of a real run and an uneven last batch."""
    size = 8 * _devices()
    result = verify(
        _rows(3 * size - 1, shape), own_precision=True, global_batch_size=size, **_job(**changes)
    )
    return result.ok, str(result)


def _export() -> tuple[bool, str]:
    model, (x, _) = build_rnn(), _rows(2, (5, 3))
    with tempfile.TemporaryDirectory() as folder:
        path = export(model, f"{folder}/model", example={"x": x}).path
        command = [sys.executable, "-P", "-c", _LOAD, str(path), json.dumps(x.tolist())]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        printed = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, check=True
        ).stdout
    error = float(np.abs(np.array(json.loads(printed.splitlines()[-1])) - model(x)).max())
    return error < 1e-5, f"without a GPU, an exported GRU's outputs differ by {error:.1e}"


def _scaling() -> tuple[bool, str]:
    rates = {}
    for devices in (1, _devices()):
        size = _ROWS_ON_A_DEVICE * devices
        trainer, data = (
            Trainer(global_batch_size=size, devices=devices, **_job()),
            _rows(size * _TIMED_STEPS, (8, 8, 3)),
        )
        trainer.fit(data, epochs=1, verbose=False)
        start = time.perf_counter()
        trainer.fit(data, epochs=2, verbose=False)
        rates[devices] = size * _TIMED_STEPS / (time.perf_counter() - start)
    return True, "examples a second: " + ", ".join(
        f"{rate:,.0f} on {n}" for n, rate in rates.items()
    )


CHECKS: dict[str, Callable[[], tuple[bool, str]]] = {
    "Equal bits": lambda: _compare(virtual_devices=2 * _devices()),
    "Mixed precision": lambda: _compare(precision="mixed_float16", loss_scale=128),
    "RNN": lambda: _compare((5, 3), model=build_rnn),
    "Step under XLA": lambda: _compare(jit_compile=True),
    "Export": _export,
    "Scaling": _scaling,
}

if __name__ == "__main__":
    split_a_single_gpu()
    local.prepare(None)
    if sys.argv[1] == "Equal bits":
        local.make_kernels_repeatable()
    # TF32's rounding would hide a fault that is smaller than it.
    tf.config.experimental.enable_tensor_float_32_execution(sys.argv[1] == "Scaling")
    ok, summary = CHECKS[sys.argv[1]]()
    print(json.dumps({"ok": ok, "summary": summary}))
