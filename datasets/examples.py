"""An image with its labels, and the spacing of its voxels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..engine.errors import InputError
from .box import Box, Triple, triple
from .channels import joined
from .formats import read_stored
from .geometry import Geometry, voxel_text
from .labels import LabelIndex, Labels, as_ids
from .placement import Grid, aligned, locate
from .placement.overlay import filled, overlay
from .volume import Source, Volume, open_volume, stored_array

_LEAST_COVER = 0.75  # Of an image, by each further channel. Beyond a channel's faces, its last voxels repeat.


@dataclass(frozen=True)
class Example:
    """An image with its labels, which may cover only part of it, ready to be sampled."""

    image: Volume
    labels: Labels
    offset: Triple  # Of the labels' first voxel in the image.
    index: LabelIndex
    normalized: Volume  # The image as the network sees it.


def stacked(volumes: Sequence[Volume]) -> Volume:
    """Join several volumes as the channels of one, on the voxels of the first."""
    first, *others = volumes
    volumes = [first, *(_as_channel(other, Grid.of(first)) for other in others)]
    if not others:
        return first
    return joined(volumes, " ".join(volume.fingerprint() for volume in volumes))


def _as_channel(volume: Volume, grid: Grid) -> Volume:
    placement = locate(volume, grid, remedy="The channels of an image need one shape, or headers that place them.")
    covered = placement.covered(volume, grid.box)
    if covered.size < _LEAST_COVER * grid.box.size:
        raise InputError(f"{grid} and {Grid.of(volume)}. The second covers only {covered} of the first. Crop both.")
    return aligned(volume, placement, grid.box, grid, discrete=False)


def open_labels(
    image: Volume,
    label: Source,
    mask: Source | None = None,
    offset: Sequence[int] | str | None = None,
    *,
    ignored: Iterable[int | None] = (),
    discrete: bool = True,
    axes: str | None = None,
    opener: Callable[..., Volume] = open_volume,
) -> tuple[Labels, Triple]:
    """Open labels on the image's grid, and return them with the voxel of the image at which they start.

    `axes` are those that the user gave for the image. Labels that are not `discrete` are values in any channels.
    An `offset` that is text centres the labels in the image, as the original ZNN does.
    """
    volume = _open_beside(label, image, axes, opener)
    known = None if mask is None else _open_beside(mask, image, axes, opener)
    if isinstance(offset, str):
        offset = triple((np.array(image.box.shape) - 1) // 2 - (np.array(volume.box.shape) - 1) // 2)
        volume = replace(volume, geometry=Geometry())
    volume = filled(volume)
    labels = Labels(as_ids(volume) if discrete else volume, known, tuple(each for each in ignored if each is not None))
    return overlay(labels, Grid.of(image), offset, discrete, "--label-offset")


def _open_beside(source: Source, image: Volume, axes: str | None, opener: Callable[..., Volume]) -> Volume:
    """Open a label or mask. It is taken to be stored as the image's `axes` say, unless it names other axes itself."""
    if axes is None or isinstance(source, Volume):
        return opener(source)
    stored = stored_array(source)
    axes, named = axes.lower().replace(",", ""), stored.axes or ""
    orders = (axes.replace("c", ""), axes, _spatial(axes))
    alike = next((order for order in orders if len(order) == len(stored.array.shape)), None)
    overruled = (image.path and read_stored(image.path, image.dataset).axes) or ""
    in_doubt = any(axis in "t?" and side > 1 for axis, side in zip(named, stored.array.shape, strict=False))
    if in_doubt or named == overruled or len(_spatial(named)) != len(_spatial(axes)):
        return opener(source, alike)
    letters = iter(_spatial(axes))
    own, renamed = (
        opener(source),
        opener(source, "".join(next(letters) if a in "zyx" else a for a in named.replace("?", "t"))),
    )
    if (own.box == image.box) != (renamed.box == image.box):
        return own if own.box == image.box else renamed
    # Only in HDF5 and Zarr did somebody choose the names. If the image has the same, the user has overruled them.
    is_chosen = bool(stored.datasets) or any(not isinstance(each, Path) or each.is_dir() for each in stored.files)
    return own if is_chosen and _spatial(named) != _spatial(overruled) else renamed


def _spatial(axes: str) -> str:
    return "".join(axis for axis in axes if axis in "zyx")


def common_voxel_size(images: Sequence[Volume]) -> tuple[float, ...] | None:
    """Return the median of the known voxel sizes in nm. Sizes that differ from it by over 10% are refused."""
    known = {image.name: image.voxel_size for image in images if image.voxel_size}
    if not known:
        return None
    median = np.median(list(known.values()), axis=0)
    for name, size in known.items():
        if not np.allclose(size, median, rtol=0.1, atol=0):
            raise InputError(
                f"{name} has voxels of {voxel_text(size)}, but the images' median is {voxel_text(median.tolist())}. "
                "Resample it, or give one --voxel-size to train on them as they are."
            )
    return tuple(median.tolist())


def sample_labels(examples: Sequence[Example]) -> np.ndarray:
    """Read a fixed sample of the known labels, from round a few anchors of each example, as one flat array."""
    seen = []
    for example in examples:
        for anchor in example.index.spread(32):
            box = Box.of((1, 1, 1), anchor).grow((2, 16, 16)).intersect(example.labels.volume.box)
            values, known = example.labels.read(box)
            seen.append(values[:, known])
    return np.concatenate(seen, None, dtype=float)


def judge_spacing(example: Example) -> tuple[float, ...]:
    """Estimate a voxel's relative sides: a step along z counts as the distance along x that changes as much."""
    middle = example.index.positions[len(example.index.positions) // 2] + example.offset
    box = Box.of((32, 256, 256), middle - (16, 128, 128)).intersect(example.image.box)
    image = example.normalized.read(box)
    if box.shape[0] < 2 or box.shape[2] < 2:
        return (1.0, 1.0, 1.0)
    lags = np.arange(1, min(17, box.shape[2]))
    across = np.maximum.accumulate([np.abs(image[..., lag:] - image[..., :-lag]).mean() for lag in lags])
    along = np.abs(np.diff(image, axis=1)).mean()
    ratio = np.interp(along, across, lags) if along > 1.1 * across[0] else 1
    return (float(round(ratio)), 1.0, 1.0)
