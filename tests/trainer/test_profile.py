import re

import jobs
import numpy as np
import pytest

from samestep import InputError
from samestep.runs import profile


def test_a_profile_has_a_trace_and_accounts_for_the_whole_step(tmp_path, capsys):
    trainer = jobs.trainer(devices=2, directory=tmp_path)
    trainer.fit(jobs.rows(80), epochs=2, profile=True, verbose=False)
    printed = re.findall(r"^  (\S+) +\S+ ms +(\S+)%", capsys.readouterr().err, re.MULTILINE)
    shares = {cause: float(share) for cause, share in printed}
    assert list(shares) == ["input", "compute", "all-reduce", "host"]
    assert min(shares.values()) >= 0
    (trace,) = (tmp_path / "tensorboard").rglob("*.xplane.pb")
    assert len(list(profile._all_reduces(trace))) >= 2


def test_a_profile_needs_a_folder():
    with pytest.raises(InputError, match="directory"):
        jobs.trainer().fit(jobs.rows(), profile=True)


def test_overlapping_spans_count_once():
    random = np.random.default_rng(0)
    for _ in range(50):
        spans = np.sort(random.integers(0, 40, (5, 2))).tolist()
        assert profile.covered(spans) == len({i for span in spans for i in range(*span)})
