"""What a Python function's bytecode says of it. Comments and `print` calls do not count."""

import dis
import functools
from dataclasses import dataclass
from types import CodeType

from samestep.script.resume import digests

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR")
_GROWS = {"append", "extend", "add", "update", "setdefault", "insert"}
_FILLERS = ("NOP", "RESUME", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "CACHE")


@dataclass(frozen=True)
class Code:
    digest: str
    globals: tuple[str, ...]
    read: frozenset[str]  # The attributes and variables that it uses, and its strings.
    tallied: frozenset[str]  # Those that it adds to. That alone is no use of them.
    stored: frozenset[str]
    stored_elsewhere: bool  # It sets an attribute of something other than `self`.

    @property
    def remembers(self) -> bool:
        return bool(self.tallied or self.stored or self.read & _GROWS)


@functools.cache
def read(code: CodeType) -> Code:
    """Functions that are defined inside it are part of it."""
    steps = _without_prints(code)
    inner = [read(step.argval) for step in steps if isinstance(step.argval, CodeType)]
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    used: set[str] = set()
    tallied: set[str] = set()
    stored, elsewhere = set(), False
    for i, step in enumerate(steps):
        if step.opname in _LOADS:
            (tallied if _adds_to(step.argval, steps[i + 1 : i + 5]) else used).add(step.argval)
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            used.add(step.argval)
        elif step.opname in _STORES:
            stored.add(step.argval or "[]")
            owner = _owner(steps, i)
            if step.opname == "STORE_ATTR":
                elsewhere |= owner.opname in _LOADS or _last_name(owner) != "self"
            elif step.opname == "STORE_SUBSCR":
                elsewhere |= any(_last_name(one) == "logs" for one in steps[max(i - 2, 0) : i])
    return Code(
        digests.of([(step.opname, _argument(step)) for step in steps]),
        tuple(dict.fromkeys([*names, *(name for one in inner for name in one.globals)])),
        frozenset(used).union(*(one.read for one in inner)),
        frozenset(tallied).union(*(one.tallied for one in inner)),
        frozenset(stored).union(*(one.stored for one in inner)),
        elsewhere or any(one.stored_elsewhere for one in inner),
    )


def _without_prints(code: CodeType) -> list[dis.Instruction]:
    kept, printing = [], False
    for step in dis.get_instructions(code):
        printing |= step.opname == "LOAD_GLOBAL" and step.argval == "print"
        if not printing and step.opname not in _FILLERS:
            kept.append(step)
        printing &= step.opname not in ("POP_TOP", "RETURN_VALUE")
    return kept


def _adds_to(name: str, following: list[dis.Instruction]) -> bool:
    """As in `name.append(x)`, `name += 1` and `name[0] += 1`."""
    kinds = [step.opname for step in following]
    if following and kinds[0] in _LOADS and following[0].argval in ("append", "extend", "add"):
        return True
    if kinds[1:3] == ["COPY", "COPY"]:
        return True
    stores = [step.argval for step in following if step.opname in _STORES]
    return kinds[:2] == ["LOAD_CONST", "BINARY_OP"] and stores[:1] == [name]


def _owner(steps: list[dis.Instruction], i: int) -> dis.Instruction:
    """What loads the object whose attribute step `i` sets. `a.b += 1` has loaded it earlier."""
    if steps[i - 1].opname == "SWAP":
        for j in range(i - 1, 1, -1):
            if steps[j].argval == steps[i].argval and steps[j - 1].opname == "COPY":
                return steps[j - 2]
    return steps[i - 1]


def _last_name(step: dis.Instruction) -> object:
    return step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval


def _argument(step: dis.Instruction) -> object:
    if isinstance(step.argval, CodeType):
        return read(step.argval).digest
    if isinstance(step.argval, frozenset):
        return sorted(map(repr, step.argval))
    return None if step.opcode in dis.hasjrel else step.argval
