"""A plan bound to memory, ready to take its steps."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..kernels.compiler import compiled_for_now
from ..kernels.memory import tensor
from ..kernels.transposes import transfer
from ..ops import Node, ShapeError
from ..ops.layout import as_slices
from ..ops.node import extent, whole
from .fusion import Group
from .lowering import Lowering

if TYPE_CHECKING:
    from .plan import Plan


class Run:
    def __init__(self, plan: Plan, arena: np.ndarray, scratch: np.ndarray) -> None:
        self.arena, self.scratch, self._plan = arena, scratch, plan
        self._arrays = {x: tensor(plan.room(x), plan.vectors, arena[at.offset :]) for x, at in plan.buffers.items()}
        self._lowerings = [Lowering(plan, step, self._arrays, scratch) for step in plan.steps]
        compiled_for_now()

    def __call__(self, feeds: Mapping[str, np.ndarray | float]) -> dict[str, np.ndarray]:
        plan, program = self._plan, self._plan.program
        given = {node: self._checked(node, name, feeds[name]) for node, name in plan.feeds.items()}
        empty = program.reserve.results
        results = {name: empty(extent(plan.regions[x]), plan.vectors.dtype) for name, x in plan.results.items()}
        seconds = Counter[Group]()
        for step, lowering in zip(plan.steps, self._lowerings, strict=True):
            for node, places in step.moves.items():
                self._move(node, places)
            for node, array in given.items():
                self._exchange(lowering, node, array, inward=True)
            start = time.monotonic()
            lowering.tasks.run()
            if program.settings.profile:
                seconds.update(lowering.seconds(start))
            for name, array in results.items():
                self._exchange(lowering, plan.results[name], array, inward=False)
        if program.settings.profile:
            program.profile.add(plan, seconds, [clock for each in self._lowerings for clock in each.workspace.clocks])
        return results

    def _checked(self, node: Node, name: str, value: np.ndarray | float) -> np.ndarray:
        array, region = np.asarray(value), self._plan.regions[node]
        shape = extent(region)
        if array.shape == node.shape:
            return array[as_slices(region, whole(node.shape))]
        if array.shape != shape and (array.size > 1 or max(shape) > 1):
            raise ShapeError(f"'{name}' must have shape {shape} (n,c,z,y,x), not {array.shape}.")
        return array.reshape(shape)

    def _exchange(self, lowering: Lowering, node: Node, array: np.ndarray, inward: bool) -> None:
        """Copy what a step feeds or makes of a node, between its tensor and the caller's array."""
        if region := lowering.regions.get(node):
            pair = array[as_slices(region, self._plan.regions[node])], lowering.array(node)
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
