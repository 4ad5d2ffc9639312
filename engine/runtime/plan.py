"""A graph's work for given regions of its outputs: fused groups, their algorithms, and a place for every tensor."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..graph.order import ordered
from ..graph.regions import needed
from ..kernels.memory import tensor_bytes
from ..kernels.schedule import Schedule
from ..ops import Node, Region, ShapeError
from ..ops.convolution import Bilinear
from ..ops.layout import as_slices
from ..ops.node import Variable, extent, whole
from ..ops.pointwise import Pointwise
from ..ops.reduction import Total
from . import costs
from .buffers import Buffer, place
from .fusion import Fusion, Group
from .lowering import Lowering

if TYPE_CHECKING:
    from .program import Program

BYTES_A_SECOND = 1e10  # For each core, in passes that only stream memory.


class Plan:
    """Making one is cheap. Memory is taken, and kernels are compiled, when it first runs."""

    def __init__(self, program: Program, wanted: Mapping[str, Region]) -> None:
        self.program, self.wanted, self.vectors = program, dict(wanted), program.vectors
        self.outputs = {program.outputs[name]: region for name, region in wanted.items()}
        self.regions = needed(self.outputs, program.given)
        order = [node for node in ordered(self.outputs, program.given) if node in self.regions]
        computed = [node for node in order if node.inputs and node not in program.given]
        self.fusion = Fusion(computed, self.regions, self.outputs.keys(), self.vectors.lanes)
        self.groups = self.fusion.groups
        self.feeds = {
            node: node.op.name for node in order if isinstance(node.op, Variable) and node not in program.given
        }
        self.needs = {name: self.regions[node] for node, name in self.feeds.items()}
        self.schedules = {group.producer: self._schedule(group) for group in self.groups if _convolves(group)}
        self.buffers = self._lifetimes()
        self.arena_bytes = place(list(dict.fromkeys(self.buffers.values())))
        self.scratch_bytes = max((sum(schedule.areas.values()) for schedule in self.schedules.values()), default=0)
        self._lowering: Lowering | None = None

    def _schedule(self, group: Group) -> Schedule:
        node, program = group.producer, self.program
        assert node and isinstance(node.op, Bilinear)
        problem = node.op.problem(node, group.riders, group.region, node.inputs[1] in program.constants)
        return costs.choose(problem, self.vectors, program.threads, program.settings.algorithm)

    def _reads(self, group: Group) -> set[Node]:
        """The stored nodes that a group reads."""
        home, nodes = self.fusion.home, [node for each in group.with_riders() for node in each.nodes()]
        inputs = [x for node in nodes for x in node.inputs if home.get(x) is not home[node]]
        return {source for x in inputs for source in self.fusion.sources(x)}

    def _lifetimes(self) -> dict[Node, Buffer]:
        end = len(self.groups)
        last = {x: i for i, group in enumerate(self.groups) for x in self._reads(group)}
        last |= {x: end for node in self.outputs for x in self.fusion.sources(node)}
        buffers = {node: Buffer(self.size(node), -1, last.get(node, -1)) for node in self.feeds}
        for i, group in enumerate(self.groups):
            spent = [] if group.producer else [x for x in self._spendable(group) if x in buffers and last[x] == i]
            for node in (node for each in group.with_riders() for node in each.nodes()):
                if node not in last or node in self.program.targets:
                    continue
                if spent and isinstance(
                    node.op, Pointwise
                ):  # Writing over what was just read saves a third of the traffic.
                    buffers[node] = buffers[spent.pop()]
                    buffers[node].last = last[node]
                else:
                    buffers[node] = Buffer(self.size(node), i, last[node])
        return buffers

    def _spendable(self, group: Group) -> list[Node]:
        """Inputs that a pointwise group reads only at the element that it is about to write."""
        inputs = dict.fromkeys(x for node in group.members for x in node.inputs if self.fusion.home.get(x) is not group)
        viewed = {source for x in inputs if x in self.fusion.views for source in self.fusion.sources(x)}
        shape = next((node.shape for node in group.members if not isinstance(node.op, Total)), None)
        return [x for x in inputs if x not in viewed and x.shape == shape and self.regions[x] == group.region]

    def size(self, node: Node) -> int:
        return tensor_bytes(extent(self.regions[node]), self.vectors)

    @property
    def nbytes(self) -> int:
        """The memory that a run takes."""
        kept = sum(schedule.weights_bytes for schedule in self.schedules.values() if schedule.problem.constant)
        return self.arena_bytes + self.scratch_bytes + kept

    @cached_property
    def seconds(self) -> float:
        """The cost model's estimate of a run."""
        others = [group for group in self.groups if not _convolves(group)]
        moved = sum(
            self.size(x) for group in others for x in (*self._reads(group), *group.nodes()) if x in self.buffers
        )
        return sum(map(costs.seconds, self.schedules.values())) + moved / BYTES_A_SECOND / self.program.threads

    def prepare(self) -> Lowering:
        """Take memory and compile kernels, if that is still to do."""
        arena, scratch = self.program.memory(self.arena_bytes, self.scratch_bytes)
        if not self._lowering or self._lowering.arena is not arena or self._lowering.workspace.scratch is not scratch:
            self._lowering = None
            self._lowering = Lowering(self, arena, scratch)
        return self._lowering

    def run(self, feeds: Mapping[str, np.ndarray | float]) -> dict[str, np.ndarray]:
        """Feed each variable whole, or its region in `needs`. Returns the wanted regions, as new arrays."""
        lowering = self.prepare()
        for node, name in self.feeds.items():
            target, value = lowering.array(node), feeds[name]
            if np.shape(value) == node.shape:
                value = np.asarray(value)[as_slices(self.regions[node], whole(node.shape))]
            if np.shape(value) != target.shape and not np.size(value) == target.size == 1:
                raise ShapeError(f"'{name}' must have shape {target.shape} (n,c,z,y,x), not {np.shape(value)}.")
            target[...] = value
        start = time.monotonic()
        lowering.tasks.run()
        if self.program.settings.profile:
            self.program.profile.add(lowering, start)
        nodes = {name: self.program.outputs[name] for name in self.wanted}
        return {
            name: lowering.array(node, self.wanted[name]).copy()
            for name, node in nodes.items()
            if node not in self.program.targets
        }


def _convolves(group: Group) -> bool:
    return group.producer is not None and isinstance(group.producer.op, Bilinear)
