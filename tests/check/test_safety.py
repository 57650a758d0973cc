"""The user's files stay as they were, and no process is left behind."""

import os
import signal
import subprocess
import sys
import time

import pytest
from check.scripts import TRAINING

from samestep.overlay import landlock

WRITES = """
import os, pathlib, shutil, sqlite3, sys
import h5py, keras
os.chdir(sys.argv[1]) if sys.argv[2] == "relative" else None
def at(name):
    return os.path.join("" if sys.argv[2] == "relative" else sys.argv[1], name)

with open(at("log.txt"), "a") as log:
    log.write(" and more")
assert pathlib.Path(at("link")).read_text() == "old and more"
pathlib.Path(at("link")).write_text("new")
assert tf.io.read_file(at("log.txt")) == b"new"
os.replace(at("log.txt"), at("moved.txt"))
assert not tf.io.gfile.exists(at("log.txt"))
shutil.rmtree(at("old"))
os.makedirs(at("old/again"))
assert os.listdir(at("old")) == ["again"]
tf.io.gfile.rmtree(at("logs"))
with tf.summary.create_file_writer(at("logs")).as_default():
    tf.summary.scalar("loss", 1.0, 0)
assert len(list(pathlib.Path(at("logs")).iterdir())) == 1
np.save(at("array.npy"), x)
assert np.load(at("array.npy")).shape == x.shape
with h5py.File(at("store.h5"), "w") as store:
    store["x"] = x
with sqlite3.connect(at("runs.db")) as database:
    database.execute("create table runs (loss)")
@tf.function
def write(path):
    tf.io.write_file(path, "from a graph")
write(tf.constant(at("graph.txt")))
assert open(at("graph.txt")).read() == "from a graph"
with tf.io.TFRecordWriter(at("rows.tfrecord")) as writer:
    writer.write(b"row")
assert list(tf.data.TFRecordDataset(tf.io.gfile.glob(at("*.tfrecord")))) == [b"row"]
assert len(list(tf.data.Dataset.range(3).cache(at("cache")))) == 3
manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=w), at("checkpoints"), 1)
manager.save(), manager.save()
tf.train.Checkpoint(w=w).restore(manager.latest_checkpoint).assert_consumed()
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
for name in ("model.keras", "model.h5"):
    model.save(at(name))
    keras.models.load_model(at(name))
model.export(at("exported"))
assert tf.saved_model.load(at("exported")).signatures
"""
FILES = ["log.txt", "old/deep/a", "logs/event", "array.npy", "store.h5", "graph.txt", "model.h5"]
FILES += ["model.keras", "rows.tfrecord", "checkpoints/ckpt-1.index", "exported/saved_model.pb"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("paths", ["relative", "absolute"])
def test_files_are_unchanged_and_the_script_sees_its_own_writes(check, tmp_path, paths):
    folder = tmp_path / "project"
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old")
    (folder / "link").symlink_to("log.txt")
    before = contents(folder)
    report = check(TRAINING + WRITES, str(folder), paths)
    assert (report.status, report.not_checked) == ("clean", [])
    assert contents(folder) == before


def test_a_script_can_work_in_a_folder_that_it_made(check, tmp_path):
    (tmp_path / "data.txt").write_text("rows")
    moves = "import os\nos.mkdir('run')\nos.chdir('run')\nopen('a', 'w').write('b')\n"
    report = check(TRAINING + moves + "assert open('../data.txt').read() == 'rows'")
    assert (report.status, (tmp_path / "run").exists()) == ("clean", False)


@pytest.mark.skipif(landlock.version() < 2, reason="needs Linux 5.19 with Landlock")
def test_a_child_process_cannot_write_either(check, tmp_path):
    (tmp_path / "model.bin").write_text("three days")
    check("import subprocess\nsubprocess.run('echo x > model.bin; rm model.bin', shell=True)")
    assert (tmp_path / "model.bin").read_text() == "three days"


HANG = "import subprocess\nsubprocess.Popen(['sleep', '{mark}'])\nwhile True:\n    pass\n"


def processes():
    listing = subprocess.run(["ps", "-eo", "pgid=,stat=,args="], capture_output=True, text=True)
    rows = [line.split(None, 2) for line in listing.stdout.splitlines()]
    return [(group, command) for group, state, command in rows if not state.startswith("Z")]


def eventually(condition):
    for _ in range(1200):
        if result := condition():
            return result
        time.sleep(0.1)
    raise AssertionError("it never happened")


def test_a_hang_is_incomplete_and_names_its_line(check):
    check("")  # TensorFlow's import is not what runs out of time
    mark = f"9{os.getpid()}"
    report = check(HANG.format(mark=mark), timeout=6)
    assert report.status == "incomplete"
    assert (
        "train.py:3" in report.not_checked[0].reason or "train.py:4" in report.not_checked[0].reason
    )
    eventually(lambda: all(command != f"sleep {mark}" for _, command in processes()))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_check_leaves_no_process(tmp_path, ending):
    mark = f"8{os.getpid()}{ending.value}"
    (tmp_path / "train.py").write_text(HANG.format(mark=mark))
    with subprocess.Popen(
        [sys.executable, "-m", "samestep", "check", "train.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as checker:
        (group,) = eventually(lambda: [g for g, c in processes() if c == f"sleep {mark}"])
        checker.send_signal(ending)
        assert b"Traceback" not in checker.communicate()[1]
    eventually(lambda: all(other != group for other, _ in processes()))
