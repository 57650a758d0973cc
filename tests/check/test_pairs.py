"""The rules on scripts in other APIs and styles than their own examples."""

import pytest
from check.scripts import assert_no_false_alarm, pairs

from samestep.check import rules

PAIRS = pairs()
COMPARING = ["split-dependent", "copies-differ", "dropped-replica"]


def test_every_rule_has_a_further_pair():
    assert {pair.code for pair in PAIRS} == {*rules.load(), "none"}


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: f"{pair.code} {pair.name}")
def test_pair(check, pair):
    if pair.code != "none":
        report = check(pair.script(fixed=False))
        lines = {finding.line for finding in report.findings if finding.code == pair.code}
        assert lines & set(pair.faulty_lines()), report
    codes = COMPARING if pair.code == "none" else [pair.code]
    assert_no_false_alarm(check(pair.script(fixed=True)), codes)
