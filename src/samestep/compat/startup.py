"""The moments at which TensorFlow starts CUDA, and makes its devices. Neither can be undone."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat import patching, versions

with versions.private_names():
    from tensorflow.python.client import device_lib, pywrap_tf_session
    from tensorflow.python.eager import context


def has_started() -> bool:
    return context.context()._context_handle is not None


def has_listed_devices() -> bool:
    """If so, CUDA has started, and has read CUDA_VISIBLE_DEVICES for good."""
    return context.context()._physical_devices is not None


def runtime_id() -> int:
    """Changes when TensorFlow's context is reset, as its own tests and Keras's do."""
    return context.context()._id


def before_cuda_starts(action: Callable[[], None]) -> None:
    """Run `action` just before TensorFlow first lists its GPUs, unless it has done so already."""
    if not has_listed_devices():
        _hook("_initialize_physical_devices").actions.append(action)


def before_devices_are_made(action: Callable[[], None]) -> None:
    """Run `action` before the runtime, a Session or `list_local_devices` makes devices."""
    if not has_started():
        _watch_sessions()
        _hook("ensure_initialized").actions.append(action)


def at_start(action: Callable[[], None]) -> None:
    """Let `action` start the runtime when it is first needed, after all other actions."""
    if not has_started():
        _hook("ensure_initialized").starter = action


class _Hook:
    """Hides a method of the context until its actions have run, and then costs nothing."""

    def __init__(self, runtime: Any, method: str) -> None:
        self.actions: list[Callable[[], None]] = []
        self.starter: Callable[[], None] = lambda: None
        self._runtime, self._method, self._stock = runtime, method, getattr(runtime, method)
        self._lock, self._is_acting = threading.RLock(), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.act(to_the_end=True)
        return self._stock(*args, **kwargs)

    def act(self, *, to_the_end: bool) -> None:
        with self._lock:
            if self._is_acting:
                return
            self._is_acting = True
            try:
                while self.actions:
                    self.actions[0]()  # One that raises does so again at the next try.
                    del self.actions[0]
                if to_the_end and vars(self._runtime).get(self._method) is self:
                    self.starter()
                    delattr(self._runtime, self._method)
            finally:
                self._is_acting = False


def _hook(method: str) -> _Hook:
    runtime = context.context()
    if method not in vars(runtime):
        setattr(runtime, method, _Hook(runtime, method))
    return getattr(runtime, method)


@functools.cache
def _watch_sessions() -> None:
    def session_options(stock: Any, target: Any = None, config: Any = None) -> Any:
        return stock(target, _with_the_same_gpus(config))

    def local_devices(stock: Any, session_config: Any = None) -> Any:
        return stock(_with_the_same_gpus(session_config))

    patching.install(
        [
            (pywrap_tf_session, "TF_NewSessionOptions", session_options),
            (device_lib, "list_local_devices", local_devices),
        ]
    )


def _with_the_same_gpus(config: Any) -> Any:
    """By default a Session takes every GPU, and fails if "GPU:0" then has two meanings."""
    if hook := vars(context.context()).get("ensure_initialized"):
        hook.act(to_the_end=False)
    own = tf.compat.v1.ConfigProto()
    if config is not None:
        own.CopyFrom(config)
    every, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    names_gpus = own.gpu_options.visible_device_list not in ("", _numbers(every, every))
    if names_gpus or own.device_count.get("GPU") == 0 or visible in ([], every):
        return config
    own.gpu_options.visible_device_list = _numbers(visible, every)
    return own


def _numbers(gpus: list[Any], every: list[Any]) -> str:
    return ",".join(str(every.index(gpu)) for gpu in gpus)
