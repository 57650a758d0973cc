"""Folders on object stores: `s3://` through s3fs, and `gs://` through gcsfs.

An object appears whole or not at all, but nothing can be renamed and there are no locks. So
whoever writes several objects that belong together writes last the one that readers look for.
"""

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from samestep.errors import InputError, SamestepError
from samestep.storage import files

_FILE_SYSTEMS = {"s3": ("s3fs", "S3FileSystem"), "gs": ("gcsfs.core", "GCSFileSystem")}


class RemoteError(SamestepError):
    """The store could not be reached, or refused."""


@dataclasses.dataclass(frozen=True)
class RemotePath:
    """An object, or a folder of them. `key` begins with the bucket's name."""

    scheme: str
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, key=f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, key=self.key.rpartition("/")[0])

    def iterdir(self) -> list[Self]:
        """What is directly in this folder. A folder that holds nothing need not exist."""
        with self._using("list") as store:
            try:
                keys = store.ls(f"{self.key}/", detail=False)
            except FileNotFoundError:
                self._require_bucket(store)
                keys = []
        return [self / name for name in filter(None, map(self._relative, keys))]

    def listing(self) -> dict[str, str]:
        """Every file below this folder, by relative name, with a tag that changes when it does."""
        with self._using("list") as store:
            found = store.find(f"{self.key}/", detail=True)
            if not found:
                self._require_bucket(store)
        return {
            name: str(info.get("generation") or info.get("ETag"))
            for key, info in found.items()
            if not key.endswith("/") and (name := self._relative(key))
        }

    def read_bytes(self) -> bytes:
        with self._using("read") as store:
            return store.cat_file(self.key)

    def write_bytes(self, data: bytes) -> None:
        with self._using("write") as store:
            store.pipe_file(self.key, data)

    def create(self) -> bool:
        """Write an empty object, unless there is one. Of several writers, only one gets True."""
        with self._using("write") as store:
            try:
                store.pipe_file(self.key, b"", mode="create")
            except FileExistsError:
                return False
        return True

    def download(self, path: Path) -> None:
        with files.atomically(path) as partial, self._using("download") as store:
            store.get_file(self.key, str(partial))

    def upload(self, path: Path) -> None:
        with self._using("write") as store:
            store.put_file(str(path), self.key)

    def unlink(self) -> None:
        with self._using("delete") as store, contextlib.suppress(FileNotFoundError):
            store.rm_file(self.key)

    def _relative(self, key: str) -> str:
        """Empty for a key that is not below this folder, or could lead out of a local copy."""
        name = key.rstrip("/").removeprefix(f"{self.key}/")
        return name if key.startswith(f"{self.key}/") and _is_plain(name) else ""

    def _require_bucket(self, store: Any) -> None:
        try:
            store.ls(self.key.partition("/")[0] + "/", detail=False)
        except FileNotFoundError:
            raise InputError(f"The bucket of {self} does not exist. Create it first.") from None
        except OSError:  # The user may be allowed into this folder only.
            pass

    @contextlib.contextmanager
    def _using(self, verb: str) -> Iterator[Any]:
        try:
            yield _file_system(self.scheme)
        except SamestepError:
            raise
        except Exception as error:  # Each library has many kinds, with no common base.
            cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
            raise RemoteError(
                f"Cannot {verb} {self}: {cause}. Check the network, the credentials and their "
                "permissions, then try again."
            ) from None


Folder = Path | RemotePath


def folder(path: str | os.PathLike[str] | RemotePath) -> Folder:
    """A local path, or an `s3://` or `gs://` URL. Any other URL is refused."""
    if isinstance(path, RemotePath):
        return path
    if (scheme := files.url_scheme(path)) is None:
        return files.local_path(path)
    key = os.fspath(path).partition(":")[2].strip("/")
    if scheme not in _FILE_SYSTEMS:
        raise InputError(
            f"{scheme}://{key} is a URL, but a local path is needed here, or one of the URLs that "
            "are supported, which are only s3:// and gs://."
        )
    if not _is_plain(key) or set(key) & set("*?[#"):
        raise InputError(
            f"{os.fspath(path)} must have the form {scheme}://BUCKET/FOLDER, without //, .. or "
            "any of the characters * ? [ #."
        )
    return RemotePath(scheme, key)


def _is_plain(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))


def _file_system(scheme: str) -> Any:
    """fsspec keeps and reuses the client, which finds its credentials in the usual places."""
    module, name = _FILE_SYSTEMS[scheme]
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme == "gs":
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        if os.environ.get("STORAGE_EMULATOR_HOST"):  # As in Google's own clients.
            options["token"] = "anon"
    try:
        return getattr(importlib.import_module(module), name)(**options)
    except ImportError:
        raise InputError(
            f"{scheme}:// folders need a package that is not installed. "
            f"Run: pip install 'samestep[{scheme}]'"
        ) from None
