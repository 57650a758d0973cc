"""One run of the script for `samestep verify`: `python -m samestep.verification.child FOLDER`.

FOLDER holds the request, and gets the record and whatever the script writes.
"""

import json
import os
import random
import sys
import warnings
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from samestep.compat import patching
from samestep.errors import SamestepError, SamestepWarning
from samestep.overlay import isolation
from samestep.runs import seeds
from samestep.script import launching
from samestep.script.counts import counts
from samestep.verification.records import Record, Request


class Child:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "record.json"
        self._request = Request(**json.loads((folder / "request.json").read_text()))
        self._recorder: Any = None  # Made once the script has imported TensorFlow.
        self._warnings: list[str] = []
        self._process = os.getpid()
        self._entropy = random.Random(self._request.seed)

    def run(self) -> NoReturn:
        request = self._request
        self._path.unlink(missing_ok=True)  # That of a try in another dialect.
        isolation.isolate(str(self._folder))
        self._seeds = seeds.choose(None, request.seed, False)
        assert self._seeds
        self._seeds.install()
        # As if the script began by setting every seed, so that no draw depends on samestep's own.
        random.seed(request.seed)
        patching.wrap(
            np.random.bit_generator, "randbits", lambda _, n: self._entropy.getrandbits(n)
        )
        patching.wrap(warnings, "showwarning", self._note_warning)
        patching.after_import(
            "samestep.script.enabling", lambda own: patching.wrap(own, "enable", self._enable)
        )
        patching.after_import(
            "samestep.trainer.trainer",
            lambda own: patching.wrap(own.Trainer, "__init__", self._refuse_the_trainer),
        )
        options = {**(request.options or {}), "directory": None, "seed": request.seed}
        code: Any
        try:
            code = launching.run(
                request.script,
                request.arguments,
                options,
                as_module=request.as_module,
                dialect=request.dialect,
            )
        except SystemExit as error:
            code = error.code
            if isinstance(code, str):
                print(code, file=sys.stderr)
                code = 1
        except SamestepError as error:
            self._end(f"stopped: {str(error).rstrip('.')}", was_cut_off=True)
        if self._recorder and self._recorder.has_gradients:
            self._recorder.finish()
        self._end(f"failed with exit code {code}" if code else "")

    def _enable(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        """In place of `samestep.enable`. A script's own call of it does nothing."""
        if self._recorder is not None:
            return
        import tensorflow as tf

        from samestep.cluster import devices, nvidia
        from samestep.script import strategies
        from samestep.script.pipelines import Pipelines
        from samestep.verification.recorder import Recorder
        from samestep.verification.sessions import SessionWatcher
        from samestep.verification.watching import Watcher

        self._recorder = recorder = Recorder(self._request, self._after_a_step)
        if self._request.options is None:
            if nvidia.gpus():
                devices.prepare(None)  # Plain Python would also take those that others are using.
            strategies.stand_in()
            patching.install(Pipelines(self._seeds).patches())
        else:
            stock(*args, **kwargs)
        tf.random.set_seed(self._request.seed)
        patching.wrap(
            tf.random.Generator,
            "from_non_deterministic_state",
            lambda _, alg=None: tf.random.Generator.from_seed(self._entropy.getrandbits(63), alg),
        )
        Watcher(recorder).install()
        SessionWatcher(recorder).install()

    def _after_a_step(self) -> None:
        if os.getpid() != self._process:  # The script has forked.
            return
        if len(self._recorder.record.steps) >= self._request.steps:
            self._end()
        self._write()

    def _note_warning(self, stock: Any, message: Any, category: type, *rest: Any) -> None:
        if issubclass(category, SamestepWarning):
            self._warnings.append(str(message))
        stock(message, category, *rest)

    def _refuse_the_trainer(self, *_: Any, **__: Any) -> NoReturn:
        self._end(
            "met a samestep.Trainer, which plain Python runs on several devices too. Call "
            "samestep.verify(data, **trainer_arguments) in the script instead",
            was_cut_off=True,
        )

    def _write(self, failure: str = "", was_cut_off: bool = False) -> None:
        record: Record = self._recorder.record if self._recorder else Record()
        record.failure, record.was_cut_off, record.warnings = failure, was_cut_off, self._warnings
        if record.steps and self._request.options is not None:
            record.summary = counts.summary(self._request.options["devices"] or _gpus())
        record.write(self._path)

    def _end(self, failure: str = "", *, was_cut_off: bool = False) -> NoReturn:
        """At once, so that no `except` or `finally` of the script's goes on with its work."""
        if os.getpid() == self._process:
            self._write(failure, was_cut_off)
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        os._exit(0)


def _gpus() -> int:
    return len(sys.modules["tensorflow"].config.list_logical_devices("GPU")) or 1


if __name__ == "__main__":
    Child(Path(sys.argv[1])).run()
