"""Slicer's .seg.nrrd: named segments, each of which is one value in one of several layers of labels."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...engine.errors import InputError
from .planes import Planes, Window, chosen
from .stored import Stored


class _Segment(NamedTuple):
    name: str
    layer: int
    value: int


def segments_of(header: Mapping[str, Any]) -> list[_Segment]:
    """List the segments that a header describes, in Slicer's order."""
    return [
        _Segment(  # Before version 4.11, Slicer gave each segment a layer of its own, and said nothing of it.
            header.get(f"Segment{number}_Name", header[f"Segment{number}_ID"]),
            int(header.get(f"Segment{number}_Layer", number)),
            int(header.get(f"Segment{number}_LabelValue", 1)),
        )
        for number in takewhile(lambda number: f"Segment{number}_ID" in header, count())
    ]


def segmentation(path: Path, stored: Stored, header: Mapping[str, Any]) -> Stored:
    """Return all segments as one volume of labels, or the one that `stored.dataset` names as a mask of 0 and 1.

    Segments keep their values. If those repeat from layer to layer, they are numbered from 1 in Slicer's order.
    """
    layers, is_layered = stored.array, len(stored.array.shape) == 4
    if not is_layered and stored.dataset is None:
        return stored
    segments = segments_of(header)
    shape, values = layers.shape[:3], [segment.value for segment in segments]
    if stored.dataset is not None:
        name = chosen(path, stored.dataset, {segment.name: shape for segment in segments})
        segments = [segment for segment in segments if segment.name == name]
        values = [1] * len(segments)
    elif len(set(values)) < len(values):
        values = list(range(1, len(segments) + 1))
    dtype = np.min_scalar_type(max(values))

    def merged(_: tuple[int, ...], window: Window) -> np.ndarray:
        voxels = layers[*window, slice(None)] if is_layered else layers[window][..., None]
        labels = np.zeros(voxels.shape[:3], dtype)
        for segment, value in zip(segments, values, strict=True):
            inside = voxels[..., segment.layer] == segment.value
            if stored.dataset is None and (taken := labels[inside].max(initial=0)):
                other = segments[values.index(taken)].name
                raise InputError(
                    f"The segments {other} and {segment.name} of {path} overlap, but a voxel can have only one label. "
                    f"Name one segment, as in {path}:/{other}, or export them from Slicer as a labelmap."
                )
            labels[inside] = value
        return labels

    return replace(stored, array=Planes(shape, dtype, 0, merged), axes="zyx")
