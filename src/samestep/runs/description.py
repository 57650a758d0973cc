"""Reading a run folder's `run.json`, without importing TensorFlow."""

import json
from pathlib import Path
from typing import Any

from samestep.errors import InputError

FORMAT = 2  # That of a script's folder. The Trainer's are still of format 1.


def read_description(run: Path) -> dict[str, Any]:
    path = run / "run.json"
    try:
        description: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        is_newer = description["format"] > FORMAT
        if not isinstance(description.setdefault("job", {}), dict):
            raise TypeError("its job is not an object")
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{run} is not a run folder: it has no run.json. Give the --out of a training run."
        ) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a backup.") from None
    if is_newer:
        raise InputError(f"{path} has format {description['format']}. Upgrade samestep to open it.")
    return description
