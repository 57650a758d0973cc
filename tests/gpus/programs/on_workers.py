"""Some cases of each kind, for every worker of a job."""

import functools

import cases
import recipes
import scripts
import trainers

import samestep


def enabled(case):
    samestep.enable()
    return case()


CASES = {name: trainers.CASES[name] for name in ("float32", "XLA and sharding", "resume")}
CASES |= {name: recipes.CASES[name] for name in ("image", "gan", "text", "translate")}
for name in ("keras, float32", "tf_keras, LSTM"):
    CASES[name] = functools.partial(enabled, scripts.CASES[name])
CASES["virtual devices"] = trainers.CASES["virtual devices, unseeded"]

if __name__ == "__main__":
    cases.run(CASES)
