"""A script in an overlay sees what it would see under plain Python, and changes nothing."""

import json
import subprocess
import sys

from overlay import actions

ISOLATED = """
import runpy, sys
from samestep.overlay import isolation
isolation.isolate(sys.argv.pop())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def printed(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_random_operations_end_as_on_a_real_folder(tmp_path):
    seeds = 200
    for name in ("plain", "user"):
        actions.prepare(tmp_path / name, seeds)
    (scratch := tmp_path / "scratch").mkdir()
    before = actions.contents(tmp_path / "user")
    plain = printed(tmp_path / "plain", actions.__file__, str(seeds))
    ours = printed(tmp_path / "user", "-c", ISOLATED, actions.__file__, str(seeds), scratch)
    assert [seed for seed in range(seeds) if ours[seed] != plain[seed]] == []
    assert actions.contents(tmp_path / "user") == before != actions.contents(tmp_path / "plain")
