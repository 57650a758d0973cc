"""Recipes: whole jobs, from a user's files to a trained model that can be served.

A recipe is a folder here, and its name in `NAMES`. The folder has three modules:

- `options.py` declares its command-line options, and must not import TensorFlow.
- `recipe.py` has the functions `train`, `evaluate` and `predict`, which take those options.
- `export.py` has the function `endpoint`, which describes the graph to serve.
"""

import importlib
from types import ModuleType
from typing import Literal

from samestep.compat import versions

NAMES = ("image", "gan", "text", "translate")


def module(name: str, part: Literal["options", "recipe", "export"]) -> ModuleType:
    if part != "options":
        versions.require_recent_keras("A recipe")
    return importlib.import_module(f"{__name__}.{name}.{part}")
