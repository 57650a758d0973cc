"""The loop of TensorFlow's tutorial, with batch norm, dropout, metrics and joined tensors."""

import keras
import tensorflow as tf
from common import LOGITS, batches, classifier, descend
from keras import layers

model = classifier(layers.BatchNormalization(), layers.Dropout(0.3))
optimizer, accuracy = keras.optimizers.Adam(0.01), keras.metrics.SparseCategoricalAccuracy()
for x, y in batches(9).repeat(5):
    with tf.GradientTape() as tape:
        logits = model(x, training=True)
        loss = LOGITS(y, logits) + tf.reduce_mean(tf.concat([logits, logits[:, :1] ** 2], 1)) / 9
    descend(optimizer, tape, loss, model)
    accuracy.update_state(y, logits)
result = [model.weights, accuracy.result()]
