"""Scripts that run out of a GPU's memory under plain Python, and finish under `samestep run`."""

import pytest

pytestmark = pytest.mark.slow
# TensorFlow's own allocator keeps to the limit, and takes 225 MiB less than there is.
SMALL = {"STAND_IN_MEMORY_MIB": "425", "TF_GPU_ALLOCATOR": None}
SCRIPT = """\
import sys, keras, numpy as np
rows, width, depth = map(int, sys.argv[1:])
layers = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(4)])
model.compile("adam", "mse", jit_compile=False)
x = np.ones((2 * rows, 4), "float32")
model.fit(x, x, batch_size=rows, verbose=0)
assert model.predict(x[:8], verbose=0).shape == (8, 4)
model.save("model.keras")
"""


@pytest.mark.parametrize(
    ("sizes", "gpus", "said"),
    [
        ((32768, 256, 8), "0", "micro-batches"),
        ((8, 1024, 22), "0,1,2,3", "the weights are sharded"),
    ],
    ids=["activations", "weights"],
)
def test_what_does_not_fit_is_made_to(machine, sizes, gpus, said):
    (machine.folder / "train.py").write_text(SCRIPT)
    plain = machine.python("train.py", *sizes, code=1, CUDA_VISIBLE_DEVICES=gpus, **SMALL)
    assert "ResourceExhaustedError" in plain.stderr
    done = machine.samestep("run", "train.py", *sizes, CUDA_VISIBLE_DEVICES=gpus, **SMALL)
    assert said in done.stderr
    assert "2 training steps were spread" in done.stderr
    assert "ran out of memory" not in done.stderr
