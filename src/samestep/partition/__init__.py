"""Rewriting a one-device graph so that each device computes its own rows of the batch.

`shapes/` says what can be known of a tensor, and `rules/` how an operation treats axes. From those,
`plan/` decides every tensor's layout, and makes each change of layout a node. `lower/` writes the
plan out for each slice and device, and `collectives/` turns its sums into collectives. An operation
with no rule gets its inputs whole, so a missing rule costs speed and never changes a result.
"""
