"""An eager ResNet loop and an eager MLP loop, under plain Python and under `samestep run`.

    python benchmarks/eager_loops.py [ROUNDS]

The contenders take turns, each in a new process on all cores, with oneDNN on.
"""

import os
import statistics
import subprocess
import sys
import time

RUN = ["-m", "samestep", "run", "--quiet"]
WAYS = {"python": [], "run": RUN, "run --devices 2": [*RUN, "--devices", "2"]}


def resnet(keras):
    layers = keras.layers

    def normalized(x):
        return layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same", use_bias=False)(x))

    x = keras.ops.relu(normalized(images := keras.Input((32, 32, 3))))
    for _ in range(4):
        x = keras.ops.relu(x + normalized(keras.ops.relu(normalized(x))))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x))), 15


def mlp(keras):
    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((784,)), *layers]), 200


def seconds_for_a_step(name):
    import keras
    import numpy as np
    import tensorflow as tf

    (model, steps), optimizer = {"ResNet": resnet, "MLP": mlp}[name](keras), keras.optimizers.Adam()
    x, y = tf.random.normal([64, *model.input_shape[1:]]), tf.constant(np.arange(64) % 10)
    loss_of, times = keras.losses.SparseCategoricalCrossentropy(from_logits=True), []
    for _ in range(steps):
        start = time.perf_counter()
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        float(loss)
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def main(rounds=5):
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    for name in ("ResNet", "MLP"):
        times = {way: [] for way in WAYS}
        for way in list(WAYS) * rounds:
            command = [sys.executable, *WAYS[way], __file__, name]
            done = subprocess.run(command, env=environment, capture_output=True, check=True)
            times[way].append(float(done.stdout))
        medians = {way: statistics.median(own) for way, own in times.items()}
        ratios = (f"{way}: {medians['python'] / medians[way]:.2f}" for way in list(WAYS)[1:])
        print(f"{name}: {1000 * medians['python']:.1f} ms; times as fast under", ", ".join(ratios))


if __name__ == "__main__":
    if sys.argv[1:] and not sys.argv[1].isdecimal():
        print(seconds_for_a_step(sys.argv[1]))
    else:
        main(*map(int, sys.argv[1:]))
