"""The first-call check on healthy deep networks, and what it adds to the first step.

python benchmarks/false_alarms.py [--models MobileNetV2 ResNet50] [--policies float32 ...] [--time]
"""

import argparse
import sys
import tempfile

import forked_scripts

SCRIPT = """\
import time
import keras, numpy as np
keras.utils.set_random_seed(0)
keras.config.set_dtype_policy({policy!r})
model = keras.applications.{model}(weights=None, input_shape=(32, 32, 3), classes=10)
adam = keras.optimizers.Adam()
if {policy!r} == "mixed_float16":  # A step that overflows would leave no gradients to compare.
    adam = keras.optimizers.LossScaleOptimizer(adam, initial_scale=1.0)
model.compile(adam, "sparse_categorical_crossentropy", metrics=["accuracy"])
x, y = np.random.uniform(size=(7, 32, 32, 3)).astype("float32"), np.arange(7)
start = time.process_time()
model.train_on_batch(x, y)
print(time.process_time() - start)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["MobileNetV2", "ResNet50"])
    policies = ["float32", "mixed_bfloat16", "mixed_float16"]
    parser.add_argument("--policies", nargs="+", default=policies)
    parser.add_argument("--time", action="store_true", help="also without the check, and plainly")
    arguments, failures = parser.parse_args(), 0
    words, on = ("run", "--devices", 3, "train.py"), {"SAMESTEP_VERIFY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        for model in arguments.models:
            for policy in arguments.policies:
                script = SCRIPT.format(model=model, policy=policy)
                checked = forked_scripts.run(folder, script, *words, environment=on)
                passed = "1 of 1 function checked against one device." in checked.said
                failures += not passed
                line = f"{model}, {policy}: {'passed' if passed else checked.stderr[-1500:]}"
                if arguments.time:
                    without = forked_scripts.run(folder, script, "run", "--no-verify", *words[1:])
                    line += f"; the check adds {checked.result - without.result:.1f} CPU-seconds"
                    line += f" to plain Python's {forked_scripts.run(folder, script).result:.1f}"
                print(line, flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
