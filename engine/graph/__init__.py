"""Graphs as wholes: their order, their derivatives, and checks of those."""
