"""The time of one network's forward pass or training step, in all and by layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, Unpack

import numpy as np

from .. import ops
from ..base.options import checked
from ..base.progress import log
from ..base.shared_options import InputShape, MachineOptions, PathName, sizes
from ..errors import InputError
from ..networks.loading import is_trained, load_model, load_network
from ..networks.model import Model
from ..networks.network import SEED, Network
from ..parallel.mpi import Communicator
from ..runtime.profile import LayerTiming
from ..runtime.program import Program
from ..runtime.settings import Settings
from ..training.config import Config
from ..training.learner import Learner
from .baselines.api import check_peers, time_peers
from .baselines.timing import best_seconds
from .options import Names, Repeats

PLANE, CUBE = (1, 512, 512), (64, 64, 64)  # The default z,y,x outputs of 2D and 3D networks.


@dataclass(frozen=True)
class NetworkTime:
    """The time of a network's forward pass or training step. Shapes are z,y,x voxels."""

    mode: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    threads: int
    seconds: float  # From the input as a NumPy array to the output as one, or to the updated weights.
    voxels_per_second_per_core: float
    layers: list[LayerTiming]  # Each fused pass over memory, in one more run.
    statistics: dict[str, dict[str, float]]
    peers: dict[str, float]  # The seconds of each other runtime.


@checked
def bench_network(
    net: PathName | Network | Model,
    mode: Literal["infer", "train"] = "infer",
    input_shape: InputShape = None,
    repeats: Repeats = 5,
    against: Names = (),
    **options: Unpack[MachineOptions],
) -> NetworkTime:
    """Time a forward pass, or the step that `train` takes with the square loss and AdamW, on a batch of one.

    The best of `repeats` warm runs counts. `against` names other runtimes to time: torch, onnxruntime or openvino.
    """
    check_peers(against, mode)
    settings, model = Settings(**options), load_model(net) if is_trained(net) else None  # type: ignore[arg-type]
    network = model.network if model else load_network(net)
    shape = _input_shape(network, sizes(input_shape) if input_shape else model.patch if model else None)
    if model and model.fixed_size and shape != model.patch:
        raise InputError(f"This model runs only at its exported size, {model.patch}. Leave out --input-shape.")
    image = np.random.default_rng(0).standard_normal((1, network.input_channels, *shape)).astype(settings.dtype)
    output = network.build(ops.variable("image", image.shape)).output
    if mode == "infer":
        program, feeds = Program({"output": output}, settings), {"image": image}
        seconds = best_seconds(lambda: program.run(feeds), repeats)
    else:
        ones = np.ones(output.shape, settings.dtype)
        feeds = {"batch/image": image, "batch/target": ones, "batch/weight": ones, SEED: np.zeros((1,) * 5)}
        config = Config(loss=("square",), optimizer="adamw", weight_decay=0.05, **options)
        learner = Learner(Model(network), config, [image.shape, ones.shape, ones.shape], Communicator())
        seconds, program = best_seconds(lambda: _step(learner, feeds), repeats), learner.train_step.program
    program.settings = replace(settings, profile=True)
    program.plan().run(feeds)
    out, profile = output.shape[2:], program.profile
    rate = prod(out) / seconds / settings.cores
    peers = time_peers(network, shape, mode, against, settings.cores, repeats) if against else {}
    return NetworkTime(mode, shape, out, settings.cores, seconds, rate, profile.layers, profile.statistics(), peers)


def _step(learner: Learner, feeds: dict[str, np.ndarray]) -> None:
    if not np.isfinite(learner.step(learner.train_step.steps, iter([(feeds, [])]), 1e-4)):
        raise InputError("The loss of this network is not finite on random input, so a step cannot be timed.")


def _input_shape(network: Network, asked: Sequence[int] | None) -> tuple[int, ...]:
    geometry = network.geometry
    if not asked:
        return geometry.input_shape(CUBE if geometry.fov[0] > 1 else PLANE)
    shape = geometry.legal(asked)
    if shape != tuple(asked):
        log.warning(f"The network cannot take {tuple(asked)}; timing the next size that it can, {shape}.")
    return shape
