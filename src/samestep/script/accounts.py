"""What samestep did with each of a script's functions, for `--explain` and `samestep.status`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import tensorflow as tf

from samestep.runtime import room
from samestep.runtime.spread import Program

_LEAST_SHARE, _LEAST_BYTES, _MOST_NOTES = 0.01, 1 << 16, 8
_WAYS_OUT = {
    "gather": "Rows that mix must be gathered. Let them mix as late, and in as small a tensor, as "
    "you can, or write this so that each row is treated by itself.",
    "whole": "Write it with operations that treat each row by itself, on the batch's first axis.",
    "weights": "It works on weights, so more devices do not shorten it.",
}


@dataclass
class Note:
    """A gather, or work that is not split."""

    what: str
    line: str
    cause: str
    bytes: float
    share: float  # Of the function's arithmetic.
    way_out: str


@dataclass
class Account:
    kind: str  # "training", "evaluation", "prediction" or "other".
    line: str  # Of its first call.
    calls: int = 0
    batch: int | None = None
    check: str = "not checked"
    check_reason: str = "it has not run"
    why_whole: str = ""  # If TensorFlow runs it as it is, on one device.
    flops: float = 0
    split: float = 0
    shares: list[float] = field(default_factory=list)  # For each replica.
    notes: list[Note] = field(default_factory=list)
    collectives: dict[str, list[float | None]] = field(default_factory=dict)  # Count and bytes.
    variable_bytes: float = 0  # On each device.
    activation_bytes: list[float] = field(default_factory=list)

    def describe(self, program: Program, rows: int, inputs: Sequence[tf.Tensor]) -> None:
        """Of its largest batch."""
        if rows <= (self.batch or 0):
            return
        shapes = [x.shape.as_list() for x in inputs]
        estimate = program.plan.estimate(rows, shapes)
        self.batch, self.flops, self.shares = rows, estimate.flops, estimate.shares
        self.split = estimate.split
        notes = [
            Note("a gather", move.line, move.cause, move.bytes, 0, _WAYS_OUT["gather"])
            for i, move in enumerate(sorted(estimate.gathers, key=lambda move: -move.bytes))
            if not i or move.bytes >= _LEAST_BYTES
        ]
        for work in estimate.work if program.placement.count > 1 else ():
            if not work.is_split and (share := work.flops / (estimate.flops or 1)) >= _LEAST_SHARE:
                cause = work.cause or "its inputs are not split"
                way_out = _WAYS_OUT["whole" if work.on_batch else "weights"]
                notes.append(
                    Note(f"{work.node.op} runs whole", work.line, cause, 0, share, way_out)
                )
        self.notes = sorted(notes, key=lambda note: (note.share, note.bytes), reverse=True)
        counts, sizes = Counter[str](), dict[str, float]()
        for one in program.collectives:
            counts[one.op] += 1
            sizes[one.op] = sizes.get(one.op, 0) + one.bytes
        self.collectives = {
            op: [count, sizes[op] if math.isfinite(sizes[op]) else None]
            for op, count in counts.items()
        }
        self.variable_bytes = program.variable_bytes
        self.activation_bytes = room.memory_of(program, inputs, rows).on_each_device

    def run_whole(self, reason: str) -> None:
        self.why_whole, self.split, self.shares = reason, 0, [1.0]
        self.notes, self.collectives, self.activation_bytes = [], {}, []

    def lines(self) -> list[str]:
        batch = f", batches of up to {self.batch:,} rows" if self.batch else ""
        checked = {
            "the same": "Its first call gave the result of one device.",
            "different": f"Its first call differed from one device's: {self.check_reason}.",
        }.get(self.check, f"It was not checked, because {self.check_reason}.")
        lines = [f"{self.line or 'A function'}: {self.kind}, {_several(self.calls, 'call')}{batch}"]
        if self.why_whole:
            return [*lines, f"  It runs on one device, because {self.why_whole}.", f"  {checked}"]
        shares = ", ".join(f"{share:.0%}" for share in self.shares)
        lines += [
            f"  {checked}",
            f"  Arithmetic: {self.flops:.2g} operations a call, {self.split:.0%} of them split. "
            f"Each device does: {shares}.",
        ]
        for note in self.notes[:_MOST_NOTES]:
            cost = f"{note.share:.0%} of the arithmetic" if note.share else _in_bytes(note.bytes)
            place = f"{note.line}: " if note.line else ""
            lines.append(f"  {place}{note.what} ({cost}), because {note.cause}. {note.way_out}")
        if (more := len(self.notes) - _MOST_NOTES) > 0:
            lines.append(f"  There are {more} smaller ones.")
        listed = [
            f"{count} x {op.removeprefix('Collective').removesuffix('V2')} with {_in_bytes(size)}"
            for op, (count, size) in self.collectives.items()
        ]
        held = ", ".join(map(_in_bytes, self.activation_bytes))
        return [
            *lines,
            f"  Collectives in a call: {', '.join(listed) or 'none'}.",
            f"  Memory on each device, as estimated: {_in_bytes(self.variable_bytes)} of "
            f"variables, and for other tensors {held}.",
        ]


def text(accounts: Sequence[Account]) -> str:
    lines = (line for account in accounts for line in account.lines())
    return "\n".join(lines) or "No traced function has run a model yet."


def as_json(accounts: Sequence[Account]) -> list[dict[str, Any]]:
    return list(map(asdict, accounts))


def summary(accounts: Sequence[Account], replicas: int) -> str:
    """What follows the count of steps in the last line."""
    ran = [account for account in accounts if account.calls]
    trained = [account for account in ran if account.kind == "training"]
    sentences = []
    if replicas > 1 and (total := sum(one.calls * one.flops for one in trained)):
        split = sum(one.calls * one.flops * one.split for one in trained) / total
        percent = math.floor(100 * split + 1e-9)
        sentences.append(f"{percent}% of the traced training arithmetic was split.")
    if replicas > 1 and trained:
        busy = {i for one in trained for i, share in enumerate(one.shares) if share}
        if idle := [str(i) for i in range(replicas) if i not in busy]:
            sentences.append(f"Device{'s' * (len(idle) > 1)} {', '.join(idle)} stayed idle.")
    if ran:
        kinds = Counter(account.check for account in ran)
        differed = f", and {kinds['different']} differed" * bool(kinds["different"])
        checked = f"{len(ran) - kinds['not checked']} of {_several(len(ran), 'function')}"
        sentences.append(f"{checked} checked against one device{differed}.")
    return "".join(f" {sentence}" for sentence in sentences)


def _several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _in_bytes(size: float | None) -> str:
    return "a size that depends on the data" if size is None else room.in_bytes(size)
