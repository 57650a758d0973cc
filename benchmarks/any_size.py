"""What micro-batches save and cost, and how good the memory estimate is.

    python benchmarks/any_size.py [micro] [start] [estimate]

Each model's `train_step` runs through the engine, with the kernels that `samestep run` uses. Memory
is the peak of TensorFlow's allocator on a CPU, and time is the processor's.
"""

import os
import statistics
import sys
import time

os.environ |= {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_ENABLE_ONEDNN_OPTS": "1"}
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from samestep.cluster import mesh
from samestep.compat import patching
from samestep.kernels import batch_norm, fused_optimizers
from samestep.partition.placement import Placement
from samestep.partition.rewrite import Input
from samestep.runtime import room, spread, tuning


def stack(shape, rows, *parts, dtype="float32"):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *parts, layers.Dense(10)])
    return model, rows


def perceptron(norm=False, width=256, rows=8192):
    def block():
        middle = [layers.BatchNormalization()] * norm
        return layers.Dense(width), *middle, layers.Activation("tanh"), layers.Dropout(0.1)

    return stack((width,), rows, *(layer for _ in range(6) for layer in block()))


def convolutional(kind=layers.Conv2D):
    convolutions = [kind(16, 3, padding="same", activation="relu") for _ in range(8)]
    return stack((32, 32, 3), 128, *convolutions, layers.GlobalAveragePooling2D())


def resnet():
    def normalized(x):
        return layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same", use_bias=False)(x))

    x = ops.relu(normalized(images := keras.Input((32, 32, 3))))
    for _ in range(9):
        x = ops.relu(x + normalized(ops.relu(normalized(x))))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x))), 64


def transformer():
    x = layers.Embedding(10, 64)(tokens := keras.Input((64,), dtype="int32"))
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "relu")(x)))
    return keras.Model(tokens, layers.Dense(10)(x[:, 0])), 128


def u_net():
    x, skipped = (images := keras.Input((32, 32, 3))), []
    for width in (16, 32):
        skipped.append(layers.Conv2D(width, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(skipped[-1])
    for earlier in reversed(skipped):
        x = ops.concatenate([layers.Conv2DTranspose(16, 2, 2, activation="relu")(x), earlier], -1)
    return keras.Model(images, layers.Dense(10)(layers.Flatten()(x))), 256


MODELS = {
    "perceptron": perceptron,
    "convolutional": convolutional,
    "Transformer": transformer,
    "perceptron with batch norm": lambda: perceptron(norm=True),
    "ResNet-20": resnet,
    "wide perceptron": lambda: perceptron(width=2048, rows=32),
    "separable convolutions": lambda: convolutional(layers.SeparableConv2D),
    "U-Net": u_net,
    "LSTM": lambda: stack((50, 32), 256, layers.LSTM(128)),
    "embedding": lambda: stack(
        (100,), 1024, layers.Embedding(50_000, 64), layers.GlobalMaxPooling1D(), dtype="int32"
    ),
}


class Step:
    def __init__(self, name):
        model, self.rows = MODELS[name]()
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.optimizer.build(model.trainable_weights)
        x = np.random.uniform(0, 9, (self.rows, *model.input_shape[1:]))
        batch = tf.cast(x, model.inputs[0].dtype), tf.zeros([self.rows], tf.int32)
        specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in batch]
        step = tf.function(lambda x, y: model.train_step((x, y)), autograph=False)
        self.model, self.concrete = model, step.get_concrete_function(*specs)
        self.given = [*batch, *self.concrete.captured_inputs]

    def program(self, parts):
        placement = Placement(mesh.connect(1), parts)
        engine = spread.Spread(self.concrete, placement, tuning.choose(placement))
        inputs = Input(0), Input(0), *map(spread.describe, self.given[2:])
        program = engine.program(inputs, self.rows)
        program(self.given, self.rows)
        return program

    def measure(self, program, calls=3):
        """The bytes that a call needs beside the variables and the batch, and its seconds."""
        tf.config.experimental.reset_memory_stats("CPU:0")
        before, seconds = tf.config.experimental.get_memory_info("CPU:0")["current"], []
        for _ in range(calls):
            start = time.process_time()
            program(self.given, self.rows)
            seconds.append(time.process_time() - start)
        peak = tf.config.experimental.get_memory_info("CPU:0")["peak"]
        return peak - before, statistics.median(seconds)


def micro():
    print("| 16 micro-batches over the whole batch | Memory | Time |\n|---|--:|--:|")
    for name in list(MODELS)[:5]:
        step = Step(name)
        ratios = np.divide(*(step.measure(step.program(parts)) for parts in (16, 1)))
        print(f"| {name} | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True)


def start():
    step, seconds = Step("perceptron with batch norm"), {}
    for parts in (4, 2, 64):  # The first fills the caches.
        began = time.process_time()
        program = step.program(parts)
        seconds[parts] = time.process_time() - began - step.measure(program, 1)[1]
    print(f"Start-up: {seconds[2]:.2f} s with 2 slices, and {seconds[64]:.2f} s with 64.")


def estimate():
    print("| Estimate over the allocator's peak | Whole | 4 micro-batches |\n|---|--:|--:|")
    for name in MODELS:
        step, ratios = Step(name), []
        for program in map(step.program, (1, 4)):
            (own,) = room.memory_of(program, step.given, step.rows).on_each_device
            variables = program.variable_bytes
            ratios.append(f"{(variables + own) / (variables + step.measure(program, 1)[0]):.2f}")
        print(f"| {name} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    patching.install([*batch_norm.patches(apart=False, tapes=1), *fused_optimizers.patches()])
    for part in sys.argv[1:] or ["micro", "start", "estimate"]:
        {"micro": micro, "start": start, "estimate": estimate}[part]()
