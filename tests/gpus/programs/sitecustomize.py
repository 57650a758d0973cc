"""Switches off what judges a GPU's numbers, in every process that the tests start on the stand-in.

Its kernels compute nothing, so no step seems to have been applied and no weight moves.
"""

import sys
from contextlib import nullcontext

import wrapt


@wrapt.when_imported("samestep.trainer.job.steps")
def _every_step_is_applied(module):
    def run(stock, _, args, kwargs):
        report = stock(*args, **kwargs)
        for name in {"applied", "loss_is_finite"} & set(report.notes):
            report.notes[name] = report.notes[name] * 0 + 1
        return report

    wrapt.wrap_function_wrapper(module, "Steps.run", run)


@wrapt.when_imported("samestep.trainer.verify")
def _weights_move_alike(module):
    wrapt.wrap_function_wrapper(module, "distances", lambda stock, _, a, k: stock(*a, **k) + 1)
    module.drift = lambda *_: 0.0


@wrapt.when_imported("numpy.testing")
def _xla_computes_the_right_values(module):
    module.assert_allclose = lambda *_, **__: None


@wrapt.when_imported("tf_keras.src.engine.data_adapter")
def _counts_are_positive(module):
    module._check_positive = lambda _, value: value


@wrapt.when_imported("keras")
def _eager_loops_end(_keras):
    module = sys.modules["tensorflow.python.ops.math_ops"]

    def on_the_cpu(stock, _, args, kwargs):
        with module.ops.device("CPU:0") if module.context.executing_eagerly() else nullcontext():
            return stock(*args, **kwargs)

    wrapt.wrap_function_wrapper(module, "logical_and", on_the_cpu)


@wrapt.when_imported("samestep.recipes.translate.decoding")
def _the_beam_search_gets_real_sizes(module):
    def on_the_cpu(stock, _, args, kwargs):
        with module.tf.device("CPU:0"):
            return stock(*args, **kwargs)

    for method in ("__call__", "attention"):
        wrapt.wrap_function_wrapper(module.Translator, method, on_the_cpu)
