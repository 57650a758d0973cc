"""Variables that a script has put on the CPU stay there, though the step runs on GPUs.

Such a variable, most often an embedding table too large for a GPU, has no copies. Each worker reads
and updates it on its host, once for the whole batch, so only the rows that are used travel.
"""

from samestep.graph.nodes import Function, Value


def mark(function: Function, handles: set[Value], host: str) -> None:
    """Give a device to the nodes that use these variables. Such a node runs once, and there."""
    tables: set[Value] = set()
    for node in function.walk():
        if node.functions:
            continue
        # Keras reads the whole table, which copies nothing, and then picks rows from that.
        picks_rows = node.op in ("GatherV2", "GatherNd") and node.inputs[0] in tables
        passes_on = node.op == "Identity" and node.inputs[0] in tables
        if picks_rows or passes_on or not handles.isdisjoint(node.inputs):
            node.device = host
            if passes_on or node.op == "ReadVariableOp":
                tables.update(node.outputs)
