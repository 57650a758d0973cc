"""Some cases of the Trainer and of the recipes, for every worker of a job."""

import cases
import recipes
import trainers

CASES = {name: trainers.CASES[name] for name in ("float32", "XLA and sharding", "resume")}
CASES |= {name: recipes.CASES[name] for name in ("image", "gan", "text", "translate")}
CASES["virtual devices"] = trainers.CASES["virtual devices, unseeded"]

if __name__ == "__main__":
    cases.run(CASES)
