"""tf_keras on ragged batches of a fixed size, with its own LayerNormalization."""

import tensorflow as tf
import tf_keras as keras
from common import SENTENCES, Y

keras.utils.set_random_seed(0)
keras.backend.set_floatx("float64")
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
