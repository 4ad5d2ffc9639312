"""How the channels of a regression target change when its volume is flipped or transposed, as the labels show it.

A distance stays as it is, a vector's components change sign and place, and a target that is shifted against its image
has no such rule at all. To tell these apart, a linear filter is fitted from the image to the labels. Applied to the
flipped image, it shows what the flipped labels ought to be.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import numpy as np
import scipy  # It loads `ndimage` at its first use, which most predictions never reach.

from .box import Box, Triple, triple
from .examples import Example

Rule = tuple[int, ...]
"""For each channel of a moved target, the channel that it comes from, counted from 1 and negative if it is negated."""

UNMOVED: Triple = (0, 1, 2)
STENCIL = np.array(list(product((-1, 0, 1), repeat=3)))
REACHES = (1, 3, 7)
"""The distances, in the finest voxels, at which the filter looks at the image."""
BLOCKS, BLOCK, SAMPLES, IMAGE_CHANNELS = 12, (24, 64, 64), 2000, 3
EXPLAINED = 0.03
"""Nothing can be told of a channel unless the filter explains this share of its variance."""
FOLD = 16
"""The side in voxels of the squares of a chessboard, whose colours are the two folds."""
TINY = 1e-12
TOLERANCE = 0.2
"""A rule may add to the filter's squared error this share of that error, or of the explained variance if less."""


@dataclass(frozen=True)
class Symmetries:
    """The flips and transpositions that a target allows, each with the rule for how its channels change."""

    flips: tuple[Rule | None, ...]  # Along z, y and x. None forbids the flip.
    swaps: Mapping[Triple, Rule]  # By the order of the axes, as `Augmenter.axis_order` gives it.
    rotates: bool = True  # Whether the labels stay right under a slight rotation.

    @staticmethod
    def of_scalars(channels: int) -> "Symmetries":
        """Return the symmetries of channels that have no direction: every move is allowed, and changes none."""
        same = _unchanged(channels)
        return Symmetries((same,) * 3, dict.fromkeys(map(triple, permutations(UNMOVED)), same))

    @staticmethod
    def of_flips(flips: Sequence[Rule | None], channels: int) -> "Symmetries":
        """Return the symmetries of a specimen in a fixed pose: these flips along z, y and x, and no transposition."""
        same = _unchanged(channels)
        return Symmetries(tuple(flips), {UNMOVED: same}, all(rule in (None, same) for rule in flips))

    def describe(self) -> dict[str, Any]:
        """Return the rules as plain data, for `restore`."""
        return {"flips": self.flips, "swaps": list(self.swaps.items()), "rotates": self.rotates}

    @staticmethod
    def restore(description: Mapping[str, Any]) -> "Symmetries":
        """Rebuild the rules from what `describe` gave."""
        flips = tuple(rule and tuple(rule) for rule in description["flips"])
        swaps = {triple(order): tuple(rule) for order, rule in description["swaps"]}
        return Symmetries(flips, swaps, description.get("rotates", True))

    @property
    def is_directional(self) -> bool:
        """Whether some move changes the channels."""
        return any(rule and rule != self.swaps[UNMOVED] for rule in (*self.flips, *self.swaps.values()))

    def turn(self, values: np.ndarray, order: Triple, signs: np.ndarray) -> np.ndarray:
        """Give the right channels to c,z,y,x values that were transposed by `order` and then flipped by `signs`."""
        for rule in self.swaps[order], *(rule for rule, sign in zip(self.flips, signs, strict=True) if sign < 0):
            if rule and rule != self.swaps[UNMOVED]:
                values = apply_rule(rule, values if values.dtype == bool else values.astype(np.float32, copy=False))
        return values


def apply_rule(rule: Rule, values: np.ndarray) -> np.ndarray:
    """Permute and negate the first axis of an array. Only floats can be negated."""
    return np.stack([values[n - 1] if n > 0 else -values[-n - 1] for n in rule])


def find_symmetries(examples: Sequence[Example], spacing: Sequence[float], orders: Sequence[Triple]) -> Symmetries:
    """Test the three flips, and the transpositions in `orders`, on a fixed sample of the labelled voxels."""
    seen, lengths, values, fold = (np.concatenate(each) for each in zip(*_samples(examples, spacing), strict=True))
    values, same = values / (np.abs(values).max() or 1), _unchanged(values.shape[1])
    nothing = Symmetries((None,) * 3, {UNMOVED: same})
    if min(fold.sum(), (~fold).sum()) < len(STENCIL):
        return nothing
    from_image, from_lengths = _Filter(seen, values, fold), _Filter(lengths, values, fold)
    if (from_image.error > (1 - EXPLAINED) * values.var(axis=0) + TINY).any():
        return nothing

    # Channels that lie between voxels, as affinities do, are shifted too little for a blurred image to show it. But the
    # length of all channels together does, wherever it explains a channel well.
    is_checked = (from_lengths.error < values.var(axis=0) / 2) & (len(same) > 1)

    def rule_for(stencil: np.ndarray) -> Rule | None:
        if not (rule := _least_harmful(from_image.harm(stencil))):
            return None
        sources = np.abs(rule) - 1
        harm = from_lengths.harm(stencil)[np.less(rule, 0).astype(int), np.arange(len(rule)), sources]
        return None if (harm[is_checked[sources]] > 1).any() else rule

    flips = tuple(rule_for(STENCIL * signs) for signs in 1 - 2 * np.eye(3, dtype=int))
    swaps = {order: rule for order in orders if order != UNMOVED and (rule := rule_for(STENCIL[:, order]))}
    return Symmetries(flips, {UNMOVED: same} | swaps)


