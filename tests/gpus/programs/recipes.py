"""Every recipe, through the command line, from its files to its export."""

import functools
from pathlib import Path
from unittest import mock

import cases
import commands
import numpy as np
import stand_in
from PIL import Image

from samestep.cluster import topology
from samestep.runtime import tuning

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
RANK = topology.from_environment().rank
RECIPES = {
    "image": ["image", "pictures", "--model", "cnn", "--width", 2],
    "gan": ["gan", "pictures", "--image-size", 32, "--width", 2],
    "text": ["text", "texts.csv"],
    "text cnn": ["text", "texts.csv", "--model", "cnn"],
    "translate": ["translate", "pairs.txt", "--units", 8],
}


def write_data(folder):
    random = np.random.default_rng(0)
    for i in range(20):
        (folder / "pictures" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "pictures" / str(i % 2) / f"{i}.png")
    numbers = random.integers(0, 9, (20, 3))
    texts = [" ".join(WORDS[n] for n in row) for row in numbers]
    rows = (f"{text},{'ab'[i % 2]}" for i, text in enumerate(texts))
    (folder / "texts.csv").write_text("\n".join(["text,label", *rows]))
    (folder / "pairs.txt").write_text("\n".join(f"{text}\t{text.upper()}" for text in texts))


def train(name, *flags, exports=False, xla=False):
    out = Path("runs", "".join([name, *map(str, flags)]))
    long_enough = 0 if xla else tuning._STEPS_WORTH_COMPILING
    with (
        mock.patch.object(tuning, "_STEPS_WORTH_COMPILING", long_enough),
        stand_in.counting() as counts,
    ):
        words = ["--out", out, "--steps", 2, "--batch-size", 8, *flags]
        commands.samestep("train", *RECIPES[name], *words)
    if exports and RANK == 0:
        commands.samestep("export", out, out / "exported")
        assert (out / "exported/1/saved_model.pb").exists()
    return counts


CASES = {
    f"{name} on 2": functools.partial(train, name, "--devices", 2, exports=True) for name in RECIPES
}
CASES["text, XLA and mixed_float16"] = functools.partial(
    train, "text", "--precision", "mixed_float16", xla=True
)
for name in ("image", "text"):  # Last, since op determinism then stays on.
    flags = "--virtual-devices", 2, "--devices", 2
    CASES[f"{name}, virtual devices on 2"] = functools.partial(train, name, *flags)
CASES = dict(sorted(CASES.items(), key=lambda case: case[0].endswith("on 2")))  # All four first.

if __name__ == "__main__":
    cases.run(CASES)
