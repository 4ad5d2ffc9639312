"""The step that `train` takes and `bench` times: batches through the network, the loss and the optimiser."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from ...datasets.edges import binned_offsets
from ...datasets.sampling import Patch
from .. import ops
from ..base.pool import run_in_threads
from ..networks.binning import binning_of, unbinned
from ..networks.model import Model
from ..ops import Node
from ..parallel.mpi import Communicator
from ..runtime.settings import Settings
from .batches import ONE, PARTS, Batch, Feeds
from .config import Config
from .losses import total_loss
from .step import SGD, AdamW, Muon, TrainStep
from .strokes import FIRST_STEP, add_pseudo_labels

AVERAGED = 0.02
"""The model averages its weights and statistics over about this share of the steps so far."""
OPTIMISERS: dict[str, type[SGD | AdamW]] = {"muon": Muon, "adamw": AdamW, "sgd": SGD}


class Learner:
    """A model's weights and optimiser, with the step compiled for one shape of batch.

    `shapes` are the n,c,z,y,x shapes of a batch's image, target and weight. Outputs and targets are divided by `unit`
    in the loss. Where there is no label, the target is the starting model's prediction with the weight `distils`, or
    else, if the run `self_trains`, the class that the averaged weights predict.
    """

    def __init__(
        self,
        model: Model,
        config: Config,
        shapes: Sequence[tuple[int, ...]],
        comm: Communicator,
        unit: float = 1,
        distils: float = 0,
        self_trains: bool = False,
    ) -> None:
        self.initial, self.config, self.comm, network = model, config, comm, unbinned(model.network)
        image, target, weight = (ops.variable(f"batch/{n}", shape) for n, shape in zip(PARTS, shapes, strict=True))
        built = network.build(image, training=True)
        self.logits = built.logits
        self.distils = distils
        self.teacher = network.build(image, variables=not distils).output if distils or self_trains else None
        output = built.output
        if unit != 1:
            output, target = output * (1 / unit), target * (1 / unit)
        loss = total_loss(config.loss, built.logits, output, target, weight)
        pace = ops.variable("batch/pace", ONE)
        updates = {name: built.arrays[name] + (new - built.arrays[name]) * pace for name, new in built.updates.items()}
        optimizer = OPTIMISERS[config.optimizer](config.momentum, weight_decay=config.weight_decay or 0.0)
        settings = Settings(
            config.dtype, config.threads or comm.cores, config.algorithm, config.profile, comm.vector_bytes
        )
        self.cores = settings.cores
        self.train_step = TrainStep(loss, network.weights, network.statistics, updates, optimizer, settings)

    def step(self, number: int, batches: Iterator[Batch], rate: float) -> float:
        """Take the step with this number, counted from 0, on the next batches, and return the loss before it."""
        share = max(1 / (1 + AVERAGED * number), 1e-3) if self.config.average else 1.0
        fed = (self._feeds(batch, share, number) for batch in islice(batches, self.config.accumulate))
        return self.train_step.step(fed, rate, 1 - share, self.comm)

    def model(self) -> Model:
        """Return a copy of the model as it is now, with the averaged weights if the run averages."""
        arrays = self.train_step.weights(averaged=self.config.average) | self.train_step.statistics()
        return replace(self.initial, network=self.initial.network.with_arrays(arrays))

    def _feeds(self, batch: Batch, share: float, number: int) -> Feeds:
        feeds, patches = batch
        # Running statistics move a tenth of the way by themselves; slowed, they match the averaged weights.
        feeds["batch/pace"] = np.full(ONE, min(10 * share, 1), self.config.dtype)
        if self.teacher is not None:
            self._teach(self.teacher, feeds, number)
        if self.config.malis:
            self._apply_malis(feeds, patches)
        return feeds

    def _teach(self, teacher: Node, feeds: Feeds, number: int) -> None:
        """Give the voxels that have no label a target and a weight, from the teacher's prediction."""
        image, target, weight = (feeds[f"batch/{name}"] for name in PARTS)

        def predict(patches: np.ndarray) -> np.ndarray:
            return self.train_step.evaluate({"teacher": teacher}, {"batch/image": patches}, averaged=True)["teacher"]

        if self.distils:
            np.copyto(target, predict(image), where=weight == 0)
            weight[weight == 0] = self.distils
        elif number >= FIRST_STEP:
            add_pseudo_labels(image, target, weight, predict, number)

    def _apply_malis(self, feeds: Feeds, patches: list[Patch]) -> None:
        """Add MALIS to the voxel loss. Both are linear in their targets, so their sum is one target and one weight."""
        from .malis import malis_weights

        logits = self.train_step.evaluate({"logits": self.logits}, feeds)["logits"]
        offsets = binned_offsets(self.initial.offsets or (), binning_of(self.initial.network))
        constrained = self.config.malis == "constrained"

        def apply(n: int, patch: Patch) -> None:
            target, weight = feeds["batch/target"][n], feeds["batch/weight"][n]
            up, down = malis_weights(logits[n], patch.labels[0], offsets, patch.known, constrained, background=True)
            pull = weight * target + up * patch.known.size
            weight += (up + down) * patch.known.size
            np.divide(pull, weight, out=target, where=weight > 0)

        run_in_threads(apply, enumerate(patches), self.cores)
