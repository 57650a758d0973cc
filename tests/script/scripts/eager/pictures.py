"""Convolutions, a schedule, and an evaluation between the steps."""

import keras
import tensorflow as tf
from common import IMAGES, LOGITS, Y, descend
from keras import layers

model = keras.Sequential([layers.Conv2D(3, 2), layers.BatchNormalization(), layers.ReLU()])
for layer in (layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3)):
    model.add(layer)
optimizer, scores = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.2, 10)), []
for _ in range(8):
    with tf.GradientTape() as tape:
        loss = LOGITS(Y, model(IMAGES, training=True))
    descend(optimizer, tape, loss, model)
    scores.append(model(IMAGES[:5]).numpy())
result = [model.weights, scores]
