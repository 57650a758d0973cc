"""Each recipe's report in Chromium, made from data whose text tries to be code."""

import base64
import csv
from xml.etree import ElementTree

import numpy as np
import pytest
from commands import samestep
from PIL import Image

SCRIPT, FORMULA = "<script>window.hit=1<script>", "=1+1 $x^$ 猫"


@pytest.fixture
def report(browser, tmp_path):
    """Train for two steps, open the report, and check what must hold for every one."""

    def train_and_open(recipe, data, *flags):
        out = tmp_path / SCRIPT
        samestep("train", recipe, data, "--out", out, "--steps", 2, *flags)
        page, problems = browser.new_page(), []
        page.set_default_timeout(180_000)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
        page.goto((out / "report.html").as_uri())
        assert problems == []
        assert page.title() == page.inner_text("h1") == SCRIPT
        assert page.evaluate("[document.scripts.length, 'hit' in window]") == [0, False]
        assert page.evaluate("Math.min(...[...document.images].map(i => i.naturalWidth))") > 0
        assert page.locator("img[alt=loss]").count() == 1
        return page

    return train_and_open


def labels_in(page, description):
    source = page.locator(f"img[alt='{description}']").first.get_attribute("src")
    drawing = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
    return {node.text for node in drawing.findall(".//{*}text")}


def photos(folder):
    random = np.random.default_rng(0)
    for name in (SCRIPT, FORMULA):
        (folder / name).mkdir(parents=True)
        for i in range(4):
            pixels = random.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"<b>{i}.png")
    return folder


def table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_image(report, tmp_path):
    page = report("image", photos(tmp_path / "data"), "--model", "cnn", "--width", 2)
    assert {SCRIPT, FORMULA} <= set(page.locator("td").all_inner_texts())
    assert {SCRIPT, FORMULA} <= labels_in(page, "confusion matrix")


@pytest.mark.slow
def test_gan(report, tmp_path):
    page = report("gan", photos(tmp_path / "data"), "--image-size", 32, "--width", 2)
    assert page.locator("figcaption").all_inner_texts() == ["generated", "real", "after each epoch"]
    assert "distance" in page.locator("dt").all_inner_texts()


def test_text(report, tmp_path):
    mistake = "</td><script>window.hit=1</script> rain"
    rows = [(SCRIPT, "sun"), (SCRIPT, "sunny"), (FORMULA, "rain"), (FORMULA, "rainy")]
    data = table(tmp_path / "d.csv", [("label", "text"), *rows])
    held_out = table(tmp_path / "v.csv", [("label", "text"), (SCRIPT, mistake), (FORMULA, "rain")])
    page = report("text", data, "--validation", held_out)
    assert {SCRIPT, FORMULA, mistake} <= set(page.locator("td").all_inner_texts())
    assert {SCRIPT, FORMULA} <= labels_in(page, "confusion matrix")
    assert "1 validation text(s) are trained on too" in page.inner_text("body")


@pytest.mark.slow
def test_translate(report, tmp_path):
    source, target = "=我爱<b>猫", "</td><script>window.hit=1</script>"
    data = table(tmp_path / "d.csv", [("source", "target"), (source, target)])
    page = report("translate", data, "--units", 4, "--precision", "mixed_float16")
    assert {source, target} <= set(page.locator("td").all_inner_texts())
    assert {"=", "我", "爱", "<", "猫"} <= labels_in(page, "attention")
