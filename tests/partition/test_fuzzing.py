"""Random steps against TensorFlow on one device. `benchmarks/fuzz.py` tries many more."""

import fuzzing
import pytest

from samestep.partition.plan import order


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(s, marks=pytest.mark.slow) for s in range(5, 60))]
)
def test_a_random_step(seed):
    kind, _ = fuzzing.outcome(step := fuzzing.generate(seed))
    assert kind == "spread", fuzzing.report(step, kind)


@pytest.mark.slow
def test_where_tensorflow_has_no_one_answer():
    one = fuzzing.Statement
    grows, decays = one("loop", 0, ((one("embed", 3),),)), ((one("decay", 4),), (), ())
    statements = grows, one("numerics", 2), one("case", 0, decays)
    race = fuzzing.Step(statements, (), False, False, (7,), 2, 1, False, 1)
    reshapes = one("loop", 3, ((one("eight rows", 1),),))
    deleted = fuzzing.Step((), (reshapes,), False, False, (12,), 3, 1, False, 1000)
    assert [fuzzing.outcome(step)[0] for step in (race, deleted)] == ["undefined"] * 2


@pytest.mark.slow
def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    def forgetting(record, function):
        settle(record, function)
        function.nodes = [node for node in function.nodes if node.op != "AssignAddVariableOp"]
        for node in function.nodes:
            node.after = [other for other in node.after if other.op != "AssignAddVariableOp"]

    settle = order.settle
    monkeypatch.setattr(order, "settle", forgetting)
    dense, count = fuzzing.Statement("dense", 0), fuzzing.Statement("count", 0)
    branch = fuzzing.Statement("cond", 1, ((dense, count), (dense,)))
    step = fuzzing.Step((dense, branch), (dense,), True, False, (7, 5), 3, 1, False, 1)
    small = fuzzing.shrink(step, lambda one: fuzzing.outcome(one)[0] == "wrong")
    assert (small.statements, small.afterwards, small.rows) == ((count,), (), (7,))
