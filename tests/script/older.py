"""What the scripts for Keras 2 and TensorFlow 1 share."""

import importlib
import sys

import tensorflow as tf
import tf_keras as keras2

v1 = tf.compat.v1
# `tf.layers` looks for this where tf_keras no longer has it.
sys.modules["tf_keras.legacy_tf_layers.normalization"] = importlib.import_module(
    "tf_keras.src.legacy_tf_layers.normalization"
)
keras2.backend.set_floatx("float64")


def dense2(outputs, *middle):
    first = keras2.layers.Dense(5, "tanh", input_dim=6)
    return keras2.Sequential([first, *middle, keras2.layers.Dense(outputs)])


def cross_entropy(labels, logits):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def started():
    session = v1.Session(config=v1.ConfigProto(allow_soft_placement=True))
    session.run(v1.global_variables_initializer())
    return session


def values(session):
    return session.run(v1.global_variables())
