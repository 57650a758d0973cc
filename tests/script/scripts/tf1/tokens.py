"""An embedding, an unrolled LSTM, and a state that is fed back."""

import numpy as np
import tensorflow as tf
from common import Y
from older import cross_entropy, started, v1, values

tokens, start = v1.placeholder(tf.int32, [None, 3]), v1.placeholder(tf.float64, [None, 8])
embedded = tf.nn.embedding_lookup(v1.get_variable("table", [10, 5], tf.float64), tokens)
cell = v1.nn.rnn_cell.BasicLSTMCell(4, state_is_tuple=False, dtype=tf.float64)
outputs, end = v1.nn.static_rnn(cell, tf.unstack(embedded, axis=1), start)
step = v1.train.AdagradOptimizer(0.3).minimize(cross_entropy(Y, v1.layers.dense(outputs[-1], 3)))
with started() as session:
    state = np.zeros((23, 8))
    for _ in range(5):
        state, _ = session.run(
            [end, step], {tokens: np.random.randint(0, 10, (23, 3)), start: state}
        )
    result = [state, values(session)]
