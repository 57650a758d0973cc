"""How operations treat axes, where the table's notation cannot say it. The table names these."""

from samestep.partition.rules import arranging, computing, containers, picking  # noqa: F401
