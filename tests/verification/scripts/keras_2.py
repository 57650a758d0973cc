"""No seed, an embedding, and two batches in each call of the train function."""

import numpy as np
import tf_keras as keras
from tf_keras import layers

model = keras.Sequential(
    [layers.Embedding(20, 8), layers.Dense(8), layers.BatchNormalization(), layers.Dense(1)]
)
model.compile("adam", "mse", steps_per_execution=2)
model.fit(np.random.randint(0, 20, (96, 5)), np.random.rand(96, 5, 1), batch_size=8)
