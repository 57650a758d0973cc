"""The scripts of the stock contenders, written for one device, under `samestep run`."""

import dataclasses

import samestep  # isort: skip

import numpy as np
import on_keras
import on_tensorflow
import tensorflow as tf

import samestep.script.enabling  # (importing is not timed)


def fit(trial):
    trial.use_tf_config()
    samestep.enable(trial.devices)
    on_tensorflow.fit(dataclasses.replace(trial, devices=1), tuned=True, own_devices=False)


def arithmetic(trial):
    """No training: as many operations as its products and convolutions, in large products alone."""
    workload, side = trial.workload, 512
    samestep.enable(1)
    arrays = None if workload.name == "jpeg" else workload.arrays()
    batch = on_keras.dataset(trial, arrays, tuned=False).take(1)
    on_keras.compiled(workload, on_tensorflow.OwnStep).fit(batch, verbose=0, shuffle=False)
    (account,) = samestep.script.enabling._session.accounts
    count = round(account.flops * workload.steps / (4 * side**3))

    @tf.function
    def products(x, y, weights):
        for _ in tf.range(count):  # Two chains, so that no core waits for another.
            x, y = x @ weights, y @ weights
        return x[0, 0] + y[0, 0]

    matrices = [tf.constant(np.full((side, side), n / side, "float32")) for n in (2, 3, 1)]
    while True:
        float(products(*matrices))
        trial.stepped()
        trial.epoch_ended()


def eager(trial):
    samestep.enable(trial.devices)
    on_tensorflow.eager(trial)
