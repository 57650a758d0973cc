"""On one host too, a collective that a device never joins ends with an error."""

import os
import subprocess
import sys

import pytest

RESET = """
import samestep, keras, numpy as np, tensorflow as tf
from tensorflow.python.eager import context

def fit():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.ones((6, 3)), np.ones(6), verbose=0)

samestep.enable(devices=3)
fit()
context._reset_context()
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
fit()
"""
ABSENT = """
import time, samestep, tensorflow as tf
from samestep.cluster import mesh

replicas = mesh.connect(2)
with replicas.meeting():  # Work that outlasts the limit is no hang.
    end = time.monotonic() + 4
    while time.monotonic() < end:
        pass
print("computed", flush=True)
with replicas.meeting(), tf.device(replicas.devices[0]):
    replicas.group.new_sum()(tf.ones(1))
"""


def fail(program, **variables):
    command = [sys.executable, "-c", program]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 1, done.stderr
    return done


@pytest.mark.slow
def test_a_fit_after_the_context_has_lost_a_device():
    assert "has been reset since, and no longer has /device:CPU:2" in fail(RESET).stderr


@pytest.mark.slow
def test_a_device_that_never_joins():
    done = fail(ABSENT, SAMESTEP_TIMEOUT="2")
    assert done.stdout == "computed\n"
    assert "waited for one of its 2 devices, and got no answer within 2 s" in done.stderr
