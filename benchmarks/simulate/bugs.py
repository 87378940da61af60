"""Planted bugs, which show that the simulator can fail. Each patches a copy of the library."""

BUGS = {}
