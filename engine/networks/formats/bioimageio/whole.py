"""Running a model of arithmetic steps on a whole array in memory, as a package's test does."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from .... import ops
from ....runtime.program import Program
from ...model import Model
from ...network import Network
from ...steps import ArithmeticStep, Reorient, Step
from ...steps.arithmetic import Pooled


@dataclass(frozen=True)
class _ArrayStatistics:
    """The `Measured` of a c,z,y,x array, with the model's `input` beside it."""

    voxels: np.ndarray
    input: np.ndarray

    def moments(self, over: Pooled, masked: bool = False) -> tuple[np.ndarray, np.ndarray]:
        axes = _numbers(over)
        return self.voxels.mean(axes, float, keepdims=True), self.voxels.std(axes, float, keepdims=True)

    def percentile(self, percent: float, over: Pooled) -> np.ndarray:
        return np.percentile(self.voxels, percent, _numbers(over), keepdims=True)

    def count(self, over: Pooled) -> int:
        return prod(self.voxels.shape[axis] for axis in _numbers(over))

    def of_input(self, channels: range) -> "_ArrayStatistics":
        return _ArrayStatistics(self.input[channels.start : channels.stop], self.input)

    def mask(self) -> np.ndarray:
        return np.ones(1, bool)


def _numbers(over: Pooled) -> tuple[int, ...]:
    return tuple(map("czyx".index, over))


def after_steps(steps: Sequence[Step], voxels: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return c,z,y,x voxels after some steps of a model whose input is `image`. `Reorient` is not undone."""
    for step in steps:
        if isinstance(step, Reorient):
            voxels = voxels.transpose(0, *(axis + 1 for axis in step.order))
        elif isinstance(step, ArithmeticStep):
            voxels, channels = voxels.copy(), list(step.channels or range(len(voxels)))
            voxels[channels] = step.apply(voxels[channels], _ArrayStatistics(voxels[channels], image))
    return voxels


def network_output(network: Network, voxels: np.ndarray) -> np.ndarray:
    """Return the network's c,z,y,x output for an input of a legal size."""
    graph = network.build(ops.variable("image", (1, *voxels.shape)))
    return Program({"output": graph.output}).run({"image": np.ascontiguousarray(voxels[None])})["output"][0]


def whole_output(model: Model, image: np.ndarray) -> np.ndarray:
    """Return the result for a c,z,y,x image of float32, with its axes in the network's order."""
    return after_steps(model.after, network_output(model.network, after_steps(model.before, image, image)), image)
