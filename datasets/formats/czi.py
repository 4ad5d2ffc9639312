"""Zeiss CZI. Each scene is a volume, in which the tiles of a mosaic lie where the file places them."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ...engine.base.progress import log
from .czi_subblocks import AXES, Subblock, decoded, directory
from .planes import Window, chosen, part_name
from .stored import Stored
from .units import axis_aligned, seconds

_CACHE = 64 << 20  # Bytes of decoded tiles that are kept for the next box.


class _Scene:
    """The subblocks of one scene as a t,c,z,y,x array. A later tile covers an earlier one, and gaps are 0."""

    def __init__(self, tiles: list[Subblock]):
        self.start = np.min([tile.start for tile in tiles], 0)
        sizes: list[int] = (np.max([np.add(tile.start, tile.shape) for tile in tiles], 0) - self.start).tolist()
        self.colours: int = max(tile.colours for tile in tiles)  # Each of the file's channels gives this many.
        self.shape: tuple[int, ...] = (sizes[0], sizes[1] * self.colours, *sizes[2:])
        self.dtype: np.dtype = np.result_type(*{tile.dtype for tile in tiles})
        self.planes: dict[tuple[int, ...], list[Subblock]] = defaultdict(list)  # By the file's own t,c,z.
        for tile in sorted(tiles, key=lambda tile: tile.mosaic_index):
            for place in product(*map(range, tile.start[:3], np.add(tile.start, tile.shape))):
                self.planes[place].append(tile)
        self.missing: int = sizes[0] * sizes[1] * sizes[2] - len(self.planes)
        first = tiles[0]
        self.chunks = (1, self.colours, *first.shape[2:]) if first.compression else None
        self._decoded: Callable[[Subblock], np.ndarray] = lru_cache(max(_CACHE // first.nbytes, 1))(decoded)

    def __getitem__(self, index: Window) -> np.ndarray:
        times, channels, sections, rows, columns = (
            range(size)[part] for part, size in zip(index, self.shape, strict=True)
        )
        voxels = np.zeros((len(times), len(channels), len(sections), len(rows), len(columns)), self.dtype)
        t0, c0, z0, y0, x0 = self.start.tolist()
        for (i, t), (k, z), (j, c) in product(enumerate(times), enumerate(sections), enumerate(channels)):
            channel, colour = divmod(c, self.colours)
            place = (t0 + t, c0 + channel, z0 + z)
            for tile in self.planes.get(place, ()):
                source_y, target_y = _overlap(rows, tile.start[3] - y0, tile.shape[3])
                source_x, target_x = _overlap(columns, tile.start[4] - x0, tile.shape[4])
                if source_y.start < source_y.stop and source_x.start < source_x.stop:
                    plane = (slice(at - start, at - start + 1) for at, start in zip(place, tile.start, strict=False))
                    pixels = self._decoded(tile) if tile.compression else tile.mapped
                    window = pixels[*plane, source_y, source_x, slice(None)]
                    voxels[i, j, k, target_y, target_x] = window[0, 0, 0, :, :, tile.sample_of(colour)]
        return voxels


def _overlap(wanted: range, start: int, length: int) -> tuple[slice, slice]:
    """Return what a tile and a box share along one axis, as a slice of each."""
    low, high = max(wanted.start, start), min(wanted.stop, start + length)
    return slice(low - start, high - start), slice(low - wanted.start, high - wanted.start)


def _scenes(subblocks: list[Subblock]) -> dict[str, _Scene]:
    """Group subblocks by scene, and by any further axis along which the file varies, such as view or phase."""
    further = sorted({axis for tile in subblocks for axis in tile.further} - {"S"})
    varying = [axis for axis in further if len({tile.further.get(axis, 0) for tile in subblocks}) > 1]
    groups = defaultdict(list)
    for tile in subblocks:
        groups[tuple(tile.further.get(axis, 0) for axis in ("S", *varying))].append(tile)
    return {part_name(key[0], dict(zip(varying, key[1:], strict=True))): _Scene(groups[key]) for key in sorted(groups)}


def volumes(path: Path) -> dict[str, tuple[int, ...]]:
    """List the scenes by their numbers, with their t,c,z,y,x shapes."""
    return {name: scene.shape for name, scene in _scenes(directory(path)[0]).items()}


def read(path: Path, dataset: str | None) -> Stored:
    """Open the scene with the number `dataset`, or else the only one, at full resolution."""
    subblocks, xml = directory(path)
    scenes = _scenes(subblocks)
    name = chosen(path, dataset, {name: scene.shape for name, scene in scenes.items()})
    scene = scenes[name]
    if scene.missing:
        log.warning("%s lacks %d planes of scene %s. They are read as 0.", path, scene.missing, name)
    metadata = ElementTree.fromstring(xml or "<none/>")
    steps = [float(metadata.findtext(f"*/Scaling/Items/Distance[@Id='{axis}']/Value") or 0) for axis in "ZYX"]
    starts = (scene.start[2:] * steps).tolist()
    geometry = axis_aligned("zyx", steps, ["m"] * 3, starts if any(starts) else None)
    interval = seconds(metadata.findtext("*/Information/Image/Dimensions/T/Positions/Interval/Increment"), "s")
    return Stored(scene, AXES.lower(), geometry, dataset=name, interval=interval)
