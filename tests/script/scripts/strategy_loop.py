"""A loop with `strategy.run`, and a `reduce_mean` that is a fault on several replicas."""

import keras
import tensorflow as tf
from common import batches, classifier, descend

strategy = tf.distribute.OneDeviceStrategy("CPU:0")
with strategy.scope():
    model, optimizer, accuracy = (
        classifier(),
        keras.optimizers.SGD(0.1),
        keras.metrics.SparseCategoricalAccuracy(),
    )


def step(x, y):
    with tf.GradientTape() as tape:
        logits = model(x)
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, logits, True))
    descend(optimizer, tape, loss, model)
    accuracy.update_state(y, logits)
    return loss


@tf.function
def distributed_step(batch):
    return strategy.reduce("SUM", strategy.run(step, args=batch), axis=None)


losses = [distributed_step(batch) for batch in strategy.experimental_distribute_dataset(batches(9))]
iterator = strategy.make_dataset_iterator(batches(9))
from_iterator = tf.function(lambda: strategy.experimental_run(lambda pair: step(*pair), iterator))
for _ in range(2):
    iterator.initialize()
    losses.append(from_iterator())
result = [model.weights, losses, accuracy.result()]
