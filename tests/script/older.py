"""What the scripts for Keras 2 and TensorFlow 1 share."""

import importlib
import sys

import tensorflow as tf

OWN = tf.__version__.startswith("2.15.")  # Its `keras` is Keras 2.
keras2 = importlib.import_module("keras" if OWN else "tf_keras")

v1 = tf.compat.v1
# `tf.layers` looks for this where Keras no longer has it.
_old = importlib.import_module(f"{keras2.__name__}.src.legacy_tf_layers.normalization")
sys.modules[f"{keras2.__name__}.legacy_tf_layers.normalization"] = _old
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
