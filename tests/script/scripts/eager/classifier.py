"""The loop of TensorFlow's tutorial, with batch norm, dropout and metrics."""

import keras
import tensorflow as tf
from common import LOGITS, batches, classifier, descend
from keras import layers

model = classifier(layers.BatchNormalization(), layers.Dropout(0.3))
optimizer, accuracy = keras.optimizers.Adam(0.01), keras.metrics.SparseCategoricalAccuracy()
for x, y in batches(9).repeat(5):
    with tf.GradientTape() as tape:
        logits = model(x, training=True)
        loss = LOGITS(y, logits)
    descend(optimizer, tape, loss, model)
    accuracy.update_state(y, logits)
result = [model.weights, accuracy.result()]
