"""Running a plan: binding it to memory, feeding it, and taking its steps."""

import time
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..kernels.compiler import compiled_for_now
from ..kernels.memory import tensor
from ..kernels.transposes import transfer
from ..ops import Node, Region, ShapeError
from ..ops.layout import as_slices
from ..ops.node import extent, whole
from .fusion import FusedGroup
from .lowering import Lowering
from .planning import StaticPlan
from .slabs import with_planes

_ROW_SCRATCH = 1 << 16  # Bytes for each thread, in passes that do not convolve.
Feeds = Mapping[str, np.ndarray | float]


class Run:
    """A plan that is bound to memory and lowered to kernel launches. Calling it runs them."""

    def __init__(self, plan: StaticPlan, arena: np.ndarray, scratch: np.ndarray) -> None:
        self.arena, self.scratch, self._plan = arena, scratch, plan
        self._arrays = {x: tensor(plan.room(x), plan.vectors, arena[at.offset :]) for x, at in plan.buffers.items()}
        self._lowerings = [Lowering(plan, step, self._arrays, scratch) for step in plan.steps]
        compiled_for_now()

    def __call__(self, feeds: Feeds) -> dict[str, np.ndarray]:
        results = {name: self._empty(self._plan.regions[x]) for name, x in self._plan.results.items()}
        for lowering in self._steps(feeds):
            for name, array in results.items():
                node = self._plan.results[name]
                self._exchange(lowering, node, array, self._plan.regions[node], inward=False)
        return results

    def pieces(self, feeds: Feeds, cuts: Sequence[range]) -> Iterator[np.ndarray]:
        """Yield these ranges of planes of the plan's only result, each as soon as it is made."""
        (node,) = self._plan.results.values()
        waiting, array = [with_planes(self._plan.regions[node], planes) for planes in cuts], None
        for lowering in self._steps(feeds):
            while waiting and (made := lowering.regions.get(node)) and waiting[0][2].start < made[2].stop:
                array = self._empty(waiting[0]) if array is None else array
                self._exchange(lowering, node, array, waiting[0], inward=False)
                if waiting[0][2].stop > made[2].stop:
                    break
                yield array
                waiting, array = waiting[1:], None

    def _empty(self, region: Region) -> np.ndarray:
        return self._plan.program.arena.results(extent(region), self._plan.vectors.dtype)

    def _steps(self, feeds: Feeds) -> Iterator[Lowering]:
        """Run the steps, and yield each once it has run."""
        plan, program = self._plan, self._plan.program
        seconds: dict[FusedGroup, float] = {}
        given = {node: self._checked(node, name, feeds[name]) for node, name in plan.feeds.items()}
        for step, lowering in zip(plan.steps, self._lowerings, strict=True):
            for node, places in step.moves.items():
                self._move(node, places)
            for node, array in given.items():
                self._exchange(lowering, node, array, plan.regions[node], inward=True)
            start = time.perf_counter()
            lowering.launches.run()
            for group, more in lowering.seconds(start).items() if program.settings.profile else ():
                seconds[group] = seconds.get(group, 0) + more
            yield lowering
        if program.settings.profile:
            clocks = [clock for each in self._lowerings for clock in each.workspace.clocks]
            program.profile.add([plan.timing(group, seconds[group]) for group in plan.groups], clocks)

    def _checked(self, node: Node, name: str, value: np.ndarray | float) -> np.ndarray:
        array, region = np.asarray(value), self._plan.regions[node]
        shape = extent(region)
        if array.shape == node.shape:
            return array[as_slices(region, whole(node.shape))]
        if array.shape != shape and (array.size > 1 or max(shape) > 1):
            raise ShapeError(f"'{name}' must have shape {shape} (n,c,z,y,x), not {array.shape}.")
        return array.reshape(shape)

    def _exchange(self, lowering: Lowering, node: Node, array: np.ndarray, held: Region, inward: bool) -> None:
        """Copy what a step feeds or makes of a node, between its tensor and an array that holds a region of it."""
        if made := lowering.regions.get(node):
            region = with_planes(made, range(max(made[2].start, held[2].start), min(made[2].stop, held[2].stop)))
            pair = array[as_slices(region, held)], lowering.array(node, region)
            transfer(*(pair if inward else pair[::-1]), self._plan.program.threads)

    def _move(self, node: Node, places: range) -> None:
        """Bring planes to the start of a tensor, in runs that do not overlap their new place."""
        array = self._arrays[node]
        planes = np.lib.stride_tricks.as_strided(
            array,
            (len(array), 1, array.shape[2], 1, array.strides[2] // array.itemsize),
            (array.strides[0], 0, array.strides[2], 0, array.itemsize),
        )
        for first in range(0, len(places), places.start):
            part = places[first : first + places.start]
            source = planes[:, :, part.start : part.stop]
            transfer(source, planes[:, :, first : first + len(part)], self._plan.program.threads)


class Plan(StaticPlan):
    """A plan that can run. Memory is taken, and kernels are compiled, when it first does."""

    _run: Run | None = None

    def prepare(self) -> Run:
        """Take memory and compile kernels, if that is still to do."""
        scratch_bytes = max(self.scratch_bytes, self.program.threads * _ROW_SCRATCH)
        arena, scratch = self.program.arena.memory(self.arena_bytes, scratch_bytes)
        if not self._run or self._run.arena is not arena or self._run.scratch is not scratch:
            self._run = None
            self._run = Run(weakref.proxy(self), arena, scratch)  # A cycle would keep an outgrown arena alive.
        return self._run

    def run(self, feeds: Feeds) -> dict[str, np.ndarray]:
        """Feed each variable whole, or its region in `needs`, and return the wanted regions as new arrays."""
        return self.prepare()(feeds)
