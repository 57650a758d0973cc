"""An iterator runs to its end, and its labels are fetched too."""

import contextlib

import tensorflow as tf
from common import X, Y
from older import cross_entropy, started, v1, values

iterator = v1.data.make_initializable_iterator(v1.data.Dataset.from_tensor_slices((X, Y)).batch(9))
x, y = iterator.get_next()
counter = v1.train.get_or_create_global_step()
loss = cross_entropy(y, v1.layers.dense(v1.layers.dense(x, 5, tf.tanh), 3))
rate = v1.train.exponential_decay(tf.constant(0.1, tf.float64), counter, 2, 0.5)
step, seen = v1.train.RMSPropOptimizer(rate).minimize(loss, counter), []
with started() as session:
    for _ in range(2):
        session.run(iterator.initializer)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                seen += session.run([step, loss, y])[1:]
    result = [seen, values(session)]
