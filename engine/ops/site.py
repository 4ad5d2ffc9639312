"""What the planner hands an op when it asks for the op's work."""

from typing import Protocol

import numpy as np

from ..kernels.memory import Workspace
from ..kernels.pointwise import Sink
from ..kernels.schedule import Schedule
from .node import Node, Region


class Site(Protocol):
    workspace: Workspace
    riders: list[Node]  # Nodes that share this one's work, and that it must compute too.

    def region(self, node: Node) -> Region:
        """The part of a node that is computed."""

    def array(self, node: Node, region: Region | None = None) -> np.ndarray:
        """The memory of that part, or of a region within it."""

    def parts(self, node: Node) -> list[np.ndarray]:
        """As `array`, for an input in `Op.joins`: arrays whose channels follow one another."""

    def sink(self, node: Node) -> Sink:
        """The way out for a node's values, through the pointwise ops that follow it."""

    def schedule(self, node: Node) -> Schedule:
        """How a convolution is to be computed."""

    def kept(self, node: Node) -> dict[object, np.ndarray] | None:
        """A place for what is derived from a constant node, which outlives the plan. None if the node can change."""
