"""What stock TensorFlow and Keras on JAX share: the input pipelines, and `fit`."""

import functools
import importlib

import keras
import tensorflow as tf
from workloads import JPEG_INPUT

# For their models. TensorFlow is imported by now, so samestep changes none of its settings.
for recipe in "image", "gan", "translate":
    importlib.import_module(f"samestep.recipes.{recipe}.recipe")


def dataset(trial, arrays, *, tuned):
    batch = trial.workload.batch
    if arrays is not None:
        rows = tf.data.Dataset.from_tensor_slices(arrays)
    else:
        options = {"image_size": (JPEG_INPUT, JPEG_INPUT), "seed": 0, "verbose": False}
        if not tuned:
            return keras.utils.image_dataset_from_directory(
                trial.folder, batch_size=batch, **options
            )
        rows = keras.utils.image_dataset_from_directory(trial.folder, batch_size=None, **options)
        rows = rows.map(lambda x, y: (tf.cast(x, tf.uint8), y)).cache()
    shuffled = rows.shuffle(trial.workload.rows, seed=0)
    return shuffled.batch(batch, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def parts_of(model):
    """Each loss's own model. One Adam over both of a GAN's models does what two would."""
    return model if isinstance(model, dict) else {"loss": model}


def seed_the_noise():
    """The GAN's step draws without a seed, which stock Keras cannot do on replicas or on JAX."""
    generator = keras.random.SeedGenerator(0)
    keras.random.normal = functools.partial(keras.random.normal, seed=generator)
    return generator


def mean(loss):
    if not isinstance(loss, tuple):
        return keras.ops.mean(loss)
    values, weights = loss[0], keras.ops.cast(loss[1], "float32")
    return keras.ops.sum(values * weights) / keras.ops.sum(weights)


class OwnStep(keras.Model):
    """For a subclass to give a `train_step`."""

    def __init__(self, model, step):
        super().__init__()
        self.parts, self.noise = parts_of(model), seed_the_noise()
        self.losses_of = lambda batch: step(model, batch, True)
        self.built = True

    def call(self, x):
        return x


def compiled(workload, own_step, **options):
    model, loss = workload.keras_model(), None
    if workload.has_own_step:
        model = own_step(model, workload.step())
    else:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(workload.keras_optimizer(), loss, **options)
    model.optimizer.build(model.trainable_variables)
    return model


def fit(trial, model, data):
    """A `fit` for each epoch, so that closing its iterator is not timed, which can take long."""
    options = {"verbose": 0}
    if isinstance(data, tf.data.Dataset):
        options["shuffle"] = False
    else:
        options["batch_size"] = trial.workload.batch
    data = data if isinstance(data, tuple) else (data,)
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=trial.stepped)
    while True:
        model.fit(*data, callbacks=[clock], **options)
        trial.epoch_ended()
        clock = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: trial.begin(), on_epoch_end=trial.stepped
        )
