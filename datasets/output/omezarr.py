"""OME-Zarr 0.4 results, with a pyramid. Zarr replaces each chunk by renaming, so a kill tears none."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from ...engine.errors import InputError
from ...engine.progress import advance
from ..box import Box, triple
from ..formats.omezarr import group_attributes
from ..formats.stored import reading
from .layout import Writer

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
        return self.layout.nbytes * 4 // 3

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

    def write(self, box: Box, voxels: np.ndarray) -> None:
        self._level(0)[..., *box.slices] = voxels

    def publish(self) -> None:
        factors = list(self._factors())
        for level in range(1, len(factors)):
            self._shrink(level, triple(factors[level] // factors[level - 1]))
            advance("Building the pyramid", level, len(factors) - 1)
        if self.target.exists():
            self.target.replace(self.folder / "replaced")
        self.scratch.replace(self.target)

    @property
    def _is_averaged(self) -> bool:
        """Object ids, which have no channel axis, are picked and never averaged."""
        return len(self.layout.shape) == 4

    def _level(self, level: int) -> Any:
        return zarr.open_array(self.scratch / str(level), mode="r+", zarr_format=2)

    def _factors(self) -> Iterator[np.ndarray]:
        """Each level halves the axes with the finest voxels, so that the voxels tend to cubes."""
        factor, shape = np.ones(3, int), np.array(self.layout.box.shape)
        yield factor
        while (shape / factor).max() > _TOP:
            size = np.where(shape > factor, factor * (self.layout.voxel_size or 1), np.inf)
            factor = factor * np.where(size < 2 * size.min(), 2, 1)
            yield factor

    def _shrink(self, level: int, step: tuple[int, ...]) -> None:
        fine, coarse = self._level(level - 1), self._level(level)
        for box in Box.of(coarse.shape[-3:]).blocks(_CHUNK):
            voxels = fine[..., *(slice(a * n, b * n) for a, b, n in zip(box.start, box.stop, step, strict=True))]
            for axis in (axis for axis in (-3, -2, -1) if step[axis] == 2):
                first = np.arange(0, voxels.shape[axis], 2)
                picked = voxels.take(first, axis)
                if self._is_averaged:
                    picked = np.add(picked, voxels.take(first + 1, axis, mode="clip"), dtype=np.float32) / 2
                voxels = picked
            is_rounded = self._is_averaged and coarse.dtype.kind != "f"
            coarse[..., *box.slices] = (voxels.round() if is_rounded else voxels).astype(coarse.dtype)
