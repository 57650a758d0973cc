"""The jobs that every contender trains: the same model, data, optimizer and global batch.

Keras is imported late, since each contender first chooses its backend and settings.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 100
WIDTH = 16  # Of the ResNet's first stage.
TOKENS, LENGTH, UNITS = 4000, 10, 256  # The translator's vocabularies, sentences and states.
WORDS, DEPTH, HEADS, BLOCKS = 32, 128, 4, 2  # The Transformer's rows, states and layers.
JPEG_SIDE, JPEG_INPUT, JPEG_CLASSES = 256, 64, 8
SGD, ADAM = {"learning_rate": 0.01, "momentum": 0.9}, {"learning_rate": 2e-4}


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    steps: int  # In an epoch, which is what is timed.

    @property
    def rows(self):
        return self.batch * self.steps

    @property
    def steps_per_execution(self):
        """For Keras. It matters only where steps are short."""
        return {"mlp": 30, "jpeg": 8}.get(self.name, 1)

    @property
    def has_own_step(self):
        return self.name in ("dcgan", "translator")

    @property
    def uses_adam(self):
        return self.has_own_step or self.name == "transformer"

    def arrays(self):
        random = np.random.default_rng(0)
        if self.name == "dcgan":
            return random.integers(0, 256, (self.rows, 32, 32, 3), np.uint8)
        if self.name == "translator":
            ids = random.integers(1, TOKENS, (2, self.rows, LENGTH), np.int32)
            lengths = random.integers(LENGTH - 3, LENGTH + 1, (2, self.rows, 1))
            return tuple(np.where(np.arange(LENGTH) < lengths, ids, 0))
        shape = (256,) if self.name == "mlp" else (32, 32, 3)
        x = random.standard_normal((self.rows, *shape), np.float32)
        if self.name == "transformer":
            x = random.integers(0, TOKENS, (self.rows, WORDS), np.int32)
        return x, random.integers(0, CLASSES, self.rows, np.int32)

    def write_jpegs(self, folder):
        random = np.random.default_rng(0)
        for row in range(self.rows):
            coarse = Image.fromarray(random.integers(0, 256, (24, 24, 3), np.uint8))
            path = Path(folder, str(row % JPEG_CLASSES), f"{row}.jpg")
            path.parent.mkdir(exist_ok=True)
            coarse.resize((JPEG_SIDE, JPEG_SIDE), Image.Resampling.BICUBIC).save(path, quality=90)

    def keras_model(self):
        """Three of them are the recipes' own."""
        import keras
        from keras import layers

        from samestep.recipes.gan import models as gan_models
        from samestep.recipes.image import models as image_models
        from samestep.recipes.translate import model as translate_model

        if self.name == "resnet":
            return image_models.build("resnet18", WIDTH, 32, 3, CLASSES)
        if self.name == "dcgan":
            return gan_models.build(32, 3, 32)
        if self.name == "translator":
            options = {"units": UNITS, "attention": "general", "dropout": 0.25}
            return translate_model.build(TOKENS, TOKENS, **options)
        if self.name == "transformer":
            x = layers.Embedding(TOKENS, DEPTH)(ids := keras.Input((WORDS,), dtype="int32"))
            for _ in range(BLOCKS):
                attended = layers.MultiHeadAttention(HEADS, DEPTH // HEADS)(x, x)
                x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
                mixed = layers.Dense(DEPTH)(layers.Dense(4 * DEPTH, "relu")(x))
                x = layers.LayerNormalization()(x + layers.Dropout(0.1)(mixed))
            return keras.Model(ids, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))
        if self.name == "mlp":
            hidden = [layers.Dense(256, "relu") for _ in range(5)]
            body = [keras.Input((256,)), *hidden, layers.Dropout(0.1)]
            return keras.Sequential([*body, layers.Dense(CLASSES)])
        pixels = [keras.Input((JPEG_INPUT, JPEG_INPUT, 3)), layers.Rescaling(1 / 255)]
        body = [layers.Conv2D(16, 4, 4, activation="relu"), layers.Flatten()]
        return keras.Sequential([*pixels, *body, layers.Dense(JPEG_CLASSES)])

    def keras_optimizer(self):
        import keras

        return keras.optimizers.Adam(**ADAM) if self.uses_adam else keras.optimizers.SGD(**SGD)

    def step(self):
        """A function `(model, batch, training)` that returns unreduced losses by name."""
        import keras

        from samestep.recipes.gan import recipe as gan
        from samestep.recipes.translate import recipe as translate

        def classify(model, batch, training):
            logits = model(batch[0], training=training)
            return {"loss": keras.losses.sparse_categorical_crossentropy(batch[1], logits, True)}

        def translate_only(model, batch, training):  # The peers would not compute its accuracy.
            return {"loss": translate.step(model, batch, training)["loss"]}

        return {"dcgan": gan.step, "translator": translate_only}.get(self.name, classify)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", 128, 150),
        Workload("resnet", 128, 4),
        Workload("dcgan", 64, 8),
        Workload("translator", 128, 4),
        Workload("transformer", 64, 6),
        Workload("jpeg", 128, 24),
    )
}
