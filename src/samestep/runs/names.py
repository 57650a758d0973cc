"""Names for logged figures that do not collide."""

import itertools
from collections.abc import Collection


def unused_name(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    return next(one for one in itertools.chain([name], numbered) if one not in taken)
