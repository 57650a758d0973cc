"""All four recipes end with the same weights on any layout of workers and devices."""

import json

import jobs
import local_cluster
import numpy as np
import pytest
import worker_scripts
from PIL import Image

from samestep.runs.checkpoints import Checkpoints

RECIPES = {
    "image": ["pictures", {"model": "cnn", "width": 2}],
    "gan": ["pictures", {"image_size": 32, "width": 2}],
    "text": ["texts.csv", {}],
    "translate": ["pairs.txt", {"source_column": "1", "target_column": "2", "units": 8}],
}
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def weights(run, which):
    checkpoints = Checkpoints(run / "checkpoints")
    snapshot = checkpoints.open(checkpoints.steps()[which])
    return np.concatenate(
        [a.read().ravel() for a in snapshot["variables"]["model"] if "float" in a.dtype]
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Tiny data, and in `alone` the runs of one device."""
    folder, random = tmp_path_factory.mktemp("recipes"), np.random.default_rng(0)
    for i in range(19):
        (folder / "pictures" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "pictures" / str(i % 2) / f"{i}.png")
    numbers = [random.integers(0, 9, 3 + i % 2) for i in range(19)]
    english = [" ".join(WORDS[n] for n in row) for row in numbers]
    chinese = ["".join("一二三四五六七八九"[n] for n in row) for row in numbers]
    rows = (f"{text},{'ab'[i % 2]}" for i, text in enumerate(english))
    (folder / "texts.csv").write_text("\n".join(["text,label", *rows]))
    pairs = map("\t".join, zip(chinese, english, strict=True))
    (folder / "pairs.txt").write_text("\n".join(pairs), encoding="utf-8")
    (folder / "recipes.json").write_text(json.dumps(RECIPES))
    worker_scripts.recipes(0, folder, folder / "alone", 1)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "devices"), [(2, 2), (2, 1), (3, 1)])
def test_every_recipe(folder, tmp_path, workers, devices):
    script = worker_scripts.recipes, folder, tmp_path, devices
    with local_cluster.workers(workers, tmp_path, *script) as processes:
        assert local_cluster.exit_codes(processes, 550) == [0] * workers, local_cluster.output(
            tmp_path, 0
        )
    for name in RECIPES:
        # The oldest checkpoint that is kept stands for the start, which makes the bound stricter.
        earlier, expected = (weights(folder / "alone" / name, which) for which in (0, -1))
        assert jobs.drift(earlier, expected, weights(tmp_path / name, -1)) <= 1e-9, name
        assert (tmp_path / name / "report.html").exists()
    assert "Wrote" not in local_cluster.output(tmp_path, 1)
