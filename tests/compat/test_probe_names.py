"""Fails when a private name that `samestep check` relies on moves."""

import importlib
import inspect

import pytest

from samestep.compat import probe_names


def find(name):
    return getattr(*probe_names.resolve(name))


def test_every_hook_has_its_target():
    targets = [target for targets in probe_names.HOOKS.values() for target in targets]
    targets += probe_names.SAVERS
    assert [target for target in targets if not callable(find(target))] == []


def test_path_and_image_arguments_have_their_names():
    def parameters(target):
        return list(inspect.signature(find(target)).parameters)

    for target, uses in probe_names.FILE_OPS.items():
        assert set(uses) <= set(parameters(target)), target
    for target, (position, name, _) in probe_names.FILE_CALLS.items():
        assert parameters(target)[position] == name, target
    for target, name in probe_names.IMAGE_OPS.items():
        assert {name, "data_format"} <= set(parameters(target)), target


@pytest.mark.parametrize("tag", probe_names.TAGS)
def test_every_tag_names_code_that_exists(tag):
    def functions(code):
        inner = (const for const in code.co_consts if inspect.iscode(const))
        return [code.co_qualname, *(name for const in inner for name in functions(const))]

    def exists(name):
        module, _, function = name.partition(":")
        try:
            code = importlib.import_module(module).__loader__.get_code(module)
        except ImportError:
            return False
        return not function or function in functions(code)

    for name in probe_names.TAGS[tag]:
        assert any(map(exists, probe_names.spellings(name))), name


def test_keras_2_gets_the_names_of_tf_keras(monkeypatch):
    monkeypatch.setattr(probe_names.versions, "keras_is_version_2", lambda: True)
    names = ["tensorflow.a:f", "keras.src.new:f", "tf_keras.src.old:f"]
    assert probe_names.applicable(names) == [names[0], names[2], "keras.src.old:f"]
