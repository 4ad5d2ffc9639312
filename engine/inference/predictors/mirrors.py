"""The axes along which a model's predictions may be flipped, and what each flip does to the channels."""

import numpy as np
import scipy  # It loads `ndimage` at its first use, which most predictions never reach.

from ....datasets.symmetry import Rule
from ... import ops
from ...errors import InputError
from ...networks.model import Model
from ...networks.network import Network
from ...runtime.program import Program
from ...runtime.settings import Settings
from ...tasks import find_task

ALIKE = 0.5
"""From this correlation on, a channel is taken to be the same in a mirror image, or its negative."""
PROBE = (16, 48, 48)


def mirror_rules(model: Model, settings: Settings) -> dict[int, Rule | None]:
    """Return the rule for each axis that may be flipped. None stands for channels that stay as they are."""
    network = model.network
    axes = [1, 2] if network.recurrent or network.geometry.fov[0] == 1 else [0, 1, 2]
    task = find_task(model.task)
    mirrors = model.mirrors or (task and not task.discrete and _probed(model, axes, settings))
    if not mirrors:
        return dict.fromkeys(axes)
    if not any(mirrors[axis] for axis in axes):
        raise InputError(
            "The model's labels did not show what a flip does to its outputs, so a mean over flips could spoil them. "
            "Leave out --flips. If they have no direction, train values with --augment flip, or classes with "
            "--all-symmetries."
        )
    return {axis: mirrors[axis] for axis in axes if mirrors[axis]}


def _probed(model: Model, axes: list[int], settings: Settings) -> list[Rule | None] | None:
    """Find the rules that a model follows on smooth noise, or None if it negates no channel."""
    network: Network = model.network
    shape = model.patch or network.geometry.input_shape(PROBE)
    noise = np.random.default_rng(0).standard_normal((4, network.input_channels, *shape))
    noise = scipy.ndimage.gaussian_filter(noise, (0, 0, 2, 2, 2), mode="wrap")
    noise /= noise.std()
    program = Program({"output": network.build(ops.variable("image", noise.shape)).output}, settings)

    def standardised(axis: int | tuple[()]) -> np.ndarray:
        output = np.flip(program.run({"image": np.flip(noise, axis).copy()})["output"], axis)
        rows = np.moveaxis(output, 1, 0).reshape(network.output_channels, -1).astype(float)
        return (rows - rows.mean(axis=1, keepdims=True)) / np.maximum(rows.std(axis=1, keepdims=True), 1e-300)

    plain = standardised(())
    correlations = {axis: (plain * standardised(2 + axis)).mean(axis=1) for axis in axes}
    if min(each.min() for each in correlations.values()) > -ALIKE:
        return None
    rules = {
        axis: tuple(channel if value > 0 else -channel for channel, value in enumerate(each, 1))
        for axis, each in correlations.items()
        if np.abs(each).min() >= ALIKE
    }
    return [rules.get(axis) for axis in range(3)]
