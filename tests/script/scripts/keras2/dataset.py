"""A Dataset whose batches have a fixed size, and several steps in each call."""

import tensorflow as tf
from common import X, Y
from older import dense2, keras2

model = dense2(3)
loss = keras2.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile("rmsprop", loss, steps_per_execution=2)
data = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(7, drop_remainder=True)
model.fit(data, steps_per_epoch=4, epochs=2, verbose=0)
result = model.weights
