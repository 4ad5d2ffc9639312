"""The rules of `--normalize`, and the statistics that each takes from a volume."""

from collections.abc import Iterator, Sequence
from math import isfinite

import numpy as np

from ...engine.base.progress import advance
from ...engine.errors import InputError, suggest
from ..box import Box
from ..spool import spooled
from ..volume import Volume
from . import specimen
from .appearance import Appearance, summary_of
from .levelling import even_levels
from .normalizing import Intensities, check_finite
from .statistics import EVERYTHING, Moments, Range, Statistics, inside
from .windows import WINDOW, windows_of

DEFAULT_RULE = "structure"  # As "content", but with uneven sections levelled, and then `matched` to a model's images.
_FRAMELESS = (DEFAULT_RULE, "content")  # As "standard", but without constant sections and borders.
STANDARDISING = (*_FRAMELESS, "standard", "section")  # These give a mean near 0 and a standard deviation near 1.
RULES = (*_FRAMELESS, "none", "standard", "section", "unit", "symmetric", "percentile")
_Rule = str | tuple[float, float]
_PERCENTILES = (1, 99.8)
_ENOUGH = 1 << 20  # A search ends with the round that brings the voxels of specimen to this many.
_FARTHEST = 32  # Voxels beyond the fences are clipped at this many deviations. More would swamp float32's digits.


def check_rule(rule: str) -> str:
    """Refuse text that is not a rule's name or MEAN,STD, or one of those for each channel, joined by commas."""
    _parse(rule)
    return rule


