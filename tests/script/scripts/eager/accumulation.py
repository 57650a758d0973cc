"""Gradients are added up over two batches, and clipped."""

import keras
import tensorflow as tf
from common import LOGITS, X, Y, classifier

model, optimizer, total = classifier(), keras.optimizers.SGD(0.2), None
for step in range(12):
    with tf.GradientTape() as tape:
        loss = LOGITS(Y, model(X + step / 10))
    gradients = tape.gradient(loss, model.trainable_weights)
    if total is None:
        total = gradients
        continue
    clipped, _ = tf.clip_by_global_norm(list(map(tf.add, total, gradients)), 0.5)
    optimizer.apply(clipped, model.trainable_weights)
    total = None
result = model.weights
