"""A subclassed model, whose variables exist before their first values do."""

import keras
import numpy as np


class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(2)

    def call(self, x):
        return self.dense(x)


model = Model()
model.compile("sgd", "mse")
model.fit(np.random.rand(24, 3), np.random.rand(24, 2), batch_size=8)
