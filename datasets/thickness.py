"""How thin the labelled structures are, and how much of the image's contrast survives binning."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .binning import by_block
from .box import Box, Triple, triple
from .examples import Example

BLOCK = (32, 192, 192)
BLOCKS = 24
"""At most so many blocks are measured, or one for each class if those are more."""
THIN_SHARE = 0.2
"""A class is as thick as the run of its voxels that this share of its runs are shorter than."""


@dataclass(frozen=True)
class Thickness:
    """The thickness of the thinnest class, or of the objects, from the runs of one label along each axis."""

    voxels: tuple[float, ...]  # Along z, y and x. A run ends at an unknown voxel too, so this errs on the thin side.
    is_stroked: bool  # The labels are brush strokes, which show next to no borders. `voxels` is the brush's width.


def label_thickness(examples: Sequence[Example], by_class: bool) -> Thickness:
    """Measure each class, or unless `by_class` all objects together, in a fixed sample of blocks."""
    lengths: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
    borders = ends = 0
    for example, box in _blocks(examples, by_class):
        values, known = example.labels.read(box)
        values = values > 0 if values.dtype.kind == "f" else values  # A heat map's objects are its Gaussians.
        for axis in range(3):
            lines, seen = (np.moveaxis(each, axis, 2)[:, ::2] for each in (values[0], known))
            is_border = (lines[..., 1:] != lines[..., :-1]) & seen[..., 1:] & seen[..., :-1]
            is_end = is_border | (seen[..., 1:] != seen[..., :-1])
            if axis:
                borders, ends = borders + is_border.sum(), ends + is_end.sum()
            starts = np.flatnonzero(np.pad(is_end, [(0, 0), (0, 0), (1, 0)], constant_values=True))
            runs, depth = np.diff(starts, append=lines.size), lines.shape[2]
            runs[(starts % depth == 0) | ((starts + runs) % depth == 0)] = max(BLOCK)  # These go on beyond the block.
            found, is_known = lines.ravel()[starts], seen.ravel()[starts]
            kinds = found if by_class else found != 0
            for kind in np.unique(kinds[is_known]) if by_class else [True]:
                lengths[axis, int(kind)].append(runs[is_known & (kinds == kind)])
    thinnest = np.full(3, float(max(BLOCK)))
    for (axis, _), parts in lengths.items():
        if len(runs := np.concatenate(parts)):
            thinnest[axis] = min(thinnest[axis], np.quantile(runs, THIN_SHARE, method="lower"))
    return Thickness(tuple(thinnest.tolist()), bool(borders < ends / 20))


def _blocks(examples: Sequence[Example], by_class: bool) -> Iterator[tuple[Example, Box]]:
    """Yield blocks of labels that do not overlap, spread evenly over the anchors of each class or of the objects."""
    owners = np.repeat(np.arange(len(examples)), [len(each.index.values) for each in examples])
    cells = np.column_stack([owners, np.concatenate([each.index.positions for each in examples]) // BLOCK])
    values = np.concatenate([each.index.values for each in examples])
    kinds = np.unique(values if by_class else values != 0, return_inverse=True)[1]
    count = max(BLOCKS // (int(kinds.max()) + 1), 1)
    chosen = [own[:: -(-len(own) // count)] for own in (cells[kinds == kind] for kind in range(kinds.max() + 1))]
    for owner, *cell in np.unique(np.concatenate(chosen), axis=0):
        example = examples[owner]
        yield example, Box.of(BLOCK, triple(np.multiply(cell, BLOCK))).intersect(example.labels.volume.box)


def kept_variance(examples: Sequence[Example], factor: Triple) -> float:
    """Return the share of the image's variance round the labels that binning keeps, in the channel that keeps least."""
    before = after = np.zeros(examples[0].image.shape[0])
    for example, box in list(_blocks(examples, by_class=False))[::3]:
        box = box.shift(example.offset).snap(factor)
        voxels = example.normalized.read(box)
        before = before + voxels.var((1, 2, 3), float)
        after = after + by_block(voxels, factor).mean(0).var((1, 2, 3), float)
    return float(np.min(after[before > 0] / before[before > 0], initial=1))
