"""One step of training: a batch of patches through the loss and the optimiser."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import numpy as np

from ...datasets.sampling import Patch
from .. import ops
from ..networks.model import Model
from ..networks.network import SEED
from ..runtime.settings import Settings
from .descent import SGD, AdamW, Descent
from .losses import total_loss
from .recipe import Recipe

Feeds = dict[str, np.ndarray]
Batch = tuple[Feeds, list[Patch]]
ONE = (1, 1, 1, 1, 1)
AVERAGED = 0.02
"""The model averages its weights and statistics over about this share of the steps so far."""


def make_batch(recipe: Recipe, step: int) -> Batch:
    """The patches of a step, and the variables `batch/image`, `batch/target` and `batch/weight` that they fill."""
    size = recipe.batch
    patches = [recipe.sampler[step * size + n] for n in range(size)]
    feeds = {
        f"batch/{name}": np.stack([getattr(patch, name) for patch in patches], dtype=recipe.config.dtype)
        for name in ("image", "target", "weight")
    }
    known = sum(np.count_nonzero(patch.known) for patch in patches) / (size * patches[0].known.size)
    scale = (known or 1 if recipe.config.reduction == "labelled" else 1) * recipe.target_scale**2
    if scale != 1:
        feeds["batch/weight"] *= 1 / scale
    return feeds, patches


class Learner:
    def __init__(self, recipe: Recipe) -> None:
        config, network, example = recipe.config, recipe.model.network, recipe.sampler[0]
        self.recipe, self.config = recipe, config
        image, target, weight = (
            ops.variable(f"batch/{name}", (recipe.batch, *getattr(example, name).shape))
            for name in ("image", "target", "weight")
        )
        built = network.build(image, training=True)
        self.logits = built.logits
        loss = total_loss(config.loss or (), built.logits, built.output, target, weight)
        pace = ops.variable("batch/pace", ONE)
        updates = {name: built.arrays[name] + (new - built.arrays[name]) * pace for name, new in built.updates.items()}
        decay = config.weight_decay or 0.0
        optimizer = (
            SGD(config.momentum, decay) if config.optimizer == "sgd" else AdamW(config.momentum, weight_decay=decay)
        )
        settings = Settings(config.dtype, config.threads, config.algorithm, config.profile)
        self.descent = Descent(loss, network.weights, network.statistics, updates, optimizer, settings)

    def batches(self, first: int, workers: int) -> Generator[Batch, None, None]:
        """The batches of the steps from `first` on, made ahead of need."""
        with ThreadPoolExecutor(workers) as pool:
            ahead = deque(pool.submit(make_batch, self.recipe, first + n) for n in range(workers))
            for step in count(first + workers):
                batch = ahead.popleft().result()
                ahead.append(pool.submit(make_batch, self.recipe, step))
                yield batch

    def step(self, number: int, batch: Batch, rate: float) -> float:
        """Take the step with this number, counted from 0, and give the loss before it."""
        feeds, patches = batch
        share = max(1 / (1 + AVERAGED * number), 1e-3) if self.config.average else 1.0
        # Running statistics move a tenth of the way by themselves; slowed, they match the averaged weights.
        feeds["batch/pace"] = np.full(ONE, min(10 * share, 1), self.config.dtype)
        feeds[SEED] = np.full(ONE, (self.config.seed * 1_000_003 + number) % (1 << 24), self.config.dtype)
        if self.config.malis:
            self._apply_malis(feeds, patches)
        return self.descent.step(feeds, rate, average=1 - share)["loss"]

    def model(self) -> Model:
        arrays = self.descent.weights(averaged=self.config.average) | self.descent.statistics()
        return replace(self.recipe.model, network=self.recipe.model.network.with_arrays(arrays))

    def _apply_malis(self, feeds: Feeds, patches: list[Patch]) -> None:
        """Add MALIS to the voxel loss. Both are linear in their targets, so their sum is one target and one weight."""
        from .malis import malis_weights

        logits = self.descent.evaluate({"logits": self.logits}, feeds)["logits"]
        offsets, constrained = self.recipe.model.offsets or (), self.config.malis == "constrained"
        for n, patch in enumerate(patches):
            target, weight = feeds["batch/target"][n], feeds["batch/weight"][n]
            up, down = malis_weights(logits[n], patch.labels[0], offsets, patch.known, constrained, background=True)
            pull = weight * target + up * patch.known.size
            weight += (up + down) * patch.known.size
            np.divide(pull, weight, out=target, where=weight > 0)
