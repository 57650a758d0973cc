"""Keras's own `fit`, asked to run eagerly."""

import keras
from common import LOGITS, X, Y, classifier
from keras import layers

model = classifier(layers.Dropout(0.2))
model.compile(keras.optimizers.Adam(0.01), LOGITS, metrics=["accuracy"], run_eagerly=True)
history = model.fit(X, Y, batch_size=9, epochs=5, verbose=0, shuffle=False)
result = [model.weights, history.history]
