"""Checking the options that the Trainer and `enable` share."""

import numbers
from typing import Any

from samestep.errors import InputError


def whole(name: str, value: Any, *, least: int, optional: bool = False) -> int | None:
    if value is None and optional:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; it must be a whole number of at least {least}.")
    return int(value)
