"""The scripts of the stock contenders, written for one device, under `samestep run`."""

import dataclasses

import samestep  # isort: skip

import on_tensorflow

import samestep.script.enabling  # (importing is not timed)


def fit(trial):
    trial.use_tf_config()
    samestep.enable(trial.devices)
    on_tensorflow.fit(dataclasses.replace(trial, devices=1), tuned=True, own_devices=False)


def eager(trial):
    samestep.enable(trial.devices)
    on_tensorflow.eager(trial)
