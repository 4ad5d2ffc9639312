"""What the planner hands an op when it asks for the op's work."""

from typing import Protocol

import numpy as np

from ..kernels.convolution import Transforms
from ..kernels.memory import Workspace
from ..kernels.schedule import Schedule
from ..kernels.sinks import Sink
from .node import Node, Region


class Site(Protocol):
    workspace: Workspace
    riders: list[Node]  # Nodes that share this one's work, and that it must compute too.

    def region(self, node: Node) -> Region:
        """The part of this node, or of a rider, that is to be computed."""

    def array(self, node: Node, region: Region | None = None) -> np.ndarray:
        """The memory of that part, or of the region of an input that `Op.needs` gives for it."""

    def parts(self, node: Node, region: Region) -> list[np.ndarray]:
        """As `array`, for an input that the op `joins`: arrays whose channels follow one another."""

    def sink(self, node: Node) -> Sink:
        """The way out for a node's values, through the pointwise ops that follow it."""

    def schedule(self, node: Node) -> Schedule:
        """How a convolution is to be computed."""

    def kept(self, node: Node) -> Transforms | None:
        """A place for what is derived from a constant node, which outlives the plan. None if the node can change."""
