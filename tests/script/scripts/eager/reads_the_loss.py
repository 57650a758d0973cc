"""Python reads the loss before the gradient, and chooses by it."""

import keras
import tensorflow as tf
from common import LOGITS, X, Y, classifier, descend

model, optimizer = classifier(), keras.optimizers.SGD(0.3, momentum=0.9)
for _ in range(12):
    with tf.GradientTape() as tape:
        loss = LOGITS(Y, model(X))
        if float(loss) > 1:
            loss = loss * 2
    descend(optimizer, tape, loss, model)
result = model.weights
