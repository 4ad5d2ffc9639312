"""OME-Zarr 0.4 results, with a pyramid. Zarr replaces each chunk by renaming, so a kill tears none."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from ...engine.errors import InputError
from ...engine.progress import advance
from ..box import Box, Triple, triple
from ..formats.omezarr import group_attributes
from ..formats.stored import reading
from .journal import Journal
from .layout import Spread, Writer, sync

_CHUNK = (64, 128, 128)
_COMPRESSOR: dict[str, Any] = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}
_TOP = 256  # The pyramid ends when no side is longer than this.


class ZarrWriter(Writer):
    @property
    def scratch(self) -> Path:
        return self.folder / "blocks"

    def existing(self) -> Mapping[str, Any] | None:
        if not self.target.exists() or (self.target.is_dir() and not any(self.target.iterdir())):
            return None
        with reading(str(self.target)):
            attributes = group_attributes(self.target)
        if "znn_job" in attributes and all(each.name[0] in ".0123456789" for each in self.target.iterdir()):
            return attributes
        raise InputError(
            f"{self.target} exists and holds data that znn did not write, so not even --overwrite replaces it. "
            "Choose another output."
        )

    def room(self) -> int:
        return self.layout.wanted_bytes * 4 // 3

    def create(self) -> None:
        layout = self.layout
        size, unit = (layout.voxel_size, {"unit": "nanometer"}) if layout.voxel_size else ((1.0, 1.0, 1.0), {})
        axes = [{"name": "c", "type": "channel"}, *({"name": axis, "type": "space"} | unit for axis in "zyx")]
        group, levels, rank = zarr.create_group(self.scratch, zarr_format=2), [], len(layout.shape)
        for level, factor in enumerate(self._factors()):
            group.create_array(
                str(level),
                shape=(*layout.shape[:-3], *triple(-(-np.array(layout.box.shape) // factor))),
                dtype=layout.dtype,
                chunks=(1, *_CHUNK)[-rank:] if level else layout.chunks(_CHUNK),
                compressors=_COMPRESSOR,
                chunk_key_encoding={"name": "v2", "separator": "/"},
                fill_value=0,
            )
            shift = (factor - 1) / 2 * size if self._is_averaged else np.zeros(3)
            steps = [
                {"type": "scale", "scale": [1.0, *(factor * size).tolist()][-rank:]},
                {"type": "translation", "translation": [0.0, *shift.tolist()][-rank:]},
            ]
            levels.append({"path": str(level), "coordinateTransformations": steps})
        multiscale: Any = {"version": "0.4", "name": self.target.stem, "axes": axes[-rank:], "datasets": levels}
        group.attrs.update({**layout.attributes, "multiscales": [multiscale]})
        for path in (*self.scratch.rglob("*"), self.scratch):
            sync(path)

    def restamp(self) -> None:
        zarr.open_group(self.scratch, mode="r+").attrs["znn_job"] = self.layout.attributes["znn_job"]
        sync(self.scratch / ".zattrs")

    def grain(self) -> Triple:
        return triple(self._level(0).chunks[-3:])

    def write(self, box: Box, voxels: np.ndarray) -> None:
        self._store(0, box, voxels)

    def complete(self, spread: Spread) -> None:
        factors = list(self._factors())
        for level, factor in enumerate(factors[1:], 1):
            cells = self.layout.wanted.snap(factor * _CHUNK)
            chunks = Box(triple(cells.start // factor), triple(cells.stop // factor)).blocks(_CHUNK)
            journal = Journal(self.folder / f"log{level}")
            pending = [box for box in chunks if not journal.covers(box)]
            shrink = partial(self._shrink, level, triple(factor // factors[level - 1]))
            for done, (box, _) in enumerate(spread(shrink, pending), 1):
                journal.record(box)
                advance(f"Building level {level} of the pyramid", done, len(pending))

    def publish(self) -> None:
        for torn in self.scratch.rglob("*.partial"):  # The drafts of chunks whose writer was killed.
            torn.unlink(missing_ok=True)
        if self.target.exists():
            self.target.replace(self.folder / "replaced")
        self.scratch.replace(self.target)

    @property
    def _is_averaged(self) -> bool:
        """Object ids, which have no channel axis, are picked and never averaged."""
        return len(self.layout.shape) == 4

    def _level(self, level: int) -> Any:
        return zarr.open_array(self.scratch / str(level), mode="r+", zarr_format=2)

    def _store(self, level: int, box: Box, voxels: np.ndarray) -> None:
        """The chunks are on the disk when this returns, so that no power cut leaves a log ahead of them."""
        if group_attributes(self.scratch).get("znn_job") != self.layout.attributes["znn_job"]:
            raise InputError(f"Another command has taken over {self.target}.")  # A worker can outlive its command.
        array = self._level(level)
        array[..., *box.slices] = voxels
        sides = array.chunks[-3:]
        names = {
            Path(*map(str, (level, *channel, *np.floor_divide(chunk.start, sides))))
            for channel in np.ndindex(array.shape[:-3])
            for chunk in box.snap(sides).blocks(sides)
        }
        folders = {folder for name in names for folder in name.parents}
        for name in (*names, *folders):
            if (self.scratch / name).exists():  # A chunk of zeros has no file.
                sync(self.scratch / name)

    def _factors(self) -> Iterator[np.ndarray]:
        """Each level halves the axes with the finest voxels, so that the voxels tend to cubes."""
        factor, shape = np.ones(3, int), np.array(self.layout.box.shape)
        yield factor
        while (shape / factor).max() > _TOP:
            size = np.where(shape > factor, factor * (self.layout.voxel_size or 1), np.inf)
            factor = factor * np.where(size < 2 * size.min(), 2, 1)
            yield factor

    def _shrink(self, level: int, step: Triple, chunk: Box) -> None:
        fine, box = self._level(level - 1), chunk.intersect(Box.of(self._level(level).shape[-3:]))
        source = [slice(a * n, b * n) for a, b, n in zip(box.start, box.stop, step, strict=True)]
        coarse = np.empty((*fine.shape[:-3], *box.shape), fine.dtype)
        for channel in np.ndindex(fine.shape[:-3]):
            voxels = fine[*channel, *source]
            coarse[channel] = (
                _averaged(voxels, step) if self._is_averaged else voxels[:: step[0], :: step[1], :: step[2]]
            )
        self._store(level, box, coarse)


def _averaged(voxels: np.ndarray, step: Triple) -> np.ndarray:
    """The mean of each pair along the axes whose step is 2. An odd one out pairs with itself."""
    is_rounded, odd = voxels.dtype.kind != "f", np.mod(voxels.shape, step)
    if odd.any():
        voxels = np.pad(voxels, [(0, extra) for extra in odd], "edge")
    for axis in (axis for axis in range(3) if step[axis] == 2):
        first, second = (voxels[(slice(None),) * axis + (slice(start, None, 2),)] for start in (0, 1))
        voxels = np.add(first, second, dtype=np.float32)
    voxels = voxels / np.float32(np.prod(step))
    return voxels.round() if is_rounded else voxels
