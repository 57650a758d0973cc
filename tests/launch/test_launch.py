import json
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from samestep.cluster import nvidia, topology
from samestep.errors import InputError
from samestep.launch import launcher, stalls
from samestep.launch.roster import Roster

PRELUDE = """
import json, os, pathlib, signal, sys, time
me = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
def save(number, frame):
    time.sleep(0.2)
    pathlib.Path(f"saved-{me}-{number}").touch()
    sys.exit(128 + number)
def get_ready():
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
    pathlib.Path(f"pid-{me}").write_text(str(os.getpid()))
    pathlib.Path(f"ready-{me}").touch()
"""


def worker(script):
    return [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script)]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    started = []

    def run(command, *options):
        launch = [sys.executable, "-m", "samestep", "launch", "--workers", "2", *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*launch, "--", *command], **pipes))
        return started[-1]

    yield run
    for process in started:
        with process:  # Closes its pipes and waits for it.
            process.kill()


def finish(process):
    out, err = process.communicate(timeout=400)
    return process.returncode, out, err


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ready():
    eventually(lambda: len(list(Path().glob("ready-*"))) == 2)
    return [int(Path(f"pid-{index}").read_text()) for index in range(2)]


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def test_only_the_chiefs_stdout_is_the_result(start):
    script = """
    print(json.dumps({"from": me}))
    for piece in "half ", "a line\\r\\n", "\\r10%", "\\r20%":
        os.write(2, piece.encode())
        time.sleep(0.02)
    """
    code, out, err = finish(start(worker(script)))
    assert (code, json.loads(out)) == (0, {"from": 0})
    lines = [f"[worker {n}] {text}" for n in (0, 1) for text in ("half a line", "10%", "20%")]
    assert sorted(err.splitlines()) == sorted([*lines, '[worker 1] {"from": 1}'])


def test_a_failure_stops_the_rest_and_restarts_all(start):
    script = """
    if os.path.exists("saved-0-15"):
        print("resumed", os.environ["SAMESTEP_RESTARTS"])
    elif me == 1:
        wait_for("ready-0")
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        get_ready()
        time.sleep(600)
    """
    code, out, err = finish(start(worker(script), "--max-restarts", "3"))
    assert (code, out) == (0, "resumed 1\n")
    assert "[launch] worker 1 was killed by SIGKILL" in err
    assert err.count("[launch] restart") == 1


@pytest.mark.parametrize(("exits", "code", "restarts"), [(7, 1, 2), (2, 2, 0), (143, 143, 0)])
def test_what_is_restarted(start, exits, code, restarts):
    script = f"sys.exit({exits}) if me else time.sleep(600)"
    got, _, err = finish(start(worker(script), "--max-restarts", "2"))
    assert (got, err.count("[launch] restart")) == (code, restarts)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; true', "sh"]])
def test_a_signal_lets_every_worker_save(start, number, wrapper):
    process = start(wrapper + worker("get_ready(); time.sleep(600)"), "--max-restarts", "2")
    ready()
    process.send_signal(number)
    code, _, err = finish(process)
    assert (code, "restart" in err) == (128 + number, False)
    assert {path.name for path in Path().glob("saved-*")} == {
        f"saved-{n}-{number:d}" for n in (0, 1)
    }


def test_a_second_ctrl_c_kills(start):
    process = start(worker("save = lambda *_: None; get_ready(); time.sleep(600)"))
    pids = ready()
    process.send_signal(signal.SIGINT)
    assert "asking the workers" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == 130
    assert not any(map(is_alive, pids))


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's parent-death signal")
def test_a_killed_launcher_leaves_no_worker(start):
    process = start(worker("get_ready(); time.sleep(600)"))
    pids = ready()
    assert all(map(is_alive, pids))
    process.kill()
    eventually(lambda: not any(map(is_alive, pids)))


def test_a_frozen_worker_is_killed_after_a_failure(start, monkeypatch, capfd):
    monkeypatch.setattr(launcher, "FAILURE_SECONDS", 0.1)
    script = """
    save = signal.SIG_IGN
    get_ready()
    (wait_for("ready-0"), sys.exit(1)) if me else os.kill(os.getpid(), signal.SIGSTOP)
    """
    assert launcher.launch(worker(script), Roster(2), 0) == 1
    assert "killing worker 0" in capfd.readouterr().err
    assert not any(map(is_alive, ready()))


def test_a_missing_program_is_named(start):
    code, _, err = finish(start(["no-such-program"]))
    assert (code, err.startswith("error: Cannot run 'no-such-program'")) == (2, True)


def test_each_host_numbers_its_own_workers():
    environments = Roster.from_options(2, "a, b:3000", 1).environments({"PATH": ""})
    addresses = ("a:2222", "a:2223", "b:3000", "b:3001")
    assert [topology.from_environment(e) for e in environments.values()] == [
        topology.Topology(addresses, rank) for rank in (2, 3)
    ]


