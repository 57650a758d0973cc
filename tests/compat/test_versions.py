import subprocess
import sys
import warnings

import pytest

from samestep import SamestepError, SamestepWarning
from samestep.compat import versions

WORKING = "TensorFlow 2.15 to 2.22 with Keras 2.15 to 3.16"


@pytest.fixture
def install(monkeypatch):
    def pretend(tensorflow, keras):
        monkeypatch.setattr(versions, "installed", {"TensorFlow": tensorflow, "Keras": keras}.get)

    versions.warn_if_untested.cache_clear()
    yield pretend
    versions.warn_if_untested.cache_clear()


@pytest.mark.parametrize(
    ("tensorflow", "keras", "named"),
    [
        ("2.22.9", "3.16.4", None),
        ("2.20.0", "3.9.0", None),
        ("2.23.0rc0", "3.16.0", "on TensorFlow 2.23.0rc0,"),
        ("3.0.0", "3.100.0", "on TensorFlow 3.0.0 and Keras 3.100.0,"),
    ],
)
def test_only_a_newer_version_warns_and_only_once(install, tensorflow, keras, named):
    install(tensorflow, keras)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        versions.warn_if_untested()
        versions.warn_if_untested()
    assert [warning.category for warning in caught] == ([SamestepWarning] if named else [])
    assert all(named in str(w.message) and WORKING in str(w.message) for w in caught)


@pytest.mark.parametrize("code", ["from json import gone", "import json; json.gone"])
def test_a_missing_name_is_reported_with_the_versions_that_work(install, code):
    install("2.30.0", "4.0.0")
    expected = f"TensorFlow 2.30.0 and Keras 4.0.0: .*gone.*{WORKING}"
    with pytest.raises(SamestepError, match=expected), versions.private_names():
        exec(code)


def test_versions_are_read_without_importing_the_libraries():
    code = (
        "import sys; from samestep.compat import versions as v;"
        "assert v.installed('TensorFlow').startswith('2.') and v.installed('Keras');"
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
