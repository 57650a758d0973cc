"""Load and unload each model's versions to match what its folder holds.

One thread at a time loads and unloads. Requests need no lock, because the dictionaries that they
read are replaced and never changed. A request keeps a reference to the version that it found, so
an unloaded version is freed when its last request ends.
"""

import dataclasses
import logging
import math
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from samestep.errors import InputError, SamestepError
from samestep.runtime import heap
from samestep.serve import storage
from samestep.serve.config import ModelConfig, Settings
from samestep.serve.metrics import Metrics
from samestep.serve.servable import Servable, describe
from samestep.serve.status import Code, RequestError
from samestep.storage.remote import Folder, RemotePath

log = logging.getLogger(__name__)

_STILL_SECONDS = 1.0


class VersionStatus(NamedTuple):
    version: int
    state: str
    code: Code
    error: str


@dataclass(frozen=True)
class _Version:
    state: str
    path: Folder
    servable: Servable | None = None
    error: str = ""
    files: frozenset[Hashable] = frozenset()
    """What the folder held when it was last loaded or tried. If that changes, it is again."""
    failures: int = 0
    retry_at: float = math.inf


class Model:
    """The versions of one model."""

    def __init__(self, config: ModelConfig, settings: Settings, metrics: Metrics) -> None:
        self.name = config.name
        self.config = config
        self._settings = settings
        self._metrics = metrics
        self._versions: dict[int, _Version] = {}
        self._labels: dict[str, int] = {}
        self._logged_problem = ""
        self._has_just_unloaded = False

    def find(self, version: int | None, label: str | None) -> tuple[int, Servable]:
        """The version that a request asks for: by number, by label, or the highest."""
        loaded = self._loaded()
        asked = self._resolve(version, label)
        number = max(loaded, default=None) if asked is None else asked
        if number is None or number not in loaded:
            raise _not_found(self.name, asked)
        return number, loaded[number]

    def status(self, version: int | None, label: str | None) -> list[VersionStatus]:
        asked = self._resolve(version, label)
        statuses = [
            VersionStatus(
                number, known.state, Code.UNKNOWN if known.error else Code.OK, known.error
            )
            for number, known in sorted(self._versions.items(), reverse=True)
            if asked in (None, number)
        ]
        if not statuses:
            raise _no_status(self.name, asked)
        return statuses

    def refresh(self) -> list[str]:
        """Load what the policy wants, move the labels, then unload the rest. Returns problems."""
        config = self.config
        try:
            folders = storage.version_folders(config.base_path)
        except OSError as error:
            return [f"cannot list {config.base_path}: {error.strerror}"]
        except SamestepError as error:
            return [str(error)]
        wanted: list[int] = []
        problems = []
        for number in config.candidates(folders):
            if len(wanted) == config.latest:
                break
            if error_message := self._load(number, folders[number]):
                problems.append(f"{folders[number]} does not load: {error_message}")
            else:
                wanted.append(number)
        if not wanted:
            return problems
        unloaded = [label for label, number in config.labels.items() if number not in wanted]
        if unloaded and not self._settings.allow_version_labels_for_unavailable_models:
            raise InputError(
                f"The label '{unloaded[0]}' of model '{self.name}' names version "
                f"{config.labels[unloaded[0]]}, which is not loaded. Include it in "
                "model_version_policy, or pass --allow_version_labels_for_unavailable_models."
            )
        self._labels = dict(config.labels)
        self._unload(set(self._loaded()) - set(wanted))
        return problems

    def log_problem(self, problem: str) -> None:
        """Log a problem when it appears, not at every poll."""
        if problem and problem != self._logged_problem:
            log.warning("%s: %s", self.name, problem)
        self._logged_problem = problem

    @property
    def is_available(self) -> bool:
        return bool(self._loaded())

    def _loaded(self) -> dict[int, Servable]:
        return {
            number: known.servable for number, known in self._versions.items() if known.servable
        }

    def _resolve(self, version: int | None, label: str | None) -> int | None:
        labels = self._labels
        if label is not None and label not in labels:
            raise RequestError(f"Unrecognized servable version label: {label[:256]}")
        return version if label is None else labels[label]

    def _load(self, number: int, path: Folder) -> str:
        """Make a version available, or say why it is not."""
        known = self._versions.get(number, _Version("START", path))
        is_loaded = bool(known.servable) and known.path == path and not known.error
        if is_loaded and isinstance(path, RemotePath):  # An object appears whole, or not at all.
            return ""
        try:
            files = storage.contents(path)
        except SamestepError as error:
            return str(error)
        if is_loaded and files == known.files:
            return ""
        unchanged = bool(known.error) and files == known.files
        if unchanged and time.monotonic() < known.retry_at:
            return known.error
        # A version that has changed or moved goes on serving until its successor is ready.
        self._set(number, known if known.servable else _Version("LOADING", path))
        start = time.perf_counter()
        try:
            servable = Servable(path, self._settings)
            seconds = time.perf_counter() - start
            self._require_unchanged(path, files, seconds)
            self._set(number, _Version("AVAILABLE", path, servable, files=files))
        except Exception as error:  # A damaged SavedModel can raise nearly anything.
            self._metrics.loads.labels(str(path), "fail").inc()
            failures = known.failures + 1 if unchanged else 1
            wait = self._settings.load_retry_interval_micros / 1e6
            is_out_of_retries = 0 <= self._settings.max_num_load_retries < failures
            failed = dataclasses.replace(
                known if known.servable else _Version("END", path),
                error=describe(error),
                files=files,
                failures=failures,
                retry_at=math.inf if is_out_of_retries else time.monotonic() + wait,
            )
            self._set(number, failed)
            return failed.error
        self._metrics.loads.labels(str(path), "success").inc()
        self._metrics.load_latency.labels(str(path)).inc(1e6 * seconds)
        log.info("%s: version %d is available", self.name, number)
        self._has_just_unloaded |= bool(known.servable)
        return ""

    def _require_unchanged(self, path: Folder, files: frozenset[Hashable], seconds: float) -> None:
        """Refuse a version that is still being copied. Half a vocabulary loads without an error.

        While another version answers, there is time to watch the files for a little longer.
        """
        if isinstance(path, RemotePath):  # Its download was checked.
            return
        if self.is_available:
            wait = min(_STILL_SECONDS, self._settings.file_system_poll_wait_seconds)
            time.sleep(max(0, wait - seconds))
        if storage.contents(path) != files:
            raise ValueError("it changed while it was loaded, so its copy is not finished")

    def _unload(self, numbers: set[int]) -> None:
        for number in numbers:
            self._set(number, _Version("END", self._versions[number].path))
            log.info("%s: version %d is unloaded", self.name, number)
        # This is repeated at the next poll, when the requests that were in flight have ended.
        if numbers or self._has_just_unloaded:
            heap.release_memory()
        self._has_just_unloaded = bool(numbers)

    def _set(self, number: int, version: _Version) -> None:
        self._versions = {**self._versions, number: version}