def test_gpus_are_dealt_out(monkeypatch, capsys):
    def shares(*used, **base):
        cards = [nvidia.Gpu(n, f"GPU-{n}", gib << 30, 40 << 30) for n, gib in enumerate(used)]
        monkeypatch.setattr(nvidia, "gpus", lambda: cards)
        return [e.get("CUDA_VISIBLE_DEVICES") for e in Roster(2).environments(base).values()]

    assert shares(39, 39, CUDA_VISIBLE_DEVICES="4,5,6,7") == ["4,5", "6,7"]
    assert shares(0, 0, CUDA_VISIBLE_DEVICES="-1") == ["-1", "-1"]
    assert shares() == [None, None]
    assert shares(0, 19) == ["GPU-0", "GPU-1"]
    assert not capsys.readouterr().err
    assert shares(39, 0, 0, 0) == ["GPU-1", "GPU-2"]
    assert "Leaving out GPU 0 (39.0 of 40.0 GiB)" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"needs 2 GPU\(s\), and 1 are free"):
        shares(39, 0)
    with pytest.raises(InputError, match=r"3 GPU\(s\) cannot be shared evenly among 2"):
        shares(CUDA_VISIBLE_DEVICES="0,1,2")


WATCHED = """
import os, signal, sys, time
from samestep.cluster import progress
def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
def step_slowly(seconds):
    for _ in range(seconds * 20):
        time.sleep(0.05)
        progress.step()
"""


@pytest.fixture
def watched(start, monkeypatch):
    """Launches a script, with one restart and a watch that gives up after a second."""
    monkeypatch.setenv("SAMESTEP_TIMEOUT", "1")
    monkeypatch.setattr(stalls, "_TICK_SECONDS", 0.25)
    monkeypatch.setattr(stalls, "_EXTRA_SECONDS", 0)
    monkeypatch.setattr(launcher, "FAILURE_SECONDS", 1)
    return lambda script, count: launcher.launch(
        [sys.executable, "-c", WATCHED + script], Roster(count), 1
    )


@pytest.mark.parametrize(
    ("hang", "count"),
    [
        ("with progress.training(): time.sleep(600)", 1),
        ("with progress.training(): time.sleep(600)", 2),
        ("os.kill(os.getpid(), signal.SIGSTOP)", 2),
    ],
)
def test_workers_that_all_hang_are_restarted(watched, capfd, hang, count):
    script = f"""
if not os.path.exists(name := f"tried-{{os.environ['TF_CONFIG'][-3]}}"):
    open(name, "w").close()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    {hang}
"""
    assert watched(script, count) == 0
    said = capfd.readouterr().err
    assert "no worker has taken a step" in said
    assert "restart 1 of 1" in said
    assert ('File "<string>", line' in said) == ("training" in hang)


@pytest.mark.parametrize(
    "work",
    [
        "with progress.training(): pass\ntime.sleep(3)",
        "with progress.training(): step_slowly(3)",
        pytest.param("with progress.training(): compute(3)", marks=pytest.mark.slow),
    ],
)
def test_a_worker_that_is_slow_or_not_training_is_left_alone(watched, capfd, work):
    assert watched(work, 1) == 0
    assert "worker" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((0, None, None), "from 1 to 256"),
        ((1, "a,b", None), "go together"),
        ((1, "a,b", 2), "--rank is 2"),
        ((1, "a:99999", 0), "not a host"),
        ((1, "gpu[1-2]", 0), "not a host"),
        ((2, "a:10,a:11", 0), "two workers one address"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        Roster.from_options(*options)


TRAINING = """
import os, sys, samestep, keras, numpy as np

class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2 and '"index": 1' in os.environ["TF_CONFIG"] and not os.path.exists("crashed"):
            open("crashed", "w").close()
            os.kill(os.getpid(), 9)

trainer = samestep.Trainer(
    model=lambda: keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]),
    optimizer=lambda: keras.optimizers.SGD(0.1, momentum=0.9),
    loss=keras.losses.MeanSquaredError(),
    global_batch_size=4,
    precision="float64",
    directory=sys.argv[1],
)
x = np.random.default_rng(0).normal(size=(10, 2))
trainer.fit((x, x[:, :1]), epochs=4, callbacks=[Crash()])
print(trainer.model.get_weights()[0].ravel().tolist())
"""


@pytest.mark.slow
def test_two_hosts_resume_after_a_crash_to_the_same_weights(start):
    training = [sys.executable, "-c", TRAINING]
    unbroken = json.loads(finish(start([*training, "one"], "--workers", "1"))[1])
    options = ["--workers", "1", "--max-restarts", "1", "--hosts", ",".join(Roster(2).addresses())]
    hosts = [start([*training, "two"], *options, "--rank", rank) for rank in "01"]
    (code, out, err), (other_code, _, other_err) = map(finish, hosts)
    assert (code, other_code) == (0, 0), err + other_err
    assert "worker 1 was killed by SIGKILL" in other_err
    assert json.loads(out) == pytest.approx(unbroken, abs=1e-9)