def _unchanged(channels: int) -> Rule:
    return tuple(range(1, channels + 1))


class _Filter:
    """A linear map from (n, feature, tap) to (n, c) values. Each of two folds is predicted by a fit to the other."""

    def __init__(self, features: np.ndarray, values: np.ndarray, fold: np.ndarray) -> None:
        features = features - features.mean(axis=(0, 2), keepdims=True)
        self.features = (features / np.maximum(features.std(axis=(0, 2), keepdims=True), 1e-300)).astype(np.float32)
        self.values = values
        self.fits = [(part, *_fit(self.features[~part], values[~part])) for part in (fold, ~fold)]
        self.unmoved = self.predict(STENCIL)
        self.error = np.square(self.unmoved - values).mean(axis=0)

    def predict(self, stencil: np.ndarray) -> np.ndarray:
        """Apply the filter with each tap where `stencil` says, which is to flip or transpose the image."""
        taps, result = np.ravel_multi_index((stencil + 1).T, (3, 3, 3)), np.empty_like(self.values)
        for part, weights, bias in self.fits:
            result[part] = self.features[part][:, :, taps].reshape(part.sum(), -1) @ weights + bias
        return result

    def harm(self, stencil: np.ndarray) -> np.ndarray:
        """Measure the error added by averaging a moved channel into a source channel, as a share of the tolerance.

        The axes are (sign, moved channel, source channel), with the plus sign first.
        """
        moved, rest = self.predict(stencil) / 2, self.values - self.unmoved / 2
        squares = np.square(moved).mean(axis=0)[:, None] + np.square(rest).mean(axis=0)
        errors = squares + np.multiply.outer([-2, 2], moved.T @ rest / len(rest))
        variance = self.values.var(axis=0)
        allowed = TOLERANCE * np.minimum(self.error, variance - self.error).clip(0.1 * EXPLAINED * variance) + TINY
        return (errors - self.error) / allowed


def _least_harmful(harm: np.ndarray) -> Rule | None:
    """Choose the best rule by `_Filter.harm`, if any is harmless. Channels that may stay as they are do."""
    from scipy.optimize import linear_sum_assignment

    if harm[0].diagonal().max() <= 1:
        return _unchanged(harm.shape[1])
    channels, sources = linear_sum_assignment(harm.min(axis=0))
    plus, minus = harm[:, channels, sources]
    if np.minimum(plus, minus).max() > 1:
        return None
    return tuple(np.where(plus <= np.maximum(minus, 0), sources + 1, -sources - 1).tolist())


def _fit(features: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and the bias of a ridge regression."""
    rows = features.reshape(len(features), -1).astype(float)
    mean = rows.mean(axis=0)
    rows -= mean
    gram = rows.T @ rows + (0.01 * len(rows) + len(mean)) * np.eye(len(mean))
    weights = np.linalg.solve(gram, rows.T @ values)
    return weights, values.mean(axis=0) - mean @ weights


def _samples(examples: Sequence[Example], spacing: Sequence[float]) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield, for voxels near some anchors, the image and the labels' length round them, their labels and their fold."""
    rng = np.random.default_rng(0)
    steps = np.maximum(np.rint(np.outer(REACHES, min(spacing) / np.array(spacing))), 1).astype(int)
    margin = 2 * steps[-1]
    for number in range(BLOCKS):
        example = examples[number * len(examples) // BLOCKS]
        corner = rng.choice(example.index.positions) - np.array(BLOCK) // 2
        box = Box.of(BLOCK, corner).intersect(example.labels.volume.box)
        values, known = example.labels.read(box)
        voxels = rng.permutation(np.argwhere(known))[:SAMPLES]
        image = example.normalized.read(box.shift(example.offset).grow(margin))[:IMAGE_CHANNELS].astype(np.float32)
        # Local contrast shows textures and edges, which no linear filter of the brightness does.
        contrast = np.abs(image - scipy.ndimage.uniform_filter(image, (1, *(steps[1] | 1))))
        seen = [
            _at_stencil(scipy.ndimage.uniform_filter(channel, step | 1), voxels + margin, step)
            for channel in (*image, *contrast)
            for step in steps
        ]
        values = np.where(known, values, 0).astype(float)
        lengths = _at_stencil(np.pad(np.linalg.norm(values, axis=0), 1, "symmetric"), voxels + 1, steps[0])
        fold = ((voxels + box.start) // FOLD).sum(axis=1) % 2 == 0
        yield np.stack(seen, axis=1, dtype=float), lengths[:, None], values[:, *voxels.T].T, fold


def _at_stencil(volume: np.ndarray, voxels: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Gather the (n, tap) values of a z,y,x volume at the stencil round each of n voxels."""
    return volume[*(voxels[:, None] + STENCIL * step).T].T
