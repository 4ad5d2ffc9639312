"""A plan bound to memory: the arrays of its nodes, and the tasks of its groups."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..kernels.compiler import compiled_for_now
from ..kernels.memory import Workspace, tensor
from ..kernels.pointwise import Sink, Step
from ..kernels.rows import by_rows
from ..kernels.schedule import Schedule
from ..kernels.threads import Task, TaskList
from ..ops import Node, Region
from ..ops.layout import Assemble, Take, as_slices, cut
from ..ops.node import Number, extent, whole
from ..ops.pointwise import Pointwise
from ..ops.reduction import Total
from .fusion import Group

if TYPE_CHECKING:
    from .plan import Plan


class Lowering:
    """The `Site` that ops see."""

    def __init__(self, plan: Plan, arena: np.ndarray, scratch: np.ndarray) -> None:
        program = plan.program
        self.arena, self.groups, self._vectors = arena, plan.groups, plan.vectors
        self.schedules, self._regions, self._fusion = plan.schedules, plan.regions, plan.fusion
        self._kept = program.constants
        self.workspace = Workspace(plan.vectors, program.threads, scratch, program.settings.profile)
        self._whole = program.given | program.targets
        self._arrays = {
            node: tensor(extent(plan.regions[node]), plan.vectors, arena[buffer.offset :])
            for node, buffer in plan.buffers.items()
        }
        tasks: list[Task] = []
        self.ends = []  # The last task of each group.
        for group in plan.groups:
            self.riders, node = group.riders, group.producer
            tasks += node.op.lower(node, self) if node else by_rows(self._sink(group), self.workspace)
            self.ends.append(len(tasks) - 1)
        self.tasks = TaskList(tasks, program.threads)
        compiled_for_now()

    def region(self, node: Node) -> Region:
        return self._regions[node]

    def array(self, node: Node, region: Region | None = None) -> np.ndarray:
        region = region or self._regions[node]
        if node in self._whole:
            return self._whole[node][as_slices(region, whole(node.shape))]
        if isinstance(node.op, Number):
            return self.workspace.number(node.op.value)
        if isinstance(node.op, Take):
            return self.array(node.inputs[0], tuple(map(cut, node.op.places, region)))
        return self._arrays[node][as_slices(region, self._regions[node])]

    def parts(self, node: Node) -> list[np.ndarray]:
        if node in self._fusion.views and isinstance(node.op, Assemble):
            return [self.array(x, (*whole(x.shape[:2]), *self._regions[node][2:])) for x in node.inputs]
        return [self.array(node)]

    def schedule(self, node: Node) -> Schedule:
        return self.schedules[node]

    def kept(self, node: Node) -> dict[object, np.ndarray] | None:
        return self._kept.get(node)

    def sink(self, node: Node) -> Sink:
        return self._sink(self._fusion.home[node])

    def _sink(self, group: Group) -> Sink:
        steps: list[Step] = [("tile",)] if group.producer else []
        values = {group.producer: 0} if group.producer else {}
        arrays: list[np.ndarray] = []
        totals = []

        def operand(array: np.ndarray) -> int:
            arrays.append(array)
            return len(arrays) - 1

        for node in group.members:
            for x, region in zip(node.inputs, node.op.needs(node, group.region), strict=True):
                if x not in values:
                    values[x] = len(steps)
                    steps.append(("load", operand(self.array(x, region))))
            if isinstance(node.op, Pointwise):
                values[node] = len(steps)
                steps.append((node.op.function, *(values[x] for x in node.inputs)))
            else:
                totals.append(("total", operand(self.array(node)), values[node.inputs[0]]))
        for node in group.nodes():
            if (node in self._arrays or node in self._whole) and not isinstance(node.op, Total):
                steps.append(("store", operand(self.array(node)), values[node]))
        return Sink(extent(group.region), steps + totals, arrays, self._vectors)
