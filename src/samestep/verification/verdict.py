"""Deciding which runs are needed, and what they show."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from samestep.verification import running
from samestep.verification.comparing import Comparison, Difference, compare
from samestep.verification.records import Record, Request

NOUNS = {
    "loss": "loss",
    "gradient": "gradients",
    "weights": "weights",
    "state": "untrained weights",
}
_SUSPICIOUS = 0.05  # If nudged runs differ by this share in their first step, chance may be why.
_Answer = Literal["same", "different", "unknown"]


@dataclass(frozen=True)
class Verdict:
    answer: _Answer
    sentence: str
    plain: Record
    samestep: Record = field(default_factory=Record)
    comparison: Comparison = field(default_factory=lambda: Comparison(0, [], []))
    output: str = ""  # What the run that failed printed last.

    @property
    def exit_code(self) -> int:
        return {"same": 0, "different": 1, "unknown": 2}[self.answer]


def verify(request: Request, announce: Callable[[str], None] = lambda _: None) -> Verdict:
    """The runs take turns, since each may need all of a GPU's memory, and two are timed."""

    def run_plainly(what: str, nudge: int = 0) -> Record:
        announce(what)
        return running.run(dataclasses.replace(request, options=None, nudge=nudge))

    def nudged_pair(level: int) -> list[Record]:
        """Opposite nudges: if rounding could tip a ReLU or a maximum, one of them does."""
        return [run_plainly("with nudged weights", sign * level) for sign in (1, -1)]

    plain = run_plainly("under plain Python")
    if not plain.steps or plain.was_cut_off:
        why = plain.failure or "ended without a training step in its own process"
        sentence = f"Could not tell: under plain Python, the script {why}."
        return Verdict("unknown", sentence, plain, output=plain.output)
    announce("under samestep")
    ours = running.run(request)

    def verdict(answer: _Answer, sentence: str, output: str = "") -> Verdict:
        return Verdict(answer, sentence, plain, ours, found, output)

    found = Comparison(0, [], [])
    if ours.was_cut_off:
        return verdict("unknown", f"Could not tell: under samestep, the script {ours.failure}.")
    if len(ours.steps) != len(plain.steps) and (ours.failure or not ours.steps):
        return verdict("different", _endings(plain, ours), ours.output)

    nudged = nudged_pair(1)
    if (found := compare(plain, ours, nudged)).faults:
        nudged += nudged_pair(2)
        found = compare(plain, ours, nudged)
    if broken := [one for one in nudged if one.failure and len(one.steps) < len(plain.steps)]:
        sentence = f"Could not tell: with nudged weights, the script {broken[0].failure}."
        return verdict("unknown", sentence, broken[0].output)
    if not found.steps:
        return verdict("unknown", "Could not tell: only one run's first step overflowed float16.")
    # The loss and the gradients, or in a session the weights. Adam magnifies rounding in the rest.
    if any(one.step == 1 and one.rounding > _SUSPICIOUS for one in found.totals[:2]):
        again = compare(plain, run_plainly("under plain Python again"), [])
        if not again.steps or any(
            x.step == 1 and x.samestep > _SUSPICIOUS / 2 for x in again.totals
        ):
            return verdict(
                "unknown",
                "Could not tell: two runs under plain Python differ in their first step. Seed what "
                "the script takes from the clock or the system, and keep its data in one order.",
            )
    if found.faults:
        return verdict("different", _difference(found.faults))
    if len(ours.steps) != len(plain.steps) or bool(ours.failure) != bool(plain.failure):
        return verdict("different", _endings(plain, ours), ours.output or plain.output)
    return verdict("same", _sameness(found, plain.precision), plain.output)


def _endings(plain: Record, ours: Record) -> str:
    return (
        f"NOT the same: under samestep the script {_ending(ours)}, and under plain Python it "
        f"{_ending(plain)}."
    )


def _ending(record: Record) -> str:
    if record.failure:
        return f"{record.failure} after {_steps(len(record.steps))}"
    return f"took {_steps(len(record.steps))}"


def _difference(faults: list[Difference]) -> str:
    first = next((one for one in faults if one.kind != "loss"), faults[0])
    what = {"loss": f"the {first.variable}", "gradient": f"the gradient of {first.variable}"}
    return (
        f"NOT the same: in step {first.step}, "
        f"{what.get(first.kind, f'the change of {first.variable}')} differs from plain Python's "
        f"by {first.samestep:.1e}, and rounding alone moves it by {first.rounding:.1e}."
    )


def _sameness(found: Comparison, precision: str) -> str:
    last = {one.kind: one for one in found.totals}
    shown = last.get("weights") or found.totals[-1]
    ending = "."
    if shown.samestep > shown.rounding:
        ending = f", which is too close to tell apart in {precision}."
    return (
        f"The same as plain Python: after {_steps(found.steps)} the {NOUNS[shown.kind]} differ by "
        f"{shown.samestep:.1e}, and rounding alone moves them by {shown.rounding:.1e}{ending}"
    )


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"
