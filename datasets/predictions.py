"""Volumes read as what they stand for: probabilities, or whole-numbered labels."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..engine.base.progress import log
from ..engine.errors import InputError
from .box import Box, Triple
from .frames import beside_frame
from .labels import as_ids, is_set
from .selection import region_of
from .spool import spooled
from .volume import Volume, open_volume

FEW = 24  # Fewer distinct values than this look like classes, and more like object ids.
_ROUNDING = 1e-4  # A probability computed in float32 may pass 0 or 1 by this much.
_STREAMED = 1 << 22  # Voxels read at a time.
_STRETCH = 1 << 17  # Voxels searched at a time. One stretch shows that probabilities are no labels.
_ENOUGH_RUNS = 100_000  # To tell shades from labels.


def stream_block(box: Box) -> Triple:
    """Choose the z,y,x block for one pass over a box: as much of a section as fits, for stacks and chunks alike."""
    height, width = (max(min(side, 512), 1) for side in box.shape[1:])
    return max(_STREAMED // (height * width), 1), height, width


def _stream(volume: Volume, mask: Volume | None = None) -> Iterator[np.ndarray]:
    """Yield all voxels, or those where `mask` is not 0, in flat stretches."""
    volume = spooled(volume)
    for box in volume.box.blocks(stream_block(volume.box)):
        flat = (volume.read(box) if mask is None else volume.read(box)[:, is_set(mask.read(box)[0])]).ravel()
        yield from (flat[start : start + _STRETCH] for start in range(0, len(flat), _STRETCH))


def _runs(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the length of each run of equal voxels."""
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    return flat[starts], np.diff(starts, append=len(flat))


def value_counts(volume: Volume, most: int, mask: Volume | None = None) -> Counter:
    """Count the voxels of each value, where `mask` is not 0. Reading stops at more than `most` values."""
    counts: Counter = Counter()
    for flat in _stream(volume, mask):
        found, lengths = _runs(flat)
        values = np.unique(found)[: most + 1]
        totals = np.bincount(np.searchsorted(values, found), lengths).astype(int)
        counts.update(dict(zip(values.tolist(), totals.tolist(), strict=False)))
        if len(counts) > most:
            break
    return counts


def distinct(volume: Volume, most: int) -> set:
    """Find the values in a volume. It stops reading once there are more than `most`."""
    return set(value_counts(volume, most))


def is_mask(values: set) -> bool:
    """Whether these are the values in which masks are usually saved."""
    return values <= {0, 1} or values <= {0, 255}


def is_shaded(volume: Volume, is_fine: bool) -> bool:
    """Whether the bytes between 0 and 255 look like shades, which come as single voxels where labels come in runs.

    On a scale that `is_fine`, with many values, shades may also come in pairs, or in runs that differ by little.
    """
    shades = count = 0
    for values, lengths in map(_runs, _stream(volume)):
        is_shade = (lengths <= 2) | (np.abs(np.diff(values.astype(int), prepend=0)) <= 2) if is_fine else lengths == 1
        is_between = (values > 0) & (values < 255)
        shades, count = shades + int(is_shade[is_between].sum()), count + int(is_between.sum())
        if count > _ENOUGH_RUNS:
            break
    return shades > count / 2


def _counts_in_255ths(volume: Volume) -> bool:
    if "task" in volume.attributes or volume.dtype.kind not in "iu":
        return volume.dtype == np.uint8
    values = distinct(volume, 2)
    return not values <= {0, 1} and (volume.dtype == np.uint8 or values <= {0, 255})


def as_probabilities(volume: Volume) -> Volume:
    """Read a volume as float32 in [0, 1], or refuse it. Bytes count in 255ths, unless they are a mask of 0 and 1."""
    is_scaled = _counts_in_255ths(volume)

    def fetch(box: Box) -> np.ndarray:
        voxels = volume.fetch(box)
        if is_scaled:
            return np.divide(voxels, 255, dtype=np.float32)
        low, high = float(voxels.min()), float(voxels.max())
        if high == 255 and is_mask(set(np.unique(voxels))):  # A mask that was saved as floats.
            return (voxels != 0).astype(np.float32)
        if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
            logits = "If they are logits, predict again with --output-function sigmoid or softmax."
            ids = "Object ids need no segmenting, and are scored with --task instances."
            raise InputError(
                f"{volume.name} has values from {low:g} to {high:g} at {box}, but probabilities lie in [0, 1]. "
                + (logits if volume.dtype.kind == "f" else ids)
            )
        return voxels.astype(np.float32, copy=False)

    return replace(volume, dtype=np.dtype(np.float32), fetch=fetch)


