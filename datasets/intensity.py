"""Normalisation: a rule, the statistics that it takes from a volume, and the volume as a network sees it.

intensities = measure(volume, rule)
image = normalized(volume, intensities)      # a float32 Volume that refuses NaN and infinity as it is read
intensities.summary                          # what a model keeps, for `warn_of_drift`
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import isfinite

import numpy as np
from numpy.typing import DTypeLike

from ..engine.errors import InputError, suggest
from ..engine.progress import log
from .box import Box
from .spool import spooled
from .volume import Volume

DEFAULT_RULE = "content"  # As "standard", but without constant sections and borders.
RULES = (DEFAULT_RULE, "none", "standard", "section", "unit", "symmetric", "percentile")
_Rule = str | tuple[float, float]
_PERCENTILES = (1, 99.8)
_WHOLE_VOLUME, _WHOLE_SECTION = 1 << 25, 1 << 22  # Up to this many voxels, the sample is all of them.


@dataclass(frozen=True)
class Intensities:
    """A normalised voxel is (voxel - centre) / spread. Both are (c, z), and only `section` varies along z."""

    centre: np.ndarray
    spread: np.ndarray
    summary: dict[str, list[float]]  # "mean" and "std" of each channel, before normalisation.


def check_rule(rule: str) -> str:
    """Refuse text that is not a rule's name or MEAN,STD, or one of those for each channel, joined by commas."""
    _parse(rule)
    return rule


def measure(volume: Volume, rule: str = DEFAULT_RULE) -> Intensities:
    """Take the rule's statistics from a sample that depends on nothing but the volume's shape."""
    channels, rules = volume.shape[0], _parse(rule)
    if len(rules) not in (1, channels):
        raise InputError(f"--normalize {rule} is for {len(rules)} channels, but {volume.name} has {channels}.")
    volume = spooled(volume)
    sample = [check_finite(volume.read(box), volume.name, box) for box in _sample(volume.shape[1:])]
    sections = _section_moments(volume) if "section" in rules else None
    scaling, moments = np.empty((2, *volume.shape[:2])), np.empty((2, channels))
    for channel in range(channels):
        each, pieces = rules[channel % len(rules)], [piece[channel] for piece in sample]
        planes = [plane for piece in pieces for plane in piece]
        if each == DEFAULT_RULE:
            planes = [part for part in map(_content, planes) if part.size] or planes
        moments[:, channel] = _moments(planes)
        if sections is not None and each == "section":
            scaling[:, channel] = sections[:, channel]
        else:
            scaling[:, channel].T[:] = _scaling(each, pieces, moments[:, channel])
    centre, spread = scaling
    is_constant = spread <= 1e-12 * np.abs(centre)
    return Intensities(
        centre, np.where(is_constant, 1, spread), {"mean": moments[0].tolist(), "std": moments[1].tolist()}
    )


def normalized(
    volume: Volume, intensities: Intensities, dtype: DTypeLike = "float32", empty: Callable[..., np.ndarray] = np.empty
) -> Volume:
    """The volume as a network sees it. Reading a NaN or infinite voxel from it raises an InputError."""
    centre, scale = (each[..., None, None].astype(dtype) for each in (intensities.centre, 1 / intensities.spread))

    def fetch(box: Box) -> np.ndarray:
        sections, voxels = box.slices[0], empty((volume.shape[0], *box.shape), dtype)
        np.subtract(volume.fetch(box), centre[:, sections], out=voxels, dtype=dtype)
        voxels *= scale[:, sections]
        return check_finite(voxels, volume.name, box) if volume.dtype.kind == "f" else voxels

    return replace(volume, dtype=np.dtype(dtype), fetch=fetch)


def check_finite(voxels: np.ndarray, name: str, box: Box) -> np.ndarray:
    """Hand back the c,z,y,x voxels of `box`, unless one is NaN or infinite."""
    if voxels.dtype.kind == "f" and not (isfinite(voxels.min()) and isfinite(voxels.max())):
        channel, *place = np.unravel_index(np.isfinite(voxels).argmin(), voxels.shape)
        kind = "a NaN" if np.isnan(voxels[channel, *place]) else "an infinite"
        raise InputError(
            f"{name} has {kind} voxel at z,y,x = {','.join(map(str, np.add(place, box.start)))} in channel {channel}. "
            "Replace such voxels with a finite value, for example with numpy.nan_to_num."
        )
    return voxels


