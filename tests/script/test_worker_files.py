"""On several workers a script's files end as under plain Python, and every worker sees them so."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import object_stores
import pytest
from overlay import actions

from samestep.storage import remote

MOUNT = ["unshare", "-m", "sh", "-c", 'mount --bind . "$0" && cd "$0" && exec "$@"']


def can_mount(folder):
    command = [*MOUNT, folder, "true"]
    return shutil.which("unshare") and not subprocess.run(command, capture_output=True).returncode


def on_workers(folders, *arguments, codes=None, mounted=False):
    """What each worker printed. If `mounted`, each has its folder at the chief's path."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in folders]
        cluster = {"worker": [f"127.0.0.1:{port.getsockname()[1]}" for port in ports]}
    with contextlib.ExitStack() as stack:
        workers = []
        for rank, folder in enumerate(folders):
            config = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
            front = [*MOUNT, folders[0]] if mounted else []
            worker = subprocess.Popen(
                [*front, sys.executable, "-m", "samestep", "run", *map(str, arguments)],
                cwd=folder,
                env=os.environ | {"TF_CONFIG": json.dumps(config), "RANK": str(rank)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        printed = [worker.communicate(timeout=400)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == (codes or [0] * len(folders)), printed
    return printed


def run_text(folder, text, *arguments, **options):
    (script := folder.parent / f"{folder.name}.py").write_text(text)
    return on_workers([folder] * 2, script, *arguments, **options)


@pytest.mark.parametrize("how", ["chief ahead", "chief behind", "two disks"])
def test_random_operations_end_as_under_plain_python(tmp_path, how):
    seeds, folders = 60, [tmp_path / "ours", tmp_path / ("other" if how == "two disks" else "ours")]
    for folder in {tmp_path / "plain", *folders}:
        actions.prepare(folder, seeds)
    command = [sys.executable, actions.__file__, str(seeds)]
    plain = json.loads(subprocess.check_output(command, cwd=tmp_path / "plain"))
    late = {"chief ahead": 1, "chief behind": 0}.get(how)
    mounted = how == "two disks" and can_mount(tmp_path)
    for text in on_workers(folders, actions.__file__, seeds, late, mounted=mounted):
        seen = json.loads(text.splitlines()[0])
        assert [seed for seed in range(seeds) if seen[seed] != plain[seed]] == []
    for folder in folders:
        assert actions.contents(folder) == actions.contents(tmp_path / "plain")


def test_a_workers_own_file_is_there_even_if_it_is_killed(tmp_path):
    script = """
import os, signal
rank = os.environ["RANK"]
os.makedirs("logs")
for name in (f"logs/{rank}.txt", "logs/all.txt"):
    with open(name, "a") as log:
        log.write(rank)
if rank == "1":
    os.kill(os.getpid(), signal.SIGKILL)
"""
    run_text(tmp_path, script, codes=[0, -signal.SIGKILL])
    assert actions.contents(tmp_path / "logs") == {"0.txt": "0", "1.txt": "1", "all.txt": "0"}


@pytest.mark.slow
def test_workers_can_wait_for_each_others_files(tmp_path):
    script = """
import os, pathlib, time
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
if os.environ["RANK"] == "0":
    pathlib.Path("question").touch()
    wait_for("answer")
else:
    wait_for("question")
    pathlib.Path("answer").touch()
"""
    run_text(tmp_path, script)
    assert sorted(os.listdir(tmp_path)) == ["answer", "question"]


def test_a_chief_that_is_slow_to_find_a_file_still_writes_alone_in_the_run_folder(tmp_path):
    script = """
import os, time
os.makedirs("run", exist_ok=True)
end = time.monotonic() + 2.5 * (os.environ["RANK"] == "0")
while time.monotonic() < end:
    os.path.exists("settings.ini")
print(os.environ["RANK"], file=open("run/results.txt", "a"))
"""
    (path := tmp_path / "train.py").write_text(script)
    on_workers([tmp_path] * 2, "--out", "run", path)
    assert (tmp_path / "run/results.txt").read_text() == "0\n"


@pytest.mark.slow
def test_an_object_store_is_written_once(tmp_path):
    script = """
import fsspec, os, sys
import pandas as pd
rank, url = int(os.environ["RANK"]), sys.argv[1]
for _ in range(2):
    pd.DataFrame({"rank": [rank]}).to_csv(f"{url}/all.csv", mode="a", header=False, index=False)
assert pd.read_csv(f"{url}/all.csv", header=None)[0].tolist() == [rank] * 2
pd.DataFrame({"rank": [rank]}).to_csv(f"{url}/{rank}.csv")
"""
    with object_stores.running("s3") as url:
        run_text(tmp_path, script, url)
        assert sorted(remote.folder(url).listing()) == ["0.csv", "1.csv", "all.csv"]
        (remote.folder(url) / "all.csv").download(tmp_path / "all.csv")
    assert (tmp_path / "all.csv").read_text() == "0\n0\n"


LIBRARIES = """
import os, shutil, sqlite3, subprocess, sys, tarfile, tempfile, time
os.mkdir("out")
import h5py, keras, numpy as np, pandas as pd, tensorflow as tf
rank = int(os.environ["RANK"])
time.sleep(rank)
keras.utils.set_random_seed(0)

source = keras.utils.get_file(origin=f"file://{sys.argv[1]}", cache_dir=".", extract=True)
with tf.io.TFRecordWriter("out/rows.tfrecord") as writer:
    writer.write(b"row")
assert list(tf.data.TFRecordDataset("out/rows.tfrecord")) == [b"row"]
assert subprocess.check_output(["cat", f"{source}/1.txt"]) == b"1"
files = tf.data.Dataset.list_files(f"{source}/*.txt", shuffle=False)
rows = files.map(lambda name: ([tf.strings.to_number(tf.io.read_file(name))],) * 2)
rows = rows.map(lambda x, y: (tf.stack(x), tf.stack(y))).cache("out/cache").batch(2)

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
state = tf.train.Checkpoint(step=tf.Variable(0))
manager = tf.train.CheckpointManager(state, f"file://{os.getcwd()}/out/steps", 1)
callbacks = [
    keras.callbacks.CSVLogger(f"out/log-{rank}.csv"),
    keras.callbacks.ModelCheckpoint(f"out/best-{rank}.keras"),
    keras.callbacks.TensorBoard("out/board"),
    keras.callbacks.BackupAndRestore("out/backup"),
    keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: manager.save()),
]
model.fit(rows, epochs=2, callbacks=callbacks, shuffle=False)
assert len(pd.read_csv(f"out/log-{rank}.csv")) == 2
keras.models.load_model(f"out/best-{rank}.keras")
state.restore(manager.latest_checkpoint).assert_consumed()
tf.saved_model.save(state, "out/saved")
assert tf.saved_model.load("out/saved").step == 0

np.savetxt("out/rank.txt", [rank])
np.save("out/rank.npy", rank)
assert np.loadtxt("out/rank.txt") == np.load("out/rank.npy") == rank
with h5py.File("out/rank.h5", "a") as store:
    store["rank"] = rank
with sqlite3.connect("out/runs.db") as database:
    database.execute("create table runs (loss)")
with tf.io.gfile.GFile(f"file://{os.getcwd()}/out/gfile.txt", "a") as file:
    file.write(str(rank))
tf.io.gfile.rename("out/gfile.txt", "out/renamed.txt")
assert open("out/renamed.txt").read() == str(rank)
with tarfile.open("out/all.tar", "x") as archive:
    archive.add("out/rank.txt")
with tempfile.TemporaryDirectory() as folder:
    shutil.copy("out/rank.txt", folder)
    assert float(subprocess.check_output(["cat", f"{folder}/rank.txt"])) == rank
"""


@pytest.mark.slow
@pytest.mark.parametrize("other", ["chief", "worker"])
def test_every_library_writes_once_and_reads_back(tmp_path, other):
    for name in ("data", "chief", "worker"):
        (tmp_path / name).mkdir()
    for number in range(4):
        (tmp_path / f"data/{number}.txt").write_text(str(number))
    archive = shutil.make_archive(str(tmp_path / "data"), "gztar", tmp_path / "data")
    (tmp_path / "train.py").write_text(LIBRARIES)
    folders, mounted = (
        [tmp_path / "chief", tmp_path / other],
        other != "chief" and can_mount(tmp_path),
    )
    printed = on_workers(folders, tmp_path / "train.py", archive, mounted=mounted)
    assert "4 training steps were spread over 2 devices" in printed[0]
    assert "Epoch" in printed[0] and "Epoch" not in printed[1]
    out = tmp_path / "chief/out"
    assert (float((out / "rank.txt").read_text()), (out / "renamed.txt").read_text()) == (0, "0")
    assert [path.name for path in sorted(tmp_path.glob("*/out/*-?.*"))] == [
        "best-0.keras",
        "log-0.csv",
    ]
    assert len([*tmp_path.glob("*/out/board/train/events*")]) == 1
    assert len([*tmp_path.glob("*/out/steps/*.index")]) == 1
    assert (tmp_path / other / "datasets/data.tar.gz").exists()
