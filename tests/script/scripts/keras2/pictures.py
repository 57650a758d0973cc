"""Convolutions, pooling and layer normalization."""

from common import IMAGES, X
from older import keras2

model = keras2.Sequential([keras2.layers.Conv2D(3, 2), keras2.layers.LayerNormalization()])
model.add(keras2.layers.GlobalAveragePooling2D())
model.compile(keras2.optimizers.legacy.SGD(0.1, 0.9), "mse")
model.fit(IMAGES, X[:, :3], batch_size=9, epochs=2, verbose=0, shuffle=False)
result = [model.weights, model.predict(IMAGES, verbose=0)]
