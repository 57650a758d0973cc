"""What to tell the user, and us, when the split step was not the user's step."""

import json
import tempfile

from samestep.runtime.checking.first_call import Verdict
from samestep.runtime.spread import Program


def warning(verdict: Verdict, program: Program, versions: dict[str, object]) -> str:
    """Write a report that holds no data and no weights, and name it in the text."""
    placement = program.placement
    report = {
        "reason": verdict.reason,
        "operation": verdict.operation and [verdict.operation.type, verdict.operation.name],
        "distance and allowance": {name: list(map(str, x)) for name, x in verdict.figures.items()},
        "layout": {
            "workers": placement.mesh.workers.count,
            "replicas": placement.mesh.size,
            "slices": placement.count,
            "virtual": placement.virtual,
        },
        "versions": versions,
        "plan": program.plan.text().splitlines(),
    }
    options = {"prefix": "samestep-fault-", "suffix": ".json", "delete": False}
    with tempfile.NamedTemporaryFile("w", **options) as file:  # type: ignore[call-overload]
        json.dump(report, file, indent=1)
    return (
        f"samestep checked this step against one device, and its own result differs: "
        f"{verdict.reason}. That is a fault in samestep, and not in your code. The step runs on "
        f"one device from here on, with the right result. Please send us {file.name}, which holds "
        "the step's operations and shapes, and none of its data or weights."
    )
