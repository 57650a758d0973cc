import json

import numpy as np
import pytest

from samestep.verification import showing
from samestep.verification.comparing import compare
from samestep.verification.records import KINDS, Record, Step, summarize
from samestep.verification.verdict import Verdict


def record(*gradients, precision="float32"):
    """Each step has the given gradient for "small", beside a larger one."""
    empty = {kind: {} for kind in KINDS}
    steps = [Step(1, empty | {"gradient": {"0": [30, 40], "1": own}}) for own in gradients]
    return Record(steps, names={"0": "large", "1": "small"}, precision=precision)


@pytest.mark.parametrize("size", [7, 509, 510, 509 * 509, 2_500_000])
def test_summaries_keep_distances(size):
    first = np.random.default_rng(size).normal(size=size).astype("float32")
    for change in (np.full(size, 1e-3), np.eye(1, size, size - 1)[0], first * 0.01):
        measured = np.linalg.norm(summarize(first + change) - summarize(first))
        assert measured == pytest.approx(np.linalg.norm(change), rel=0.12)


def test_the_first_step_and_variable_beyond_rounding_are_named():
    plain, nudged = record([1], [1], [1]), record([1.01], [1.01], [1.01])
    (fault,) = compare(plain, record([1.03], [1.05], [9]), [nudged]).faults
    assert (fault.step, fault.variable) == (2, "small")
    assert (fault.samestep, fault.rounding) == pytest.approx((0.05, 0.01))


@pytest.mark.parametrize("wrong", [[np.nan], [np.inf], [1, 1]])
def test_what_cannot_be_subtracted_differs(wrong):
    plain, ours = record([1]), record(wrong)
    found = compare(plain, ours, [plain])
    result = json.loads(showing.as_json(Verdict("different", "", plain, ours, found), None))
    assert result["first_differences"][0]["samestep"] is None


def test_runs_that_diverge_alike_are_the_same():
    assert not compare(record([np.nan]), record([np.nan]), [record([np.nan])]).faults


def test_an_overflow_of_float16_in_one_run_ends_the_comparison():
    plain, ours = (record([np.inf], [1], [last], precision="float16") for last in (np.inf, 1))
    found = compare(plain, ours, [plain])
    assert (found.steps, found.faults) == (2, [])
