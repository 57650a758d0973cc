"""No seed. Adam makes steps of the first bias's gradient, which is nothing but rounding."""

import keras
import numpy as np
from keras import layers

model = keras.Sequential(
    [
        layers.Conv2D(8, 3, name="first"),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(3),
    ]
)
model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(True))
model.fit(np.random.rand(96, 12, 12, 3), np.random.randint(0, 3, 96), batch_size=16)
