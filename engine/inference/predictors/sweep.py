"""Recurrent networks: whole sections in order, with the state carried from each run to the next."""

from pathlib import Path

import numpy as np

from ....datasets.box import Box, Triple
from ....datasets.volume import Volume
from ... import ops
from ...networks.network import Network
from ...networks.sweeping import sweep_window
from ...runtime.arena import Arena
from ...runtime.program import Program
from ...runtime.settings import Settings
from .base import Cost, TileWork, save_arrays

MOST_SECTIONS = 8  # In one run of the graph, which holds a copy of the step for each.
_STATES_KEPT = 4  # The writer lags a block behind, and neighbouring boxes may overlap.


class Sweep:
    """A `TilePredictor` for recurrent networks. It saves the state after each box, so that a sweep can resume."""

    def __init__(self, network: Network, shape: Triple, settings: Settings):
        self.shape, self.grain, self.halo = shape, (1, shape[1], shape[2]), (max(network.geometry.fov[0] - 1, 0), 0, 0)
        self._network, self._settings, self._arena = network, settings, Arena()
        self._programs: dict[tuple[int, range, bool], Program] = {}
        first = network.build(self._image(range(1)), sections=range(1))
        self._states = {name: ops.variable(f"state {name}", node.shape) for name, node in first.states.items()}

    def cost(self, box: Box) -> Cost:
        depth = min(box.shape[0], MOST_SECTIONS)
        program = self._program(box.ranges[0][:depth], False)
        shapes: dict[str, ops.Shape] = {"output": (1, self._network.output_channels, depth, *self.shape[1:])}
        shapes |= {f"state {name}": node.shape for name, node in self._states.items()}
        plan = program.plan({name: tuple(map(range, shape)) for name, shape in shapes.items()})
        states = (
            2 * sum(np.prod(node.shape) for node in self._states.values()) * np.dtype(self._settings.dtype).itemsize
        )
        seconds, voxels = plan.seconds * box.shape[0] / depth, self._needs(box.ranges[0]).size
        return Cost(seconds, plan.nbytes + int(states), voxels, fft=plan.uses_fft)

    def task(self, image: Volume, box: Box, folder: Path) -> TileWork:
        def compute(voxels: np.ndarray) -> np.ndarray:
            saved = sorted(int(path.stem) for path in folder.glob("*.npz"))
            start = max((z for z in saved if z <= box.start[0]), default=0)
            states = dict(np.load(folder / f"{start}.npz")) if start else {}
            for z in range(start, box.start[0], box.shape[0]):
                skipped = range(z, min(z + box.shape[0], box.start[0]))
                _, states = self._run(image.read(self._needs(skipped)), skipped, states)
            if start < box.start[0]:
                save_arrays(folder / f"{box.start[0]}.npz", states)
            output, states = self._run(voxels, box.ranges[0], states)
            save_arrays(folder / f"{box.stop[0]}.npz", states)
            for z in [z for z in saved if z <= box.start[0]][:-_STATES_KEPT]:
                (folder / f"{z}.npz").unlink()
            return output[:, :, *box.slices[1:]]

        return TileWork(lambda: image.read(self._needs(box.ranges[0])), compute)

    def report(self) -> None:
        for program in self._programs.values():
            program.report()

    def _window(self, sections: range) -> range:
        return sweep_window(self._network.frames, self._network.geometry, sections, self.shape[0])

    def _needs(self, sections: range) -> Box:
        geometry, window = self._network.geometry, self._window(sections)
        shape = (len(window), *geometry.input_shape(self.shape)[1:])
        return Box.of(shape, (window.start, 0, 0)).shift(-before for before, _ in geometry.margins)

    def _image(self, sections: range) -> ops.Node:
        return ops.variable("image", (1, self._network.input_channels, *self._needs(sections).shape))

    def _program(self, sections: range, is_first: bool) -> Program:
        """Return the program for these sections. Runs whose sections lie alike in their windows share one."""
        window = self._window(sections)
        own = range(sections.start - window.start, sections.stop - window.start)
        key = len(window), own, is_first
        if key not in self._programs:
            built = self._network.build(self._image(sections), states=None if is_first else self._states, sections=own)
            outputs = {f"state {name}": node for name, node in built.states.items()}
            wanted = {"z": slice(own.start, own.stop), "y": slice(self.shape[1]), "x": slice(self.shape[2])}
            outputs["output"] = ops.take(built.output, **wanted)
            self._programs[key] = Program(outputs, self._settings, arena=self._arena)
        return self._programs[key]

    def _run(
        self, voxels: np.ndarray, sections: range, states: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        first, outputs = self._window(sections).start, []
        for z in range(0, len(sections), MOST_SECTIONS):
            part = sections[z : z + MOST_SECTIONS]
            window = self._window(part)
            image = voxels[None, :, window.start - first : window.stop - first]
            states = self._program(part, not states).run({"image": image, **states})
            outputs.append(states.pop("output")[0])
        return np.concatenate(outputs, 1), states
