"""Keras's `fit` in graph mode, with resource variables."""

from common import X
from older import keras2

model = keras2.Sequential([keras2.layers.Dense(5, "tanh", input_dim=6), keras2.layers.Dropout(0.2)])
model.add(keras2.layers.Dense(3))
model.compile("adam", "mse")
history = model.fit(X, X[:, :3], batch_size=9, epochs=2, verbose=0, shuffle=False)
result = [history.history, model.get_weights()]
