"""Checking the options that the Trainer and `enable` share."""

import numbers
import re
from typing import Any

from samestep.errors import InputError


def whole(name: str, value: Any, *, least: int, optional: bool = False) -> int | None:
    if value is None and optional:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; it must be a whole number of at least {least}.")
    return int(value)


def byte_count(size: Any) -> int:
    """Of a device's memory, given as a number or as text such as "12GiB" or "500 MB"."""
    if not isinstance(size, str):
        return whole("memory_per_device", size, least=1) or 0
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?) ?([kmgt])(ib?|b)?", size.strip().lower())
    if not found or not float(found[1]):
        raise InputError(f"{size!r} is not an amount of memory. Write, say, 12GiB or 500MB.")
    return int(
        float(found[1]) * (1000 if found[3] == "b" else 1024) ** ("kmgt".index(found[2]) + 1)
    )
