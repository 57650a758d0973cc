"""Rewriting a one-device graph so that each device computes its own rows of the batch.

`analysis.py` decides how every tensor is laid out over the devices, from the rules in `rules.py`.
`emitting.py` then writes each operation once for each slice of the batch or each device, and
`exchanges.py` turns the sums between them into collectives. An operation with no rule gets its
inputs whole, so a missing rule costs speed and never changes a result.
"""

from samestep.partition import rules, shape_rules  # noqa: F401 (they register the rules)
