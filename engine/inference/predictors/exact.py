"""Exact tiling: one graph for the whole volume, of which each tile computes only what it needs."""

from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path

import numpy as np

from ....datasets.box import Box, Triple, triple
from ....datasets.volume import Volume
from ... import ops
from ...networks.network import Network
from ...runtime.arena import Arena
from ...runtime.program import Plan, Program
from ...runtime.settings import Settings
from .base import Cost, TileWork, layers_of


class Exact:
    """A `TilePredictor` whose tiles equal the same part of one pass over the whole volume.

    The graph's `input` is the volume with a mirrored margin, grown at the far faces to a legal size.
    `size` sets the input's size outright, for an imported network that was exported at one that is not legal.
    """

    def __init__(
        self, network: Network, shape: Triple, settings: Settings, arena: Arena, size: Sequence[int] | None = None
    ):
        geometry = network.geometry
        self.shape = triple(ceil(side / scale) for side, scale in zip(shape, geometry.scale, strict=True))
        self.grain = triple(ceil(step / scale) for step, scale in zip(geometry.stride, geometry.scale, strict=True))
        self.halo = triple((fov - 1) // scale for fov, scale in zip(geometry.fov, geometry.scale, strict=True))
        self.input = Box.of(size or geometry.input_shape(self.shape), (-before for before, _ in geometry.margins))
        self.channels = network.output_channels
        image = ops.variable("image", (1, network.input_channels, *self.input.shape))
        self._program = Program({"output": network.build(image).output}, settings, arena=arena)
        self._last: dict[Box, Plan] = {}
        self._costs: dict[Box, Cost] = {}  # So that the next volume's tiles are chosen without planning.

    def cost(self, box: Box) -> Cost:
        if box not in self._costs:
            self._costs[box] = self._estimate(self.plan(box))
        return self._costs[box]

    def _estimate(self, plan: Plan) -> Cost:
        """Allow for smaller tiles at the volume's edge, which may not be worth slabs and so may need more memory."""
        edge = max(min(plan.unsliced_bytes, self._program.settings.unsliced) - plan.arena_bytes, 0)
        held = plan.arena_bytes / plan.unsliced_bytes
        weights = plan.nbytes - plan.arena_bytes - plan.scratch_bytes
        return Cost(plan.seconds, plan.nbytes + edge, self.needs(plan).size, held, plan.uses_fft, weights)

    def task(self, image: Volume, box: Box, folder: Path) -> TileWork:
        plan = self.plan(box)
        return TileWork(lambda: image.read(self.needs(plan)), lambda voxels: self.run(plan, voxels))

    def task_in_pieces(self, image: Volume, box: Box, depth: int) -> TileWork:
        """Return work that yields (box, voxels) for each part of the box between multiples of `depth` along z."""
        plan = self.plan(box)
        parts = layers_of(box, depth)

        def compute(voxels: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
            pieces = plan.prepare().pieces(self._feeds(plan, voxels), [part.ranges[0] for part in parts])
            for number, piece in enumerate(pieces):  # A generator, so that the plan lives as long as its pieces come.
                yield parts[number], piece[0]

        return TileWork(lambda: image.read(self.needs(plan)), compute)

    def report(self) -> None:
        self._program.report()
        self._program.profile.clear()

    def plan(self, box: Box) -> Plan:
        """Return the runtime's plan for a box. Only the last is kept, since a plan holds memory."""
        if box not in self._last:
            self._last = {box: self._program.plan({"output": (range(1), range(self.channels), *box.ranges)})}
        return self._last[box]

    def needs(self, plan: Plan) -> Box:
        """Return the box of the volume that a plan reads. It may reach into the mirror image.

        A plan that sees only the network's own padding needs nothing, and is given one voxel.
        """
        if "image" not in plan.needs:
            return Box.of((1, 1, 1))
        return Box.spanning(plan.needs["image"][2:]).shift(self.input.start)

    def run(self, plan: Plan, voxels: np.ndarray) -> np.ndarray:
        """Return the c,z,y,x prediction from the voxels that a plan `needs`."""
        return plan.run(self._feeds(plan, voxels))["output"][0]

    def _feeds(self, plan: Plan, voxels: np.ndarray) -> dict[str, np.ndarray]:
        return {name: voxels[None, channels.start : channels.stop] for name, (_, channels, *_) in plan.needs.items()}