def measure(volume: Volume, rule: str = DEFAULT_RULE, wanted: Box | None = None) -> Intensities:
    """Take the rule's statistics from a fixed sample of the volume, without its hot voxels.

    `wanted` is the part that the job needs. It bounds the search for a tiny specimen in a huge, blank volume.
    """
    channels, rules = volume.shape[0], _parse(rule)
    if len(rules) not in (1, channels):
        raise InputError(f"--normalize {rule} is for {len(rules)} channels, but {volume.name} has {channels}.")
    volume, rules = spooled(volume), rules * (channels // len(rules))
    boxes, statistics = _sampled(volume, rules, wanted or volume.box)
    fences = [EVERYTHING if each == "none" else seen.fences() for each, seen in zip(rules, statistics, strict=True)]
    ranges = [(seen.percentile(0), seen.percentile(100)) for seen in statistics]
    if any(low < fence[0] or high > fence[1] for (low, high), fence in zip(ranges, fences, strict=True)):
        statistics = _statistics(volume, rules, boxes, fences)[0]
    scaling, limits = np.empty((2, *volume.shape[:2])), []
    for channel, (each, seen, fence) in enumerate(zip(rules, statistics, fences, strict=True)):
        if not isfinite(seen.std):
            raise InputError(f"{volume.name} has values beyond 1e150, which is too large to compute with. Scale it.")
        scaling[:, channel].T[:] = middle, unit = _scaling(each, seen)
        limits.append((min(fence[0], middle - _FARTHEST * unit), max(fence[1], middle + _FARTHEST * unit)))
    if sectioned := [channel for channel, each in enumerate(rules) if each == "section"]:
        scaling[:, sectioned] = _section_moments(volume, fences)[:, sectioned]
    centre, spread = scaling
    spread = np.where(spread <= 1e-12 * np.abs(centre), 1, spread)
    adaptive = [channel for channel, each in enumerate(rules) if each == DEFAULT_RULE]
    appearances, uneven = [Appearance(seen.mean, seen.std) for seen in statistics], {}
    for channel in adaptive:
        seen = statistics[channel]
        windows = np.concatenate([np.empty(0, WINDOW), *seen.windows])
        if even := even_levels(windows):
            uneven[channel] = even
        voxels = seen.count if seen.std else 0
        appearances[channel] = Appearance.of(windows, seen.mean, spread[channel, 0], voxels, even)
    summary = {key: each for key, each in summary_of(appearances).items() if adaptive or key in ("mean", "std")}
    return Intensities(centre, spread, summary, fences, limits, adaptive, uneven)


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
        rules.append(rule)
    return rules


def _scaling(rule: _Rule, seen: Statistics) -> tuple[float, float]:
    """Return one channel's centre and spread."""
    if not isinstance(rule, str):
        return rule
    if rule == "none":
        return 0, 1
    if rule in (*_FRAMELESS, "standard", "section"):
        return seen.mean, seen.std
    low, high = map(seen.percentile, _PERCENTILES if rule == "percentile" else (0, 100))
    return ((low + high) / 2, (high - low) / 2) if rule == "symmetric" else (low, high - low)


def _sampled(volume: Volume, rules: Sequence[_Rule], wanted: Box) -> tuple[list[Box], list[Statistics]]:
    """Return the boxes of the sample and their statistics. A first sample that is mostly blank starts a search."""
    boxes = specimen.first_sample(volume.shape)
    statistics, found = _statistics(volume, rules, boxes)
    voxels = sum(box.size for box in boxes)
    if voxels == volume.box.size or found >= voxels / 4 or all(rule == "none" for rule in rules):
        return boxes, statistics
    boxes, found = [], 0
    for cells in specimen.search_rounds(volume.shape, wanted):
        statistics, more = _statistics(volume, rules, cells)
        is_first, found = not boxes, found + more
        boxes += cells
        if found >= _ENOUGH:
            break
    return boxes, statistics if is_first else _statistics(volume, rules, boxes)[0]


def _statistics(
    volume: Volume, rules: Sequence[_Rule], boxes: Sequence[Box], fences: Sequence[Range] | None = None
) -> tuple[list[Statistics], int]:
    """Return each channel's statistics within its fences, and the most voxels of specimen that any channel has."""
    voxels, found = sum(box.size for box in boxes), np.zeros(len(rules), int)
    step = -(-voxels // specimen.WHOLE_VOLUME) | 1  # Percentiles keep their tails, so a search thins those out.
    statistics = [Statistics(voxels // step, 0.011) if rule == "percentile" else Statistics(voxels) for rule in rules]
    frames = [Statistics(voxels) for _ in rules]  # These stand in for a channel that has no content at all.
    for box, block in _blocks(volume, boxes):
        for channel, (rule, sections) in enumerate(zip(rules, block, strict=True)):
            is_blank = sections.min() == sections.max()
            parts = [] if is_blank else [specimen.content(section) for section in sections]
            found[channel] += sum(part.size for part in parts)
            if rule in _FRAMELESS and not found[channel]:
                frames[channel].add(sections[:, 0, 0] if is_blank else sections.ravel())
            if rule == DEFAULT_RULE and parts:
                statistics[channel].windows.append(windows_of(sections, box, fences[channel] if fences else EVERYTHING))
            for part in parts if rule in _FRAMELESS else [sections]:
                values = part.ravel()[:: step if rule == "percentile" else 1]
                statistics[channel].add(inside(values, fences[channel]) if fences else values)
    return [seen if seen.count else frame for seen, frame in zip(statistics, frames, strict=True)], int(found.max())


def _section_moments(volume: Volume, fences: Sequence[Range]) -> np.ndarray:
    """Return the means and deviations of the sections, as (2, c, z)."""
    channels, depth, height, width = volume.shape
    result = np.empty((2, channels, depth))
    for slab in volume.box.blocks((8, height, width)):
        sample = specimen.section_sample(volume.shape, slab)
        for boxes in (sample, specimen.pieces([slab], channels)):  # All of the slab, if the sample is mostly blank.
            moments, found = {place: Moments() for place in np.ndindex(channels, slab.shape[0])}, 0
            for box, block in _blocks(volume, boxes):
                for channel, z in np.ndindex(block.shape[:2]):
                    section = block[channel, z]
                    moments[channel, box.start[0] - slab.start[0] + z].add(inside(section.ravel(), fences[channel]))
                    found += section.size * (section.min() != section.max())
            voxels = sum(box.size for box in boxes)
            if voxels == slab.size or found >= voxels / 4:
                break
        for (channel, z), seen in moments.items():
            result[:, channel, slab.start[0] + z] = seen.mean, seen.std
    return result


def _blocks(volume: Volume, boxes: Sequence[Box]) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield each box with its c,z,y,x voxels, which are finite."""
    is_long = sum(box.size for box in boxes) > specimen.WHOLE_VOLUME
    reads = volume.read_each(boxes)  # Not zipped with the boxes, which would hold each block a turn longer.
    for done, box in enumerate(boxes, 1):
        yield box, check_finite(next(reads), volume.name, box)
        if is_long:
            advance("Looking for the specimen", done, len(boxes))