class Models:
    """Every model that the server has, by name."""

    def __init__(self, configs: list[ModelConfig], settings: Settings, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        self._loading = threading.Lock()
        self.by_name = {config.name: Model(config, settings, metrics) for config in configs}
        for model in self.by_name.values():
            problems = "; ".join(model.refresh())
            if problems and not model.is_available:
                raise InputError(f"Model '{model.name}' cannot be served: {problems}")
            if not model.is_available:
                problems = f"waiting for a numbered version folder in {model.config.base_path}"
            model.log_problem(problems)

    def find(self, name: str, version: int | None, label: str | None) -> tuple[int, Servable]:
        if model := self.by_name.get(name):
            return model.find(version, label)
        raise _not_found(name, version)

    def status(self, name: str, version: int | None, label: str | None) -> list[VersionStatus]:
        if model := self.by_name.get(name):
            return model.status(version, label)
        raise _no_status(name, version)

    def reconfigure(self, configs: list[ModelConfig]) -> list[str]:
        """Serve these models in place of the present ones. Returns what could not be done."""
        with self._loading:
            models, problems = {}, []
            for config in configs:
                model = self.by_name.get(config.name) or Model(
                    config, self._settings, self._metrics
                )
                models[config.name], model.config = model, config
                problems.append(_refresh(model))
            removed = self.by_name.keys() - models.keys()
            self.by_name = models
            if removed:
                log.info("unloaded %s", ", ".join(sorted(removed)))
                heap.release_memory()
            return [problem for problem in problems if problem]

    def watch(self, stop: threading.Event) -> None:
        """Poll the folders and the config file until `stop` is set."""
        settings = self._settings
        config_wait = settings.model_config_file_poll_wait_seconds
        waits = {
            self._refresh_all: settings.file_system_poll_wait_seconds,
            self._reread_config: config_wait if settings.model_config_file else 0,
        }
        due = {poll: time.monotonic() + wait for poll, wait in waits.items() if wait > 0}
        while due and not stop.wait(min(due.values()) - time.monotonic()):
            poll = min(due, key=due.__getitem__)
            poll()
            due[poll] = time.monotonic() + waits[poll]

    def _refresh_all(self) -> None:
        with self._loading:
            for model in self.by_name.values():
                _refresh(model)

    def _reread_config(self) -> None:
        try:
            self.reconfigure(self._settings.read_models())
        except SamestepError as error:
            log.warning("%s The models stay as they were.", error)


def _not_found(name: str, version: int | None) -> RequestError:
    wanted = f"Latest({name[:256]})" if version is None else f"Specific({name[:256]}, {version})"
    return RequestError(f"Servable not found for request: {wanted}", Code.NOT_FOUND)


def _no_status(name: str, version: int | None) -> RequestError:
    wanted = "any versions" if version is None else f"version {version}"
    return RequestError(f"Could not find {wanted} of model {name[:256]}", Code.NOT_FOUND)


def _refresh(model: Model) -> str:
    """Bring a model up to date. Logs and returns what went wrong, if anything did."""
    try:
        problem = "; ".join(model.refresh())
    except InputError as error:
        problem = f"{error} The labels stay as they were."
    model.log_problem(problem)
    return problem
