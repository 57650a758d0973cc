"""Turning the exchanges of a lowered graph into collectives, in one order on every device."""
