"""Read NumPy's files. Nothing in them is unpickled."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from samestep.errors import InputError
from samestep.formats import contents

SUFFIXES = (".npy", ".npz")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays by name. The one array of a .npy file is called `x`."""
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            contents.require_size(stored.nbytes, path)
            return {"x": np.array(stored)}
        with stored:
            contents.require_size(sum(part.file_size for part in stored.zip.infolist()), path)
            return {name: np.asarray(array) for name, array in stored.items()}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is damaged, or holds pickled Python objects, which are not loaded. Write "
            "arrays of numbers or of str with np.save or np.savez."
        ) from None