def warn_of_drift(trained: Mapping[str, Sequence[float]], seen: Intensities, name: str) -> None:
    """Warn if a volume's intensities are far from `trained`, the summary that a model kept."""
    pairs = zip(trained["mean"], trained["std"], seen.summary["mean"], seen.summary["std"], strict=False)
    for channel, (mean, std, new_mean, new_std) in enumerate(pairs):
        if abs(new_mean - mean) > 2 * std or not std / 3 <= new_std <= 3 * std:
            log.warning(
                f"The intensities of {name} (channel {channel}: {new_mean:.4g} ± {new_std:.4g}) are far from those "
                f"that the model was trained on ({mean:.4g} ± {std:.4g}). Check that it is the same kind of image."
            )


def _parse(text: str) -> list[_Rule]:
    rules: list[_Rule] = []
    words = iter(text.replace(" ", "").split(","))
    for word in words:
        try:
            rule = word if word in RULES else (float(word), float(next(words, "")))
        except ValueError:
            raise InputError(f"'{text}' is no rule for --normalize. {suggest(word, [*RULES, 'MEAN,STD'])}") from None
        if isinstance(rule, tuple) and not (isfinite(rule[0]) and 0 < rule[1] < np.inf):
            raise InputError(f"--normalize {text} needs a finite MEAN and an STD above 0.")
        rules.append((0, 1) if rule == "none" else rule)
    return rules


def _scaling(rule: _Rule, pieces: list[np.ndarray], moments: np.ndarray) -> tuple[float, ...]:
    """One channel's centre and spread."""
    if not isinstance(rule, str):
        return rule
    if rule in (DEFAULT_RULE, "standard"):
        return tuple(moments)
    if rule == "percentile":
        low, high = np.percentile(np.concatenate(pieces, None, dtype=np.float32), _PERCENTILES, overwrite_input=True)
    else:
        low, high = float(min(piece.min() for piece in pieces)), float(max(piece.max() for piece in pieces))
    return ((low + high) / 2, (high - low) / 2) if rule == "symmetric" else (low, high - low)


def _windows(length: int, count: int, width: int) -> list[range]:
    """Evenly spread stretches of an axis, or all of it if they would cover it."""
    if count * width >= length:
        return [range(length)]
    starts = ((2 * i + 1) * length // (2 * count) - width // 2 for i in range(count))
    return [range(start, start + width) for start in starts]


def _sample(shape: Sequence[int]) -> Iterator[Box]:
    if Box.of(shape).size <= _WHOLE_VOLUME:
        return iter([Box.of(shape)])
    return map(Box.spanning, product(_windows(shape[0], 16, 4), *(_windows(side, 4, 128) for side in shape[1:])))


def _content(plane: np.ndarray) -> np.ndarray:
    """A section without the constant rows and columns round it. Nothing is left of a constant section."""
    for _ in range(2):
        varied = np.flatnonzero(plane.min(1) != plane.max(1))
        if not varied.size:
            return plane[:0]
        plane = plane[varied[0] : varied[-1] + 1].T
    return plane


def _moments(planes: Sequence[np.ndarray]) -> tuple[float, float]:
    """Mean and standard deviation, summed in float64 about one voxel's value so that no digits cancel."""
    origin, count, total, squares = float(planes[0].flat[0]), 0, 0.0, 0.0
    for plane in planes:
        offsets = np.subtract(plane, origin, dtype=np.float64).ravel()
        count, total, squares = (
            count + offsets.size,
            total + offsets.sum(),
            squares + np.einsum("i,i", offsets, offsets),
        )
    return origin + total / count, max(squares / count - (total / count) ** 2, 0) ** 0.5


def _section_moments(volume: Volume) -> np.ndarray:
    """Means and deviations, as (2, c, z)."""
    channels, depth, height, width = volume.shape
    count = 4 if height * width > _WHOLE_SECTION else max(height, width)
    windows = list(product(_windows(height, count, 256), _windows(width, count, 256)))
    moments = np.empty((2, channels, depth))
    for slab in volume.box.blocks((8, height, width)):
        boxes = [Box.spanning((slab.ranges[0], *window)) for window in windows]
        pieces = [check_finite(volume.read(box), volume.name, box) for box in boxes]
        for channel, z in np.ndindex(channels, slab.shape[0]):
            moments[:, channel, slab.start[0] + z] = _moments([piece[channel, z] for piece in pieces])
    return moments
