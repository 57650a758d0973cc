"""Some cases of the Trainer and a recipe, for every worker of a job."""

import cases
import recipes
import trainers

CASES = {name: trainers.CASES[name] for name in ("float32", "XLA and sharding", "resume")}
CASES["text"] = recipes.CASES["text on 2"]
CASES["virtual devices"] = trainers.CASES["virtual devices, unseeded"]

if __name__ == "__main__":
    cases.run(CASES)
