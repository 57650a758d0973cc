"""A step against itself with traded rows, and what a clean report says was compared."""

import json

import pytest
from check.scripts import found, pairs

from samestep.check import formats, rules
from samestep.check.evidence import (
    Cause,
    Difference,
    Evidence,
    Lane,
    Place,
    Stage,
    Step,
    Stream,
    Trade,
)
from samestep.check.judge import judge

PAIRS = {pair.name: pair for pair in pairs()}
AT = Place("train.py", 7)


def line_of(text, script):
    return script[: script.index(text)].count("\n") + 1


def two_replicas(*trades, **more):
    lanes = [Lane(16, digest, 0, None) for digest in (1, 2)]
    return Evidence(2, steps=[Step(0, 0, 1, True, AT, lanes=lanes)], trades=[*trades], **more)


def changed(result, change, kind, stock=False):
    difference = Difference(result, None, change, [1.0, 2.0], Cause(kind, "MatMul", [], AT, stock))
    return Trade(0, [16, 16], [result], differences=[difference])


@pytest.mark.parametrize("devices", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_local_negatives_are_found_where_rows_are_paired(check, devices):
    script = rules.load()["split-dependent"].script(fixed=False)
    (finding,) = check(script, devices=devices).findings
    assert (finding.code, finding.severity) == ("split-dependent", "error")
    assert finding.line == line_of("scores = ", script)
    assert f"this MatMul, of shape ({32 // devices}, {32 // devices})" in finding.evidence


@pytest.mark.slow
def test_unshifted_labels_are_found_where_they_are_made_on_three_replicas(check):
    pair = PAIRS["gathered keys with labels that start at 0"]
    report = check(pair.script(fixed=False), devices=3)
    (finding,) = [each for each in report.findings if each.code == "split-dependent"]
    assert [finding.line, finding.seen_at.line - 1] == pair.faulty_lines() * 2
    assert "split-dependent" not in dict(found(check(pair.script(fixed=True), devices=3)))


def test_a_step_that_counts_on_its_order_is_said_not_to_be_compared(check):
    report = check(PAIRS["mixup, which counts on the order of a replica's rows"].script(fixed=True))
    assert report.status == "clean"
    assert report.not_compared[0].endswith("depends on the order of the rows within a replica")
    assert [line for line in report.compared if "traded" in line] == []


@pytest.mark.parametrize(
    ("trade", "severities"),
    [
        (changed("gradient", 0.3, "pairs"), ["error"]),
        (changed("gradient", 0.01, "pairs"), ["warning"]),
        (changed("gradient", 0.3, "other"), ["warning"]),
        (changed("loss", 0.01, "positions"), ["error"]),
        (changed("output", 0.3, "pairs"), ["warning"]),
        (changed("output", 0.001, "pairs"), []),
        (changed("output", 0.3, "other", stock=True), []),
    ],
)
def test_only_a_loss_that_pairs_rows_is_an_error(trade, severities):
    assert [finding.severity for finding in judge(two_replicas(trade)).findings] == severities


def test_replicas_with_pipelines_of_their_own_may_be_meant_to_differ():
    stages = [Stage("batch", [], AT, per_worker=True)]
    (finding,) = judge(two_replicas(changed("gradient", 0.3, "pairs"), stages=stages)).findings
    assert finding.severity == "warning"


def test_a_clean_report_says_what_was_compared_and_what_never_came():
    uneven = Stream(0, True, "", AT, 2, 53, 53, 53, True, uneven=[11, 10])
    report = judge(two_replicas(Trade(0, [16, 16], ["gradient", "loss"]), streams=[uneven]))
    assert formats.as_text(report) == (
        "Compared:\n"
        "  - training step at train.py:7: gradients, loss, before and after the replicas traded "
        "rows\n\n"
        "Not compared:\n"
        "  - evaluation or prediction on several replicas: none ran\n"
        "  - a batch that leaves a replica empty: none came\n"
        "  - any number of replicas but 2: --devices sets it\n\n"
        "No faults found."
    )
    assert json.loads(formats.as_json(report))["not_compared"] == report.not_compared
