"""Planning a graph's work for given regions of its outputs: fused groups, their algorithms, and tensors' places."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from ..graph.order import ordered
from ..graph.regions import needed
from ..kernels.conv.launches import WeightCache
from ..kernels.conv.schedule import Problem, Schedule
from ..kernels.memory import rounded, tensor_bytes
from ..ops import Node, Region, Shape
from ..ops.convolution import Bilinear, WeightGradient
from ..ops.node import Variable, extent
from ..ops.reduction import ReduceSum
from . import costs
from .arena import Arena
from .buffers import Buffer, lifetimes, place
from .fusion import FusedGroup, Fusion
from .profile import LayerTiming, Profile, describe
from .settings import Settings
from .slabs import Slabs, SlabStep

BYTES_A_SECOND = 1e10  # For each core, in passes that only stream memory.
THINNEST_SLAB, SMALLEST_SLAB = 16, 48 << 20  # In planes, and in bytes of tensors.


class ProgramState:
    """The part of a `Program` that all its plans share."""

    def __init__(self, settings: Settings, arena: Arena, given: dict[Node, np.ndarray]) -> None:
        self.settings, self.vectors, self.threads = settings, settings.vectors, settings.cores
        self.arena, self.profile = arena, Profile()
        self.given = given  # The memory of the nodes that are neither fed nor computed.
        self.constants: dict[Node, WeightCache] = {}  # Those that never change, each with its packed forms.


def _room(region: Region, depth: int | None) -> Shape:
    n, channels, planes, *plane = extent(region)
    return (n, channels, depth or planes, *plane)


class StaticPlan:
    """All that is decided about a run before any memory is taken or any kernel compiled. Making one is cheap.

    `wanted` gives each output's node and region. An output in `targets` is written there, and not returned.
    """

    def __init__(
        self, program: ProgramState, wanted: Mapping[str, tuple[Node, Region]], targets: Mapping[Node, np.ndarray]
    ) -> None:
        self.program, self.vectors, self.targets = program, program.vectors, targets
        self.results = {name: node for name, (node, _) in wanted.items() if node not in targets}
        self.outputs = [node for node, _ in wanted.values()]
        self.regions = needed(dict(wanted.values()), program.given)
        order = [x for x in ordered(self.outputs, program.given) if x in self.regions]
        computed = [node for node in order if node.inputs and node not in program.given]
        self.fusion = Fusion(computed, self.regions, set(self.outputs), self.vectors.lanes)
        self.groups = self.fusion.groups
        self.feeds = {x: x.op.name for x in order if isinstance(x.op, Variable) and x not in program.given}
        self.needs = {name: self.regions[node] for node, name in self.feeds.items()}
        every = [*(FusedGroup(node, self.regions[node]) for node in self.feeds), *self.groups]
        self.buffers = self._buffers(None)
        self.arena_bytes = self.unsliced_bytes = place(self.buffers.values())
        slabs = self._slabs(every)
        self.steps = slabs.steps if slabs else [SlabStep({group: group.region for group in every})]
        self._depths = slabs.depths if slabs else {}
        if slabs:
            self.buffers = self._buffers(slabs)
            self.arena_bytes = place(self.buffers.values())

    def _buffers(self, slabs: Slabs | None) -> dict[Node, Buffer]:
        def size(node: Node) -> int:
            return tensor_bytes(_room(self.regions[node], slabs.depths.get(node) if slabs else None), self.vectors)

        return lifetimes(self.fusion, self.feeds, self.outputs, size, self.targets, slabs.carried if slabs else ())

    def _slabs(self, groups: Sequence[FusedGroup]) -> Slabs | None:
        """Cut the plan into slabs of a few planes, if its tensors are large and that takes less memory."""
        small = self.unsliced_bytes <= self.program.settings.unsliced
        sums = any(isinstance(node.op, ReduceSum | WeightGradient) for node in self.fusion.home)
        if small or sums or len({self.regions[x][2] for x in self.outputs}) > 1:
            return None
        slabs = Slabs(groups, self.fusion, self.outputs, self._thickness())
        return slabs if place(self._buffers(slabs).values()) < self.unsliced_bytes else None

    def _thickness(self) -> int:
        """Return the output planes in a slab: enough to be worth a step, and to fill a layer of usual tiles."""
        depth, planes = self.outputs[0].shape[2], len(self.regions[self.outputs[0]][2])
        least, grain = max(THINNEST_SLAB, planes * SMALLEST_SLAB // self.unsliced_bytes), 1
        settings = self.program.settings
        for group, node in self._convolutions.items():
            problem, scale = self.problem(group, group.region), depth / node.shape[2]
            usual = costs.usual(problem, self.vectors, settings.algorithm, settings.precise)
            planes = 1 if usual.direct else usual.output_tile[0] * problem.stencils[0].spacing
            least, grain = max(least, planes * round(scale)), max(grain, round(scale))
        return rounded(least, grain)

    @cached_property
    def _convolutions(self) -> dict[FusedGroup, Node]:
        return {g: g.producer for g in self.groups if g.producer and isinstance(g.producer.op, Bilinear)}

    def problem(self, group: FusedGroup, region: Region) -> Problem:
        """Describe the convolution of a group, over a region of its output."""
        node = self._convolutions[group]
        assert isinstance(node.op, Bilinear)
        parts = tuple(x.shape[1] for x in self.fusion.parts(node.inputs[0]))
        return node.op.problem(node, parts, group.siblings, region, node.inputs[1] in self.program.constants)

    @cached_property
    def schedules(self) -> dict[FusedGroup, Schedule]:
        """The schedule of each convolution, chosen for its thickest step."""
        settings, threads, chosen = self.program.settings, self.program.threads, {}
        for group in self._convolutions:
            region = max((step.regions[group] for step in self.steps if group in step.regions), key=lambda r: len(r[2]))
            chosen[group] = costs.choose(
                self.problem(group, region), self.vectors, threads, settings.algorithm, settings.precise
            )
        return chosen

    @property
    def uses_fft(self) -> bool:
        return any(schedule.algorithm == "fft" for schedule in self.schedules.values())

    def room(self, node: Node) -> Shape:
        """Return the n,c,z,y,x shape of a node's memory."""
        return _room(self.regions[node], self._depths.get(node))

    def share(self, group: FusedGroup) -> float:
        """Return how many times the work of its schedule a convolution does over all steps."""
        return 1 if len(self.steps) == 1 else len(group.region[2]) / self.schedules[group].problem.out[2]

    @cached_property
    def scratch_bytes(self) -> int:
        """The scratch memory that the most demanding convolution needs, in bytes."""
        return max((sum(schedule.areas.values()) for schedule in self.schedules.values()), default=0)

    @property
    def nbytes(self) -> int:
        """The memory that a run takes besides its feeds and results, in bytes."""
        kept = sum(schedule.weights_bytes for schedule in self.schedules.values() if schedule.problem.constant)
        return self.arena_bytes + self.scratch_bytes + kept

    @cached_property
    def seconds(self) -> float:
        """The cost model's estimate of the time of a run, in seconds."""
        others = [group for group in self.groups if group not in self.schedules]
        touched = [x for group in others for x in (*self.fusion.reads(group), *group.nodes()) if x in self.buffers]
        moved = sum(tensor_bytes(extent(self.regions[x]), self.vectors) for x in touched)
        convolving = sum(costs.seconds(schedule) * self.share(group) for group, schedule in self.schedules.items())
        return convolving + moved / BYTES_A_SECOND / self.program.threads

    def timing(self, group: FusedGroup, seconds: float) -> LayerTiming:
        """Describe a group that took this long, for a profile."""
        schedule = self.schedules.get(group)
        method, flops = (str(schedule), schedule.problem.flops * self.share(group)) if schedule else ("", 0.0)
        return LayerTiming(describe(group, schedule), extent(group.region), method, flops, seconds)
