"""What the chief and the other workers do when a script changes a file.

Before the chief first changes a file, it tells the others. Each then sets aside the file as it is,
so that a chief who is ahead changes nothing for it, and writes its own version in an overlay. A
file that the chief passes by, or that is on another disk, a worker writes itself.

The chief has passed a line of the script once it has begun the meeting (a step, or any other
exchange) that follows. After that meeting, the files that were set aside are no longer needed.
"""

import collections
import contextlib
import itertools
import os
import shutil
import stat
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from typing import Any

import psutil

from samestep.cluster import meetings, settings
from samestep.cluster.handshake import Lines
from samestep.overlay import stores, view
from samestep.overlay.stores import DISK
from samestep.overlay.view import Layer, Overlay
from samestep.script import news
from samestep.script.news import Message

_KEEPERS = ("samestep.runs.", "samestep.storage.", "samestep.report.")
_TICK_SECONDS = 0.05
_LARGEST_COPY = 2**30  # A data set may be opened for writing, as `np.memmap` does, and only read.
_SECONDS_TO_FINISH_READING = 2
_POLLING_LOOKS, _POLLING_SECONDS = 4, 0.5


class Member(Overlay):
    """What the chief and the other workers do alike."""

    def __init__(self, scratch: str) -> None:
        super().__init__(os.path.join(scratch, "changes"), [scratch])
        self.scratch, self._process = scratch, os.getpid()
        self._looks: dict[Any, tuple[int, float]] = {}
        self._looks_since = 0
        self._counts: collections.Counter[str] = collections.Counter()

    @property
    def is_forked(self) -> bool:
        """A forked child cannot reach the other workers."""
        return os.getpid() != self._process

    def pass_together(self, milestone: str) -> None:
        """No worker goes on from here before the chief has been here."""
        raise NotImplementedError

    def on_polling(self) -> None:
        raise NotImplementedError

    def _before_reading_real_files(self, kind: str) -> None:
        self._counts[kind] += 1
        self.pass_together(f"{kind} {self._counts[kind]}")

    def start_program(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._before_reading_real_files("program")
        return stock(*args, **kwargs)

    def translates_in_graphs(self, use: str) -> bool:
        """An input pipeline reads the chief's files, and keeps its speed."""
        if use in ("read", "pattern"):
            self._before_reading_real_files("pipeline")
        return False

    def after_looking_for(self, path: Any) -> None:
        """A script that keeps looking for a file is waiting for another worker to write it."""
        if self._looks_since != meetings.ended:
            self._looks, self._looks_since = {}, meetings.ended
        key = path if isinstance(path, int) else os.fspath(path)
        count, last = self._looks.get(key, (0, 0.0))
        now = time.monotonic()
        if now - last > _POLLING_SECONDS and self.may_have_waited_since(last):
            self._looks[key] = count + 1, now
            if count + 1 >= _POLLING_LOOKS:
                self.on_polling()

    def may_have_waited_since(self, moment: float) -> bool:
        return True

    def before_change(self, names: list[str], removing: bool) -> None:
        self._looks = {}

    def close(self) -> None:
        raise NotImplementedError


class Chief(Member):
    def __init__(self, lines: Lines) -> None:
        super().__init__(os.devnull)
        self.layers = []
        self._sender, self._sending = news.Sender(lines), threading.RLock()
        self._told: set[tuple[str, bool]] = set()
        self._disks: set[int] = set()
        self._closed, self._slept_at = threading.Event(), 0.0
        threading.Thread(target=self._tell_progress, name="samestep-news", daemon=True).start()

    def _send(self, **message: Any) -> None:
        if not self.is_forked:
            with self._sending:
                self._sender.send(message | {"begun": meetings.begun, "ended": meetings.ended})

    def _tell_progress(self) -> None:
        """A worker may be waiting to hear that the chief has passed a file by."""
        seen = told = 0
        while not self._closed.wait(_TICK_SECONDS):
            if seen == meetings.begun != told:
                self._send()
                told = seen
            seen = meetings.begun

    def reading(self, path: Any, follow: bool = True) -> Any:
        return path

    def differs(self, path: Any) -> bool:
        return False

    def diverts(self, name: str, keep: bool = False) -> bool:
        return False

    def before_change(self, names: list[str], removing: bool) -> None:
        super().before_change(names, removing)
        if view.thread.purpose == "temporary":
            self.own.update(names)
        elif not (self.is_forked or _is_samesteps_own()):
            with self._sending:
                if new := [name for name in names if (name, removing) not in self._told]:
                    self._told.update((name, removing) for name in new)
                    self._send(files={name: self._disk(name) for name in new}, removing=removing)

    def _disk(self, name: str) -> int | None:
        """Its number. The first time, the others look for a marker, to learn if they share it."""
        if stores.scheme_of(name):
            return None
        while not os.path.isdir(name := os.path.dirname(name)):
            pass
        if (disk := os.stat(name).st_dev) not in self._disks:
            marker = os.path.join(name, f".samestep-{uuid.uuid4().hex}")
            self._send(files={marker: None}, removing=False)
            with contextlib.suppress(OSError):
                os.close(os.open(marker, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
                self._send(marker=marker, disk=disk)
                self._disks.add(disk)
                os.remove(marker)
        return disk

    def after_making(self, folder: str) -> None:
        if view.thread.purpose != "temporary" and not _is_samesteps_own():
            self.pass_together(folder)

    def pass_together(self, milestone: str) -> None:
        self._send(milestone=milestone)

    def sleep(self, stock: Any, seconds: float) -> None:
        if threading.current_thread() is threading.main_thread():
            self._slept_at = time.monotonic()
        stock(seconds)

    def may_have_waited_since(self, moment: float) -> bool:
        """Libraries look for the same file again and again too, but do not sleep in between."""
        return self._slept_at >= moment

    def on_polling(self) -> None:
        self._send(polling=True)

    def close(self) -> None:
        if not self.is_forked:
            with self._sending:
                self._closed.set()
                self._sender.close()


class Worker(Member):
    def __init__(self, lines: Lines) -> None:
        super().__init__(os.path.realpath(tempfile.mkdtemp(prefix="samestep-worker-")))
        self._heard = threading.Condition()
        self._shares: dict[int | None, bool] = {None: True}  # By the chief's number for the disk.
        self._chiefs: set[str] = set()  # The files that the chief writes for this worker.
        self._mine: set[str] = set()
        self._my_folders: set[str] = set()
        self._milestones: set[str] = set()
        self._chief_has_begun: float = 0  # How many meetings.
        self._polls = 0  # How often the chief has said that it is waiting for a file.
        self._aside_in = -1  # The number of meetings that had ended when files were set aside.
        self._wrote_in = -1
        self._version, self._layer_numbers = 0, itertools.count()
        self._line = lines[0]
        news.listen(self._line, self._hear, self._hear_the_end)

    def _hear_the_end(self) -> None:
        with self._heard:
            self._chief_has_begun = float("inf")
            self._heard.notify_all()

    @view.unhooked
    def _hear(self, message: Message) -> None:
        files = message.get("files", {})
        shared = [name for name, disk in files.items() if self._shares.get(disk)]
        with self._heard:
            copied = [name for name in shared if self._set_aside(name, message)]
            self._chiefs.update(shared)
            self._mine.update(files.keys() - set(shared))
            if "marker" in message:
                self._shares[message["disk"]] = os.path.lexists(message["marker"])
            self._milestones.add(message.get("milestone", ""))
            self._polls += "polling" in message
            self._chief_has_begun = message["begun"]
            self._heard.notify_all()
        if copied and not message["removing"]:
            _wait_until_closed(copied)

    def _set_aside(self, name: str, message: Message) -> bool:
        """Keep a file as it is now, or absent. Returns whether there was a file to keep."""
        self._drop_what_is_stale()
        if message["ended"] < meetings.ended:
            return False
        if len(self.layers) == 1:
            root = os.path.join(self.scratch, f"aside-{next(self._layer_numbers)}")
            self.layers = [self.changes, Layer(root)]
        aside, self._aside_in = self.layers[1], message["ended"]
        own = DISK.mode(self.changes.root + name)
        if name in self.changes.hidden or (own and not stat.S_ISDIR(own)):
            return False
        store, path = stores.locate(name)
        if aside.has(name):
            path = aside.root + name
            if not os.path.isfile(path) or os.lstat(path).st_nlink == 1:
                return False
            store = DISK  # It was only linked, since the chief meant to remove it.
        mode = 0 if os.path.dirname(name) in aside.hidden else store.mode(path)
        try:
            if not mode:
                aside.hidden.add(name)
                folder = os.path.dirname(name)
                while not (stores.scheme_of(folder) or stat.S_ISDIR(self._mode(folder))):
                    folder = os.path.dirname(folder)
                os.makedirs(aside.root + folder, exist_ok=True)  # So that its listing differs.
            elif stat.S_ISDIR(mode):
                os.makedirs(aside.root + name, exist_ok=True)
            else:
                part = aside.root + ".part"
                _copy(store, path, part, link=message["removing"] and not aside.has(name))
                os.replace(part, aside.place(name))
        except OSError:  # The worker then sees the chief's change early.
            return False
        finally:
            self._version += 1
        return stat.S_ISREG(mode)

    def _drop_what_is_stale(self, all_of_it: bool = False) -> None:
        if len(self.layers) > 1 and not self.is_forked:
            with self._heard:
                stale = all_of_it or self._aside_in < meetings.ended
                if stale and len(layers := self.layers) > 1:
                    self.layers = layers[:1]
                    view.unhooked(shutil.rmtree)(layers[1].root, ignore_errors=True)

    def name_of(self, path: Any, follow: bool = True) -> str | None:
        if self._aside_in < meetings.ended:
            self._drop_what_is_stale()
        return super().name_of(path, follow)

    def on_polling(self) -> None:
        self._drop_what_is_stale(all_of_it=True)

    def read(self, path: Any, action: Callable[[Any], Any], follow: bool = True) -> Any:
        """Again, if the file has been set aside meanwhile."""
        version, found = self._version, self.reading(path, follow)

        def is_current() -> bool:
            return version == self._version or found == self.reading(path, follow)

        try:
            result = action(found)
        except Exception:
            if is_current():
                raise
        else:
            if is_current():
                return result
        return self.read(path, action, follow)

    def _wait_for_the_chief(self, until: Callable[[], bool]) -> None:
        """Or until it has passed this line of the script."""
        if not self.is_forked:
            polls = self._polls
            with self._heard:
                self._heard.wait_for(
                    lambda: (
                        until() or self._chief_has_begun > meetings.ended or self._polls > polls
                    ),
                    settings.timeout(),
                )

    def diverts(self, name: str, keep: bool = False) -> bool:
        parent = os.path.dirname(name)
        if view.thread.purpose == "saving":
            return True
        if view.thread.purpose == "temporary":
            if parent in self._chiefs or not os.path.isdir(parent):
                return True
            self.own.add(name)
            return False
        if parent not in self._my_folders and not _is_samesteps_own():
            self._wait_for_the_chief(lambda: name in self._chiefs or name in self._mine)
        if name in self._chiefs and not (keep and _is_too_large(name)):
            self._wrote_in = meetings.ended
            return True
        self._mine.add(name)
        return False

    def after_making(self, folder: str) -> None:
        """Libraries that write from C need the real folder."""
        if folder in self._chiefs:
            self._wait_for_the_chief(lambda: folder in self._milestones)
        elif folder in self._mine:
            self._my_folders.add(folder)

    def translates_in_graphs(self, use: str) -> bool:
        return super().translates_in_graphs(use) or use in ("save", "prefix")

    def pass_together(self, milestone: str) -> None:
        if self._wrote_in == meetings.ended:
            self._wait_for_the_chief(lambda: milestone in self._milestones)

    def close(self) -> None:
        if not self.is_forked:
            news.hang_up(self._line)
            view.unhooked(shutil.rmtree)(self.scratch, ignore_errors=True)


def _is_samesteps_own() -> bool:
    """Whether the file is one of a run folder's, which no other worker writes or reads."""
    frames = traceback.walk_stack(None)
    return any(str(frame.f_globals.get("__name__")).startswith(_KEEPERS) for frame, _ in frames)


def _is_too_large(name: str) -> bool:
    return os.path.isfile(name) and os.path.getsize(name) > _LARGEST_COPY


def _copy(store: stores.Store, path: str, target: str, link: bool) -> None:
    """A file that will be removed, and not changed, need only get a second name."""
    if link or _is_too_large(path):
        with contextlib.suppress(OSError):
            return os.link(path, target, follow_symlinks=False)
    if _is_too_large(path):
        raise OSError(f"{path} is too large to copy")
    return store.fetch(path, target)


def _wait_until_closed(names: list[str]) -> None:
    """The script may be in the middle of reading what the chief is about to overwrite."""
    deadline = time.monotonic() + _SECONDS_TO_FINISH_READING
    while time.monotonic() < deadline:
        if not any(file.path in names for file in psutil.Process().open_files()):
            return
        time.sleep(0.005)
