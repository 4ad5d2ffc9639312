"""What a volume holds, as plain data for `znn info`."""

from typing import Any

import numpy as np

from ..engine.progress import advance
from .spool import spooled
from .volume import Volume

_MOST_VOXELS = 1 << 29  # Of a larger volume, only evenly spread slabs are read.
_BLOCK = (16, 1024, 1024)
_MOST_CLASSES = 23  # Dozens of values are objects.
_OURS = ("task", "classes", "offsets", "outputs", "threshold", "region")
_MOST_VALUES = 1 << 20


def describe(volume: Volume) -> dict[str, Any]:
    """Shape, type, voxel size, intensities by channel, label kind and blank sections."""
    channels, depth, height, width = volume.shape
    slabs = list(volume.box.blocks((_BLOCK[0], height, width)))[:: -(-channels * volume.box.size // _MOST_VOXELS)]
    blocks = [block for slab in slabs for block in slab.blocks(_BLOCK)]
    tally, volume = _Tally(channels, depth), spooled(volume)
    for done, box in enumerate(blocks, 1):
        tally.add(volume.read(box), box.start[0])
        advance("Reading", done, len(blocks))
    return {
        "shape": list(volume.shape),
        "dtype": volume.dtype.name,
        "voxel_size": volume.voxel_size and list(volume.voxel_size),
        "axes": volume.axes,
        "dataset": volume.dataset,
        "sections_read": sum(slab.shape[0] for slab in slabs),
        "intensities": [tally.intensities(channel) for channel in range(channels)],
        "not_finite": tally.not_finite,
        **tally.labels(),
        "blank_sections": np.flatnonzero((tally.low == tally.high).all(0)).tolist(),
        "attributes": {name: volume.attributes[name] for name in _OURS if name in volume.attributes},
    }


class _Tally:
    def __init__(self, channels: int, depth: int):
        self.low, self.high = np.full((channels, depth), np.inf), np.full((channels, depth), -np.inf)
        self.moments: list[list[tuple[int, float, float]]] = [[] for _ in range(channels)]
        self.values: set[int] | None = set() if channels == 1 else None  # None once it cannot be labels.
        self.not_finite = self.voxels = self.runs = 0

    def add(self, voxels: np.ndarray, first: int) -> None:
        for channel, z in np.ndindex(voxels.shape[:2]):
            section = voxels[channel, z]
            finite = section[np.isfinite(section)] if voxels.dtype.kind == "f" else section.ravel()
            self.not_finite += section.size - finite.size
            if finite.size:
                place = channel, first + z
                self.low[place], self.high[place] = (
                    min(self.low[place], finite.min()),
                    max(self.high[place], finite.max()),
                )
                self.moments[channel].append((finite.size, finite.mean(dtype=float), finite.var(dtype=float)))
                self._count_values(finite)

    def _count_values(self, flat: np.ndarray) -> None:
        if self.values is None:
            return
        changes = flat[1:][flat[1:] != flat[:-1]]
        self.voxels, self.runs = self.voxels + flat.size, self.runs + changes.size
        values = np.unique(np.append(changes, flat[:1]))
        is_whole = flat.dtype.kind != "f" or (values == values.round()).all()
        is_noisy = len(values) > _MOST_CLASSES and self.voxels > 1 << 20 and self.runs > self.voxels / 2
        self.values = self.values if is_whole and not is_noisy and len(self.values) < _MOST_VALUES else None
        if self.values is not None:
            self.values.update(map(int, values.tolist()))

    def intensities(self, channel: int) -> dict[str, float | None]:
        if not self.moments[channel]:
            return dict.fromkeys(("min", "max", "mean", "std"))
        counts, means, variances = np.transpose(self.moments[channel])
        mean = np.average(means, weights=counts)
        std = np.average(variances + (means - mean) ** 2, weights=counts) ** 0.5
        return {"min": self.low[channel].min(), "max": self.high[channel].max(), "mean": mean, "std": std}

    def labels(self) -> dict[str, Any]:
        """Labels are whole numbers that come in long runs."""
        values = sorted(self.values or ())
        if 0 < len(values) <= _MOST_CLASSES:
            return {"label_kind": "classes", "label_count": len(values), "label_values": values}
        if values and self.runs < self.voxels / 5:
            return {"label_kind": "instances", "label_count": len(values), "label_values": None}
        return dict.fromkeys(("label_kind", "label_count", "label_values"))
