"""A run folder on an object store is used through a copy in a local temporary folder.

The copy is fetched when the run is opened, and its changes are uploaded at each checkpoint. So all
other code reads and writes ordinary files.
"""

import atexit
import os
import shutil
import tempfile
import uuid
from pathlib import Path

from samestep.errors import SamestepError
from samestep.storage import remote
from samestep.storage.remote import RemotePath

_DESCRIPTION, _CHECKPOINTS, _EVENTS, _WRITER = "run.json", "checkpoints", "tensorboard", ".writer"
RUN_FILES = ("metrics.jsonl", _CHECKPOINTS, "model.keras", "report.html")
"""What training would overwrite in a folder."""
_GROWING = ("metrics.jsonl", _EVENTS)  # Training adds to these during an upload.


class WorkingCopy:
    def __init__(self, url: RemotePath) -> None:
        self.url = url
        parent = tempfile.mkdtemp(prefix="samestep-run-")
        atexit.register(shutil.rmtree, parent, ignore_errors=True)
        self.path = Path(parent, url.name)
        self.path.mkdir()
        self._listing: dict[str, str] = {}  # The store's files and their tags, when last seen.
        self._stamps: dict[str, tuple[int, int]] = {}  # Of the local files that match the store's.
        self._writer_id = b""

    def fetch(self, *, checkpoints: bool) -> None:
        listing = self.url.listing()
        for name in list(self._stamps):
            if listing.get(name) != self._listing.get(name):
                (self.path / name).unlink(missing_ok=True)
                del self._stamps[name]
        self._listing, self._writer_id = listing, b""
        skipped = (_EVENTS, _WRITER) if checkpoints else (_EVENTS, _WRITER, _CHECKPOINTS)
        for name in listing:
            top = name.partition("/")[0]
            # A folder that is not a run's may hold any amount of other data.
            is_needed = top not in skipped and (_DESCRIPTION in listing or top in RUN_FILES)
            if is_needed and not (self.path / name).exists():
                (self.url / name).download(self.path / name)
                self._stamps[name] = _stamp(self.path / name)

    def upload(self) -> None:
        """Send what has changed, in an order that leaves a run that resumes if it is cut short.

        A new checkpoint goes last, as the marker that the log and the frozen weights are there.
        Old checkpoints are deleted only after that.
        """
        stamps = {
            path.relative_to(self.path).as_posix(): _stamp(path)
            for path in self.path.rglob("[!.]*")
            if path.is_file()
        }
        changed = [name for name, stamp in stamps.items() if stamp != self._stamps.get(name)]
        removed = [name for name in self._stamps if not (self.path / name).exists()]
        if not changed and not removed:
            return
        self._require_no_other_writer()
        changed.sort(key=lambda name: (name != _DESCRIPTION, name.endswith(".npz")))
        for name in changed:
            if name.startswith(_GROWING):
                (self.url / name).write_bytes((self.path / name).read_bytes())
            else:
                (self.url / name).upload(self.path / name)
            self._stamps[name] = stamps[name]
        for name in removed:
            (self.url / name).unlink()
            del self._stamps[name]
        self._listing = self.url.listing()

    def _require_no_other_writer(self) -> None:
        """A lock would outlive a killed run. Instead, the run that began last keeps the folder."""
        if self._writer_id:
            is_ours = (self.url / _WRITER).read_bytes() == self._writer_id
        elif is_ours := self.url.listing() == self._listing:
            writer_id = uuid.uuid4().hex.encode()
            (self.url / _WRITER).write_bytes(writer_id)
            self._writer_id = writer_id
        if not is_ours:
            raise SamestepError(
                f"Another run is writing to {self.url}, so this one stopped without changing it. "
                "Stop the other, or use another folder."
            )


_COPIES: dict[Path, WorkingCopy] = {}


def local_folder(folder: str | os.PathLike[str] | RemotePath) -> Path:
    """A local folder as it is. For a URL, this process's working copy, which starts empty."""
    if isinstance(url := remote.folder(folder), Path):
        return url
    copy = next((copy for copy in _COPIES.values() if copy.url == url), None) or WorkingCopy(url)
    _COPIES[copy.path] = copy
    return copy.path


def fetch(path: Path, *, checkpoints: bool = False) -> None:
    """If `path` is a working copy, bring it up to date."""
    if copy := _COPIES.get(path):
        copy.fetch(checkpoints=checkpoints)


def upload(path: Path) -> None:
    """If `path` is a working copy, send its changes to the store."""
    if copy := _COPIES.get(path):
        copy.upload()


def with_urls(message: str) -> str:
    """A message with the URL that the user gave in place of each working copy's path."""
    for path, copy in _COPIES.items():
        message = message.replace(str(path), str(copy.url))
    return message


def _stamp(path: Path) -> tuple[int, int]:
    found = path.stat()
    return found.st_size, found.st_mtime_ns
