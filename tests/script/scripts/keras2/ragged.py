"""tf_keras on ragged batches of a fixed size, with its own LayerNormalization."""

import tensorflow as tf
from common import SENTENCES, Y
from older import keras2 as keras

layers = keras.layers
model = keras.Sequential(
    [
        keras.Input((None,), dtype="int32", ragged=True),
        layers.Embedding(10, 4),
        layers.Lambda(lambda rows: tf.reduce_mean(rows, 1)),
        layers.Dense(5, "tanh"),
        layers.LayerNormalization(),
        layers.Dense(3),
    ]
)
model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
rows = tf.data.Dataset.from_tensor_slices((tf.ragged.constant(SENTENCES), Y))
history = model.fit(rows.batch(9, drop_remainder=True), epochs=2, verbose=0).history
result = [history["loss"], model.get_weights()]