def likeliest(probabilities: np.ndarray) -> np.ndarray:
    """Return the `argmax` over the channels, in small integers and several times as fast as NumPy."""
    best, index = probabilities[0], np.zeros(probabilities.shape[1:], np.min_scalar_type(len(probabilities)))
    for number, channel in enumerate(probabilities[1:], 1):
        np.maximum(index, (channel > best) * index.dtype.type(number), out=index)
        best = np.maximum(best, channel)
    return index


def as_labels(prediction: Volume, remedy: str) -> Volume:
    """Read a prediction as one channel of whole numbers. If it is not, `remedy` ends the error's message."""
    if prediction.shape[0] != 1:
        raise InputError(f"{prediction.name} has {prediction.shape[0]} channels, but labels have one. {remedy}")
    if prediction.dtype.kind == "f" and any(value % 1 != 0 for value in distinct(prediction, FEW)):
        raise InputError(f"{prediction.name} holds fractions, but labels are whole numbers. {remedy}")
    return as_ids(prediction)


def recorded(volume: Volume, name: str) -> list | None:
    """Return an attribute that is a list of whole numbers, or of lists of them, or None if there is none."""
    if name not in volume.attributes:
        return None
    try:
        return np.atleast_1d(np.asarray(volume.attributes[name], np.int64)).tolist()
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"The attribute '{name}' of {volume.name} must hold whole numbers. Remove it.") from None


def recorded_mask(prediction: Volume, is_needed: bool) -> Volume | None:
    """Open the mask inside which a prediction was made, if any. One that is gone is an error if it `is_needed`."""
    address = prediction.attributes.get("mask")
    if not isinstance(address, str):
        return None
    with suppress(InputError, OSError):
        if address:  # It is empty for a mask that was an array.
            mask = open_volume(beside_frame(address, prediction.frame), expected_channels=1)
            log.info("Using the mask %s, inside which %s was made.", address, prediction.name)
            return mask
    if is_needed:
        raise InputError(
            f"{prediction.name} was made only inside a mask, and is 0 elsewhere, but {address or 'that array'} cannot "
            "be opened. Give that mask with --mask."
        )
    return None


def computed_region(prediction: Volume) -> Box:
    """Return the box of a prediction that holds results."""
    region = recorded(prediction, "region")
    if region is None:
        return prediction.box
    if np.size(region) != 6:
        raise InputError(f"The attribute 'region' of {prediction.name} must be a start and a stop, each z,y,x.")
    return Box.spanning(map(range, *np.reshape(region, (2, 3)))).intersect(prediction.box)


def within(prediction: Volume, roi: str | Box | None) -> Volume:
    """Return the prediction with only its part in `roi` counted as computed."""
    if roi is None:
        return prediction
    region = region_of(roi, prediction.box).intersect(computed_region(prediction))
    if not region.size:
        raise InputError(f"{prediction.name} was computed only at {computed_region(prediction)}, away from --roi.")
    return replace(prediction, attributes={**prediction.attributes, "region": [region.start, region.stop]})


def sample_blocks(prediction: Volume) -> list[np.ndarray]:
    """Read a fixed sample of up to 27 small blocks, spread over the prediction."""
    region = computed_region(prediction)
    sides = np.minimum((8, 128, 128), region.shape)
    starts = [
        np.linspace(r.start, r.stop - n, min(3, len(r) // n)).astype(int)
        for r, n in zip(region.ranges, sides, strict=True)
    ]
    return [prediction.read(Box.of(sides, (z, y, x))) for z in starts[0] for y in starts[1] for x in starts[2]]


def sums_to_one(prediction: Volume) -> bool:
    """Tell, from a sample, whether the channels sum to 1 as those of classes do."""
    return all(np.allclose(voxels.sum(axis=0), 1, atol=0.02) for voxels in sample_blocks(as_probabilities(prediction)))
