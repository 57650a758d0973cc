"""`samestep.enable`."""

import atexit
import os
import sys
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from samestep import callers
from samestep.cluster import mesh, topology
from samestep.compat import patching, scripts
from samestep.errors import InputError
from samestep.kernels import batch_norm, fused_optimizers
from samestep.passes import recomputing
from samestep.runtime import copies
from samestep.script import chief, fitting, one_device, seeds, strategies
from samestep.script.calls import Functions
from samestep.script.session import Session
from samestep.storage.files import local_path
from samestep.validation import whole

_enabled_with: tuple[Any, ...] | None = None


def enable(
    devices: int | None = None,
    *,
    directory: str | os.PathLike[str] | None = None,
    virtual_devices: int | None = None,
    shard_optimizer: bool = False,
) -> None:
    """Spread this process's Keras and `tf.function` steps over devices, keeping their meaning.

    It is what `samestep run` does, for a notebook. Call it before any tensor or model is made.

    Args:
        devices: How many to use on this worker. By default every GPU, else one CPU. With no GPU,
            this many logical CPU devices.
        directory: A run folder for `metrics.jsonl`, the report and checkpoints. When the program
            runs again, its calls of `fit` resume from it.
        virtual_devices: Define the job as this many slices of each batch. The weights then have
            the same bits on any number of devices up to that.
        shard_optimizer: Let each replica keep and update only its share of the optimizers' state
            (ZeRO stage 1), to save memory.
    """
    global _enabled_with
    devices = whole("devices", devices, least=1, optional=True)
    virtual_devices = whole("virtual_devices", virtual_devices, least=1, optional=True)
    folder: Path | None = None if directory is None else local_path(directory).absolute()
    if _enabled_with is not None:
        if _enabled_with != (devices, folder, virtual_devices, shard_optimizer):
            callers.warn(
                "samestep is already enabled, and keeps its first settings. To change them, "
                "restart Python."
            )
        return
    if keras.backend.backend() != "tensorflow":
        callers.warn(
            f"Keras runs on {keras.backend.backend()} here. samestep spreads only TensorFlow, so "
            "it does nothing."
        )
        return
    if virtual_devices and devices and devices > virtual_devices:
        raise InputError(
            f"There are {devices} devices but only {virtual_devices} virtual devices to deal "
            f"out. Use at most {virtual_devices} devices."
        )

    mesh.prepare(devices, repeatable=bool(virtual_devices))
    seed = seeds.choose(folder)
    session = Session(devices, virtual_devices, folder, seed)
    if seed is not None:
        tf.random.set_seed(seed)
    _enabled_with = devices, folder, virtual_devices, shard_optimizer

    copies.watch_for_changes()
    functions = Functions(session)
    strategies.stand_in()
    scripts.iterate_over_datasets()
    patching.install(
        [
            scripts.function_calls(functions.call),
            scripts.setting_the_seed(functions.set_seed),
            *strategies.configuration_patches(devices or 1),
            *fitting.patches(session, functions),
            *one_device.patches(session),
            *batch_norm.patches(apart=(virtual_devices or 1) > 1, tapes=1),
            *fused_optimizers.patches(),
            *recomputing.patches(only_where_keras_fails=True),
            *([(keras.Optimizer, "__init__", session.note_optimizer)] if shard_optimizer else []),
            *([] if topology.is_chief() else chief.patches()),
        ]
    )
    atexit.register(_finish, session)


def _finish(session: Session) -> None:
    session.close()
    if topology.is_chief():
        print(f"samestep: {session.summary()}", file=sys.stderr)
