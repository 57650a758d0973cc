"""The manual's links lead somewhere, and its examples run, in order, in an empty folder.

A Python block whose first line is `# NAME.py` is that file. One whose first line is
`# In a new process.` gets one. The `samestep` commands of `sh` blocks run on tiny stand-ins for the
data, and train for two steps.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import samestep
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = (
    "trainer",
    "own-step",
    "text",
    "gan",
    pytest.param("translate", marks=pytest.mark.slow),
)
BRIEFLY = {"text": [], "gan": ["--width", "2"], "translate": ["--units", "4"]}


def stand_ins():
    news = "category,text\nsport,a late goal\nsport,the cup final\ntech,a chip\ntech,new phones\n"
    pairs = "I love you.\t我爱你。\nHello.\t你好。\n"
    for name, text in {
        "news.csv": news,
        "new.csv": news,
        "cmn.txt": pairs,
        "test.txt": pairs,
    }.items():
        Path(name).write_text(text, encoding="utf-8")
    Path("photos").mkdir()
    for i, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(3, 9, 9, 3), dtype="u1")
    ):
        Image.fromarray(pixels).save(f"photos/{i}.png")


def run_commands(block):
    for line in block.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        assert program == "samestep", line
        samestep(*words, *(["--steps", "2", *BRIEFLY[words[1]]] if words[0] == "train" else []))


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    stand_ins()
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", text, re.M | re.S)
    assert any(language == "python" for language, _ in blocks)
    names = {"__name__": "__main__"}
    for language, block in blocks:
        if language == "sh":
            run_commands(block)
        elif file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block, encoding="utf-8")
        elif block.startswith("# In a new process."):
            subprocess.run([sys.executable, "-c", block], check=True, timeout=600)
        else:
            exec(compile(block, f"{page}.md", "exec"), names)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each link within the project."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md")]
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_links_every_page():
    assert set(DOCS.glob("*.md")) <= {target for target, _ in links(ROOT / "README.md")}
