"""Reading scripts and Jupyter notebooks as people save them."""

import json
import tokenize
from pathlib import Path

from samestep.errors import InputError


def read_text(path: Path) -> str:
    """Decoded as Python decodes source files. Notebooks are UTF-8, which is its default."""
    try:
        with tokenize.open(path) as file:
            text = file.read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (SyntaxError, UnicodeDecodeError):
        text = None
    if text is None or "\0" in text:
        raise InputError(
            f"{path} is not text that Python can read. Give a script or an .ipynb notebook that "
            "is saved as UTF-8."
        )
    return text


def code_cells(path: Path) -> dict[int, str]:
    """By their number among all cells, from 1."""
    text = read_text(path)
    try:
        return {
            number: "".join(cell["source"]).replace("\r\n", "\n")
            for number, cell in enumerate(json.loads(text)["cells"], 1)
            if cell["cell_type"] == "code"
        }
    except (ValueError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not a version 4 notebook ({cause}). Open it in Jupyter and save it again."
        ) from None
