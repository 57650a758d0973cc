"""Many cases in one process, since starting TensorFlow takes longer than most of them."""

import json
import re
import sys
import time
import traceback

from samestep.cluster import topology

MARK = "RESULTS "


def run(cases):
    """Print each case's result or error, and then all as JSON. Arguments pick cases by regex."""
    results = {}
    for label, case in cases.items():
        if any(re.search(pattern, label) for pattern in sys.argv[1:] or [""]):
            start = time.monotonic()
            try:
                results[label] = case()
            except Exception:
                results[label] = {"error": traceback.format_exc()[-3000:]}
            print(f"{label} ({time.monotonic() - start:.0f} s): {results[label]}", flush=True)
    print(f"{MARK}{json.dumps([topology.from_environment().rank, results])}", flush=True)
