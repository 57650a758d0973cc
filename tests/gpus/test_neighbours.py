"""Which GPUs a job touches, and what happens when NCCL is missing or stuck."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from stand_in import MEMORY_BYTES

pytestmark = pytest.mark.slow
TRAIN = """
weight = tf.Variable([[1.0, 2.0]] * 3)

@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.nn.relu(x @ weight))
    weight.assign_sub(tape.gradient(loss, weight))
    return loss

step(tf.constant([[1.0] * 3] * 16))
print("COUNTS", json.dumps(stand_in.counts() | {"nccl_on": os.getenv("NCCL_SOCKET_IFNAME")}))
"""
GROWTH = """
for gpu in tf.config.list_physical_devices("GPU"):
    tf.config.experimental.set_memory_growth(gpu, True)
"""
RELEASED = Path(__file__).parents[1] / "released/format_1"
FIRST_IS_BUSY = {"STAND_IN_USED_MIB": "3000,100,0,0"}


@pytest.fixture
def run(machine):
    """Runs a script that begins with `setup`, with TensorFlow's own allocator."""

    def run(setup="", *options, name="train.py", **variables):
        script = machine.folder / name
        script.write_text(f"import json, os, stand_in\nimport tensorflow as tf\n{setup}\n{TRAIN}")
        words = ["run", *options, script]
        done = machine.samestep(*words, TF_GPU_ALLOCATOR=None, **variables)
        assert done.returncode or "This runs on one device" not in done.stderr
        return [*map(json.loads, re.findall("COUNTS (.*)", done.stdout + done.stderr))], done.stderr

    return run


def touched(counts):
    """Any GPU that got a context or memory also worked."""
    found = [
        [bool(n) for n in counts[name]] for name in ("contexts", "allocated_bytes", "launches")
    ]
    assert found[0] == found[1] == found[2]
    return [gpu for gpu, used in enumerate(found[0]) if used]


def test_the_scripts_own_choice_and_memory_growth_are_obeyed(run):
    setup = f'os.environ["CUDA_VISIBLE_DEVICES"] = "0,3"\n{GROWTH}'
    (counts,), said = run(setup, **FIRST_IS_BUSY, NCCL_SOCKET_IFNAME="eth0")
    assert touched(counts) == [0, 3]
    assert max(counts["allocated_bytes"]) < MEMORY_BYTES / 100
    assert counts["nccl_on"] == "=lo"
    assert "Leaving out" not in said


def test_a_memory_limit_on_a_busy_gpu_is_obeyed(run):
    setup = """
gpus = tf.config.list_physical_devices("GPU")
tf.config.set_visible_devices(gpus[0], "GPU")
tf.config.set_logical_device_configuration(gpus[0], [tf.config.LogicalDeviceConfiguration(64)] * 2)
"""
    (counts,), said = run(setup, **FIRST_IS_BUSY)
    assert touched(counts) == [0]
    assert counts["allocated_bytes"][0] <= 2 * 64 << 20
    assert "over 2 devices" in said


def test_busy_and_unneeded_gpus_are_left_alone_however_the_script_looks_for_them(run):
    setup = """
assert tf.test.gpu_device_name()
tf.compat.v1.Session(config=tf.compat.v1.ConfigProto())
"""
    (counts,), said = run(setup, "--devices", 2, **FIRST_IS_BUSY)
    assert touched(counts) == [1, 2]
    assert min(counts["allocated_bytes"][1:3]) > MEMORY_BYTES / 2  # So taking one would show.
    assert "Leaving out GPU 0 (2.9 of 4.0 GiB)" in said


def test_too_few_free_gpus(run):
    _, said = run("", "--devices", 4, code=2, **FIRST_IS_BUSY)
    assert "The job needs 4 GPU(s), and 3 are free" in said
    assert "Traceback" not in said


def test_the_option_outranks_the_script_and_takes_a_busy_gpu(run):
    setup = 'os.environ["CUDA_VISIBLE_DEVICES"] = "1"'
    (counts,), said = run(setup, "--gpus", "0,2", **FIRST_IS_BUSY)
    assert touched(counts) == [0, 2]
    assert "though the script set CUDA_VISIBLE_DEVICES=1" in said


@pytest.mark.parametrize(
    ("gpus", "visible", "cause"),
    [
        ("4", None, "has only GPU 0, 1, 2, 3"),
        ("1,1", None, "names a GPU twice"),
        ("two", None, "as in 2,3"),
        ("2", "0,1", "CUDA_VISIBLE_DEVICES=0,1 leaves it out"),
    ],
)
def test_a_bad_choice_is_refused(machine, gpus, visible, cause):
    words = "launch", "--workers", 1, "--gpus", gpus, "--", "true"
    assert cause in machine.samestep(*words, code=2, CUDA_VISIBLE_DEVICES=visible).stderr


@pytest.mark.parametrize(
    ("words", "contexts"),
    [
        (["export", RELEASED / "runs/image", "exported"], [0, 0, 0, 0]),
        (
            ["predict", RELEASED / "runs/image", RELEASED / "pictures/0", "--devices", 1],
            [0, 1, 0, 0],
        ),
    ],
)
def test_commands_that_do_not_train_take_no_more_than_they_need(machine, words, contexts):
    program = "import atexit, stand_in; from samestep.cli.main import main\n"
    program += "atexit.register(lambda: print(stand_in.counts()['contexts'])); main()"
    done = machine.python("-c", program, *words, **FIRST_IS_BUSY)
    assert json.loads(done.stdout.splitlines()[-1]) == contexts


def test_tasks_that_see_the_same_gpus_share_out_the_free_ones(run):
    slurm = {"JOB_ID": "7", "STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "2"}
    slurm |= {"STEP_NODELIST": "localhost"}

    def task(number):
        variables = {f"SLURM_{name}": value for name, value in slurm.items()} | FIRST_IS_BUSY
        return run(GROWTH, name=f"{number}.py", SLURM_PROCID=str(number), **variables)[0][0]

    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(task, (0, 1)))
    assert list(map(touched, both)) == [[1], [2]]
    assert all(0 < sum(counts["allocated_bytes"]) < MEMORY_BYTES / 100 for counts in both)
    assert all(sum(counts["nccl_calls"]) for counts in both)


@pytest.mark.parametrize(
    ("variables", "warns"), [({"nccl": False}, True), ({"SAMESTEP_NCCL": "0"}, False)]
)
def test_without_nccl_the_ring_is_used(run, variables, warns):
    (counts,), said = run(STAND_IN_NCCL="fails", **variables)
    assert (touched(counts), sum(counts["nccl_calls"])) == ([0, 1, 2, 3], 0)
    assert ("NCCL (libnccl.so.2) is not installed" in said) == warns


@pytest.mark.parametrize("fault", ["hangs", "fails"])
def test_an_nccl_that_does_not_work_ends_the_job_and_names_the_switch(run, fault):
    counts, said = run(STAND_IN_NCCL=fault, SAMESTEP_TIMEOUT="10", code=1)
    assert not counts
    assert "set SAMESTEP_NCCL=0" in said
