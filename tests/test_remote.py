import sys
from pathlib import Path

import pytest

from samestep.errors import InputError
from samestep.storage import remote


def test_urls():
    assert str(remote.folder("S3://bucket/a/") / "b") == "s3://bucket/a/b"
    assert remote.folder(Path("gs://bucket/a")) == remote.RemotePath("gs", "bucket/a")
    assert remote.folder("runs/a") == Path("runs/a")
    for url, message in [
        ("https://host/a", "only s3:// and gs://"),
        ("s3://", "must have the form"),
        ("gs://bucket/../a", "must have the form"),
        ("s3://bucket/a*", "must have the form"),
    ]:
        with pytest.raises(InputError, match=message):
            remote.folder(url)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(InputError, match=r"pip install 'samestep\[s3\]'"):
        remote.folder("s3://bucket/a").listing()


def test_objects(remote_url, tmp_path):
    folder = remote.folder(remote_url)
    assert (folder.listing(), folder.iterdir()) == ({}, [])
    for name in "a", "b/c é":
        (folder / name).write_bytes(b"1")
    (folder.parent / f"{folder.name} too" / "x").write_bytes(b"1")
    before = folder.listing()
    assert sorted(before) == ["a", "b/c é"]
    assert sorted(child.name for child in folder.iterdir()) == ["a", "b"]

    (tmp_path / "a").write_bytes(b"2")
    (folder / "a").upload(tmp_path / "a")
    assert folder.listing().items() & before.items() == {("b/c é", before["b/c é"])}
    (folder / "a").download(tmp_path / "new/a")
    assert (tmp_path / "new/a").read_bytes() == (folder / "a").read_bytes() == b"2"
    (folder / "a").unlink()
    with pytest.raises(remote.RemoteError, match=f"Cannot download {remote_url}/a"):
        (folder / "a").download(tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == b"2"
    with pytest.raises(InputError, match=r"bucket of .* does not exist"):
        remote.folder(remote_url.replace("bucket", "absent")).iterdir()


def test_only_one_writer_creates_an_object(buckets):
    claim = remote.folder(f"{buckets('s3')}/claim")
    assert (claim.create(), claim.create()) == (True, False)
