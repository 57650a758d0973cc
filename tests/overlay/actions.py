"""Seeded sequences of file operations. Run as a script, it prints what each one saw.

`python actions.py SEEDS [LAG]` works in the folders 0, 1, ... of the current one.
"""

import json
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

NAMES = ["a", "b", "d", "d/a", "d/e", "d/e/a", "f", "f/a", "f/g/a"]


def prepare(folder, seeds):
    for seed in range(seeds):
        (folder / f"{seed}/d/e").mkdir(parents=True)
        for name in ("a", "d/a", "d/e/a"):
            (folder / f"{seed}/{name}").write_text(name)


def contents(folder):
    paths = sorted(Path(folder).rglob("*"))
    return {str(p.relative_to(folder)): p.is_file() and p.read_text() for p in paths}


def write(path, mode):
    with open(path, mode) as file:
        return file.write(mode)


def atomically(path, _):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write("whole")
    try:
        os.replace(file.name, path)
    except OSError:
        os.remove(file.name)
        raise


ACTIONS = [
    *(lambda path, _, mode=mode: write(path, mode) for mode in ("w", "a", "a", "x", "r+")),
    lambda path, _: Path(path).write_text(Path(path).read_text() + "+"),
    lambda path, _: Path(path).read_text(),
    lambda path, _: os.path.exists(path),
    lambda path, _: sorted(os.listdir(path)),
    lambda path, _: os.mkdir(path),
    lambda path, _: os.makedirs(path),
    lambda path, _: os.remove(path),
    lambda path, _: os.rmdir(path),
    lambda path, _: shutil.rmtree(path),
    shutil.copyfile,
    atomically,
    os.rename,
    os.replace,
]


def play(seed):
    choose, seen = random.Random(seed).choice, []
    for _ in range(14):
        try:
            seen.append(choose(ACTIONS)(*(f"{seed}/{choose(NAMES)}" for _ in range(2))))
        except OSError:
            seen.append("failed")
    return [seen, contents(str(seed))]


if __name__ == "__main__":
    rank = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index")
    time.sleep(1 if sys.argv[2:] == [str(rank)] else 0)
    print(json.dumps([play(seed) for seed in range(int(sys.argv[1]))]))
