"""samestep, with its defaults."""

import importlib
import sys
from pathlib import Path

import samestep  # isort: skip

import keras
from workloads import JPEG_INPUT

from samestep.formats.images import open_images
from samestep.recipes.gan import recipe as gan  # noqa: F401 (importing is not timed)
from samestep.recipes.image import recipe as image  # noqa: F401 (importing is not timed)
from samestep.recipes.translate import recipe as translate  # noqa: F401 (importing is not timed)
from samestep.trainer.job.steps import Steps


def trainer_for(workload, **options):
    if workload.has_own_step:
        options["step"] = workload.step()
    else:
        options["loss"] = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def optimizer():
        if workload.name == "dcgan":
            return {name: workload.keras_optimizer() for name in ("generator", "discriminator")}
        return workload.keras_optimizer()

    options.setdefault("global_batch_size", workload.batch)
    return samestep.Trainer(model=workload.keras_model, optimizer=optimizer, **options)


def train(trial, *, connected=True, virtual=False, without=None):
    """`without` names one of the modules of quicker kernels, to measure what it gives."""
    workload, options = trial.workload, {"devices": trial.devices}
    data = None if workload.name == "jpeg" else workload.arrays()
    if connected:
        trial.use_tf_config()
    else:  # Each trains alone on its share: the most that the cores could give.
        workers = len(trial.addresses)
        options["global_batch_size"] = workload.batch // workers
        data = tuple(array[trial.rank :: workers] for array in data)
    if virtual:
        options["virtual_devices"] = trial.devices * len(trial.addresses)
    if without:
        importlib.import_module(f"samestep.kernels.{without}").patches = lambda **_: []

    # A callback on each batch would make the trainer run one step at a time.
    run = Steps.run
    Steps.run = lambda *args: (run(*args), trial.stepped())[0]

    trial.begin()
    trainer = trainer_for(workload, **options)
    if data is None:
        data = open_images(Path(trial.folder), size=JPEG_INPUT)
    ended = keras.callbacks.LambdaCallback(on_epoch_end=trial.epoch_ended)
    trainer.fit(data, epochs=sys.maxsize, callbacks=[ended], verbose=False)
