import contextlib
import functools
import gc
import os
import shutil
import uuid
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The first-call check would hide a fault of the engine from its tests, by falling back.
os.environ.setdefault("SAMESTEP_VERIFY", "0")

import samestep  # noqa: F401  (before TensorFlow, which reads its settings)

pytest_plugins = ["servers"]


def pytest_collection_finish(session):
    """Any test may start TensorFlow's runtime, after which no logical device can be added."""
    from samestep.cluster import devices

    devices.prepare(4)
    devices.make_kernels_repeatable()  # For virtual devices, on a machine with many cores.
    # Traced graphs are so many objects that searching them for cycles takes much of a test's time.
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup():
    """A test and its fixtures draw the same weights and data, whichever tests ran before."""
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    # As for most users, and in the tests' child processes. It changes what seeded operations draw.
    tf.random.set_seed(None)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="session")
def buckets():
    """The URL of a stand-in bucket for a scheme. Its server starts when it is first asked for."""
    import object_stores

    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda scheme: stack.enter_context(object_stores.running(scheme)))


@pytest.fixture(params=["s3", "gs"])
def remote_url(request, buckets):
    """A folder on an object store, with nothing in it."""
    return f"{buckets(request.param)}/{uuid.uuid4().hex}/my folder"
