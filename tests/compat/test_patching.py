import importlib
import inspect
import sys
import threading

import pytest

from samestep.compat import patching


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """`outer` imports `inner` before it has defined anything."""
    (tmp_path / "inner.py").write_text("ready = True")
    (tmp_path / "outer.py").write_text("import inner\nready = True")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("inner", "outer"):
        sys.modules.pop(name, None)


def test_an_action_follows_the_import_or_comes_at_once(modules):
    seen = []
    patching.after_import("inner", lambda module: seen.append(module.ready))
    assert seen == []
    importlib.import_module("inner")
    patching.after_import("inner", lambda module: seen.append("late"))
    assert seen == [True, "late"]


@pytest.mark.parametrize(("first", "whole"), [("outer", True), ("inner", False)])
def test_the_first_import_acts_once_and_never_on_half_a_module(modules, first, whole):
    seen = []
    patching.after_first_import(
        ["inner", "outer"], lambda: seen.append(hasattr(sys.modules.get("outer"), "ready"))
    )
    importlib.import_module(first)
    importlib.import_module("outer")
    assert seen == [whole]


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def test_every_kind_of_method_keeps_its_arguments():
    class Base:
        def method(self, x, y=1):
            return x + y

        @staticmethod
        def static(x):
            return x

        @classmethod
        def of_class(cls, x):
            return x

    patching.install((Base, name, doubled) for name in ("method", "static", "of_class"))
    assert (Base().method(1, y=2), Base().static(2), Base().of_class(4)) == (6, 4, 8)
    assert inspect.getfullargspec(Base.method).args == ["self", "x", "y"]


def test_overriding_is_for_one_thread_and_leaves_nothing():
    class Base:
        def method(self):
            return 1

    class Child(Base):
        pass

    seen = []
    with patching.overriding([(Child, "method", doubled)]):
        other = threading.Thread(target=lambda: seen.append(Child().method()))
        other.start()
        other.join()
        seen.append(Child().method())
    assert seen == [1, 2]
    assert "method" not in vars(Child)
