"""Lowering one step of a plan to kernel launches."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ..kernels.conv.launches import WeightCache
from ..kernels.conv.schedule import Problem, Schedule
from ..kernels.epilogue import Epilogue
from ..kernels.epilogue_code import Instruction
from ..kernels.memory import Workspace
from ..kernels.rows import by_rows
from ..kernels.threads import Launch, LaunchList
from ..ops import Node, Region
from ..ops.layout import Take, as_slices, cut
from ..ops.node import ScalarConstant, extent, whole
from ..ops.pointwise import Pointwise
from ..ops.reduction import ReduceMoments, ReduceSum
from .fusion import FusedGroup
from .planning import StaticPlan
from .slabs import SlabStep, with_planes


@lru_cache(256)
def _applied(schedule: Schedule, problem: Problem) -> Schedule:
    """Return a schedule for another problem. Equal slabs share one, and so the sizes that it has worked out."""
    return replace(schedule, problem=problem)


class Lowering:
    """The launches of one step, and the `LoweringContext` that its ops see."""

    def __init__(
        self, plan: StaticPlan, step: SlabStep, arrays: Mapping[Node, np.ndarray], scratch: np.ndarray
    ) -> None:
        program = plan.program
        self._plan, self._step, self._arrays, self._fusion = plan, step, arrays, plan.fusion
        self._whole = {**program.given, **plan.targets}
        self.workspace = Workspace(plan.vectors, program.threads, scratch, program.settings.profile)
        self._spans = {
            each: with_planes(each.region, region[2]) if each.region[2:] == group.region[2:] else each.region
            for group, region in step.regions.items()
            for each in group.with_sibling()
        }
        self.regions = {  # Of the nodes that this step makes.
            node: plan.regions[node] if isinstance(node.op, ReduceSum) else region
            for group, region in self._spans.items()
            for node in group.nodes()
        }
        launches: list[Launch] = []
        self._ends = {}  # The last launch of each group.
        for group in (group for group in plan.groups if group in step.regions):
            self.siblings, node = group.siblings, group.producer
            launches += (
                node.op.lower(node, self)
                if node
                else by_rows([*map(self._epilogue, group.with_sibling())], self.workspace)
            )
            self._ends[group] = len(launches) - 1
        self.launches = LaunchList(launches, program.threads)

    def seconds(self, start: float) -> dict[FusedGroup, float]:
        """Return the seconds that each group took in the last run, which began at `start` by `time.perf_counter`."""
        ends = self.launches.finish_times()[list(self._ends.values())]
        return dict(zip(self._ends, np.diff(ends, prepend=start).tolist(), strict=True))

    def region(self, node: Node) -> Region:
        return self.regions[node]

    def array(self, node: Node, region: Region | None = None) -> np.ndarray:
        region = region or self.regions[node]
        while isinstance(node.op, Take) and node not in self._whole:
            region = tuple(map(cut, node.op.places, region))
            node = node.inputs[0]
        if node in self._whole:
            return self._whole[node][as_slices(region, whole(node.shape))]
        if isinstance(node.op, ScalarConstant):
            return self.workspace.number(node.op.value)
        held = self._plan.regions[node]
        origin = next(first for first in self._step.origins.get(node, [held[2].start]) if first <= region[2].start)
        return self._arrays[node][as_slices(region, with_planes(held, range(origin, held[2].stop)))]

    def parts(self, node: Node, region: Region) -> list[np.ndarray]:
        return [self.array(x, (*whole(x.shape[:2]), *region[2:])) for x in self._fusion.parts(node)]

    def schedule(self, node: Node) -> Schedule:
        group = self._fusion.home[node]
        return _applied(self._plan.schedules[group], self._plan.problem(group, self._spans[group]))

    def weight_cache(self, node: Node) -> WeightCache | None:
        return self._plan.program.constants.get(node)

    def sink(self, node: Node) -> Epilogue:
        return self._epilogue(self._fusion.home[node])

    def _epilogue(self, group: FusedGroup) -> Epilogue:
        instructions = [Instruction("tile")] if group.producer else []
        values = {group.producer: 0} if group.producer else {}
        arrays: list[np.ndarray] = []
        sums, span = [], self._spans[group]

        def operand(array: np.ndarray) -> int:
            arrays.append(array)
            return len(arrays) - 1

        for node in group.members:
            for x, region in zip(node.inputs, node.op.needs(node, span), strict=True):
                if x not in values:
                    values[x], name = len(instructions), "load" if self._fusion.is_spatial(x) else "invariant"
                    instructions.append(Instruction(name, array=operand(self.array(x, region))))
            inputs = tuple(values[x] for x in node.inputs)
            if isinstance(node.op, Pointwise):
                values[node] = len(instructions)
                instructions.append(Instruction(node.op.function, inputs))
            elif isinstance(node.op, ReduceMoments):
                halves = zip(("mean", "variance"), np.split(self.array(node), 2), strict=True)
                sums += [Instruction(name, inputs, operand(half)) for name, half in halves]
            else:
                sums.append(Instruction("sum", inputs, operand(self.array(node))))
        for node in group.nodes():
            if (node in self._arrays or node in self._whole) and not isinstance(node.op, ReduceSum):
                instructions.append(Instruction("store", (values[node],), operand(self.array(node))))
        return Epilogue(extent(span), instructions + sums, arrays, self._plan.vectors)
