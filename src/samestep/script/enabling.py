"""`samestep.enable`."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from samestep import callers
from samestep.cluster import mesh
from samestep.cluster.gpus import choose as choose_gpus
from samestep.compat import models, patching, scripts, versions
from samestep.compat.pipelines import has_global_seed
from samestep.errors import InputError, SamestepError
from samestep.kernels import batch_norm, batched_gathers, convolutions, fused_optimizers
from samestep.partition.placement import Resources
from samestep.passes import recomputing
from samestep.runs import seeds
from samestep.runtime import copies
from samestep.script import accounts, chief, look_ahead, strategies
from samestep.script.calls import Functions
from samestep.script.counts import counts
from samestep.script.eager.recorder import Recorder
from samestep.script.eager.replays import Replays
from samestep.script.fitting import Fitting
from samestep.script.journal import Journal
from samestep.script.pipelines import Pipelines
from samestep.script.resume.fits import Fits
from samestep.script.resume.keeper import Keeper
from samestep.script.session import Session, Telling
from samestep.script.tf1.sessions import Sessions
from samestep.storage import working_copy
from samestep.validation import whole

_enabled_with: tuple[Any, ...] | None = None
_session: Session | None = None


def enable(
    devices: int | None = None,
    *,
    directory: str | os.PathLike[str] | None = None,
    micro_batches: int = 1,
    virtual_devices: int | None = None,
    shard_optimizer: bool = False,
    shard_weights: bool = False,
    memory_per_device: int | str | None = None,
    gpus: str | Iterable[int] | None = None,
    seed: int | None = None,
    fresh: bool = False,
    verify: bool = True,
    explain: bool = False,
    profile: bool = False,
    quiet: bool = False,
) -> None:
    """Spread this process's Keras and `tf.function` steps over devices, keeping their meaning.

    It is what `samestep run` does, for a notebook. Call it before any tensor or model is made.

    Args:
        devices: How many to use on this worker. By default every GPU, else one CPU. With no GPU,
            this many logical CPU devices.
        directory: A run folder for `metrics.jsonl`, the report and checkpoints, which may be an
            s3:// or gs:// URL. When the program runs again, its training resumes from it.
        micro_batches: Run each device's rows in this many parts, to save memory.
        virtual_devices: Define the job as this many slices of each batch. The weights then have
            the same bits on any number of devices up to that.
        shard_optimizer: Let each replica keep and update only its share of the optimizers' state
            (ZeRO stage 1), to save memory.
        shard_weights: Let each keep only its share of the weights and their gradients too (ZeRO
            stage 3).
        memory_per_device: What a step may use, in bytes or as in "12GiB". By default, all that is
            free. A step that needs more gets micro-batches or sharding by itself.
        gpus: Which GPUs to use, by their numbers in `nvidia-smi`.
        seed: Stands in for the seeds that the program leaves out. With a `directory` or several
            workers, the default is the folder's, or else a new one.
        fresh: Do not resume what the run folder holds. It is kept.
        verify: Whether the first call of each traced function is also run on one device, and
            compared.
        explain: At the end, print what `samestep.status` gives.
        profile: At the end, print where a step's time went. A TensorBoard trace of a few steps goes
            to the run folder, or else to a temporary one.
        quiet: Print only warnings and errors.
    """
    global _enabled_with, _session
    resources = Resources.checked(
        devices, micro_batches, virtual_devices, shard_optimizer, shard_weights, memory_per_device
    )
    devices, virtual_devices = resources.devices, resources.virtual_devices
    seed = whole("seed", seed, least=0, optional=True)
    folder = None if directory is None else working_copy.local_folder(directory).absolute()
    settings = resources, folder, seed, fresh
    if _enabled_with is not None:
        if _enabled_with != settings:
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

    choose_gpus(gpus)
    if own_seeds := seeds.choose(folder, seed, fresh):
        own_seeds.install(is_seeded=has_global_seed())
        if own_seeds.is_global:
            tf.random.set_seed(own_seeds.seed)
    chief.write_files_once()
    mesh.prepare(devices, repeatable=bool(virtual_devices))
    traces = None
    if profile:
        traces = (
            folder / "tensorboard" if folder else Path(tempfile.mkdtemp(prefix="samestep-trace-"))
        )
    session = Session(resources, own_seeds, Telling(verify, explain, quiet, traces))
    fits = _keep_a_run(session, folder, fresh) if folder else None
    _enabled_with, _session = settings, session
    if own_seeds and not counts.is_child:
        session.say(f"the seed is {own_seeds.seed}, wherever the script sets none.")

    copies.watch_for_changes()
    functions = Functions(session, fits)
    fitting = Fitting(session, functions, fits)
    recorder = Recorder(Replays(session, functions, fits))
    functions.around_a_call = recorder.paused
    session.on_close.append(recorder.end_step)
    is_repeatable = not own_seeds.is_global if own_seeds else bool(virtual_devices)
    strategies.stand_in()
    scripts.iterate_over_datasets()
    patching.install(
        [
            scripts.function_calls(functions.call),
            scripts.setting_the_seed(functions.set_seed),
            *look_ahead.patches(),
            *(Pipelines(own_seeds).patches() if is_repeatable else []),
            *Sessions(session, has_a_run_folder=bool(folder)).patches(),
            *batched_gathers.patches(),
            *convolutions.patches(),
            *session.budget.patches(),
        ]
    )
    if versions.keras_is_recent():
        patching.install([*fitting.keras_3_patches(), *_kernels(recorder, virtual_devices or 0)])
    models.after_keras_2(fitting.keras_2_patches)
    models.patch_optimizers(*[("__init__", session.note_optimizer)] * 2)
    recorder.install()


def _kernels(recorder: Recorder, virtual_devices: int) -> list[patching.Patch]:
    """In place of some of Keras 3's layers and optimizers."""

    def fuses_norms_eagerly() -> bool:
        return not virtual_devices and recorder.may_fuse_norms()

    return [
        *batch_norm.patches(apart=virtual_devices > 1, tapes=1, eagerly=fuses_norms_eagerly),
        *fused_optimizers.patches(eagerly=recorder.is_recording),
        *recomputing.patches(only_where_keras_fails=True),
    ]


class Status(str):
    """A notebook shows it as it is printed."""

    def __repr__(self) -> str:
        return str(self)


def status() -> Status:
    """What samestep has done so far with each traced function, as `run --explain` prints it."""
    if _session is None:
        return Status("samestep is not enabled. Call samestep.enable() before you build a model.")
    return Status(f"{accounts.text(_session.accounts)}\n{_session.summary()}")


def close() -> None:
    """End the run before Python exits, so that a failure can decide the exit code."""
    if _session is not None:
        _session.close()


def _keep_a_run(session: Session, folder: Path, fresh: bool) -> Fits:
    try:
        journal = Journal(
            folder, session.settings, fresh, lambda: session.placement, session.accounts
        )
    except SamestepError:
        session.is_closing = True  # There is nothing to sum up.
        raise
    fits = Fits(Keeper(session, journal))
    session.on_close.append(fits.close)
    norms = fits.keeper.norms
    patching.install([(tf.data.Dataset, "__iter__", fits.iterate)])
    models.patch_optimizers(("apply", norms.apply), ("apply_gradients", norms.apply_gradients))
    return fits
