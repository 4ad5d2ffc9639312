"""The schemes by which overlapping patches are placed, weighted and summed. See `SlidingWindow`."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import ceil

import numpy as np

from ....datasets.box import Box, Triple
from ....datasets.volume import Volume
from ...base.pool import run_in_threads
from ...kernels.compiler import helper, jit

_WORTH_A_THREAD = 1 << 19  # Values.


class ZnnWeighting:
    """Patches start at the origin and step by `1 - overlap` of their size. The last ends at the far face.

    Each is weighted by a Gaussian about its centre, whose deviation is an eighth of its size.
    """

    def __init__(self, shape: Triple, patch: Triple, overlap: float, dtype: str, threads: int):
        self.dtype = np.dtype(dtype)  # Of the sums.
        self._weights = [_shares(n, side, ceil(side * (1 - overlap))) for n, side in zip(shape, patch, strict=True)]
        self.starts = [list(axis) for axis in self._weights]  # Where the patches start, along each axis.
        self._threads = threads

    def read(self, image: Volume, box: Box) -> np.ndarray:
        """Return a box of the image, which may reach beyond its faces."""
        return image.read(box)

    def add(self, sums: np.ndarray, box: Box, output: np.ndarray, place: Box) -> None:
        """Add the weighted c,z,y,x `output` of the patch at `place` to the `sums` of a box."""
        shared = place.intersect(box)
        inside = shared.relative_to(place).slices
        axes = zip(self._weights, place.start, inside, strict=True)
        z, y, x = (axis[first][part].astype(self.dtype) for axis, first, part in axes)
        target, source, plane = sums[:, *shared.relative_to(box).slices], output[:, *inside], np.outer(y, x)

        def add_planes(planes: slice) -> None:
            target[:, planes] += source[:, planes] * (z[planes, None, None] * plane)

        by_planes(add_planes, target.shape, self._threads)

    def finish(self, sums: np.ndarray, box: Box, places: Sequence[Box]) -> None:
        """Turn the sums over the patches at `places` into their mean. These weights already add up to 1."""


class NnunetWeighting:
    """Patches are spread evenly, and a short axis is centred among zeros. Weights and sums are float16."""

    def __init__(self, shape: Triple, patch: Triple, overlap: float, dtype: str, threads: int):
        self.dtype, self._patch, self._threads = np.dtype(np.float16), patch, threads
        self.starts = [_spread(n, side, round(1 - overlap, 12)) for n, side in zip(shape, patch, strict=True)]

    @cached_property
    def _weights(self) -> np.ndarray:
        """A Gaussian of height 10 over the patch, rounded to float16 but never to 0, and held as float32."""
        z, y, x = (np.exp(-0.5 * ((np.arange(side) - side // 2) / (side / 8)) ** 2) for side in self._patch)
        weights = (10 * z[:, None, None] * np.outer(y, x)).astype(np.float32).astype(np.float16).astype(np.float32)
        return np.maximum(weights, weights[weights > 0].min())

    def read(self, image: Volume, box: Box) -> np.ndarray:
        inside = box.intersect(image.box)
        margins = zip(np.subtract(inside.start, box.start), np.subtract(box.stop, inside.stop), strict=True)
        return image.fetch(box) if inside == box else np.pad(image.fetch(inside), [(0, 0), *margins])

    def add(self, sums: np.ndarray, box: Box, output: np.ndarray, place: Box) -> None:
        shared, values = place.intersect(box), np.require(output, np.float32, ["C", "W"])
        at, source = np.array(shared.relative_to(box).start), np.array(shared.relative_to(place).start)

        def add_planes(planes: slice) -> None:
            first, shape = (planes.start, 0, 0), (planes.stop - planes.start, *shared.shape[1:])
            _add_in_float16(sums.view(np.uint16), at + first, values, self._weights, source + first, np.array(shape))

        by_planes(add_planes, (len(sums), *shared.shape), self._threads)

    def finish(self, sums: np.ndarray, box: Box, places: Sequence[Box]) -> None:
        total, ones = np.zeros((1, *box.shape), self.dtype), np.ones((1, *self._weights.shape), np.float32)
        for place in places:
            self.add(total, box, ones, place)
        by_planes(lambda z: np.divide(sums[:, z], total[:, z], out=sums[:, z]), sums.shape, self._threads)


SCHEMES: dict[str, type[ZnnWeighting | NnunetWeighting]] = {"znn": ZnnWeighting, "nnunet": NnunetWeighting}


def by_planes(work: Callable[[slice], object], shape: Sequence[int], threads: int) -> None:
    """Call `work` on slices along z that cover a c,z,y,x shape, in as many threads as that is worth."""
    count = max(min(threads, shape[1], int(np.prod(shape)) // _WORTH_A_THREAD), 1)
    slices = [slice(shape[1] * i // count, shape[1] * (i + 1) // count) for i in range(count)]
    if count == 1:
        work(slices[0])
    else:
        run_in_threads(work, zip(slices), count)


def _shares(length: int, side: int, step: int) -> dict[int, np.ndarray]:
    """Return each patch's weights along one axis, by its start. At every voxel they add up to 1."""
    last = max(length - side, 0)
    starts = [*range(0, last, step), last]
    bell = np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (side / 8)) ** 2)
    total = np.zeros(last + side)
    for start in starts:
        total[start : start + side] += bell
    return {start: bell / total[start : start + side] for start in starts}


def _spread(length: int, side: int, step: float) -> list[int]:
    """Return the starts of patches that lie evenly along an axis, at most the share `step` of their side apart."""
    if length <= side:
        return [-((side - length) // 2)]
    gaps = length - 1 if side == 1 else ceil((length - side) / (side * step))
    return [round((length - side) / gaps * i) for i in range(gaps + 1)]


@helper
def _from_float16(bits: np.uint16) -> np.float32:
    """Return the value that the bits of a float16 stand for. Numba has no such type."""
    size = np.uint32(bits & 0x7FFF)
    normal = np.uint32((size << 13) + (0x70000000 if size >= 0x7C00 else 0x38000000)).view(np.float32)
    value = np.float32(np.int32(size)) * np.float32(2.0**-24) if size < 0x400 else normal
    return -value if bits & 0x8000 else value


@helper
def _to_float16(value: np.float32) -> np.uint16:
    """Return the bits of the nearest float16, with ties to even. NaN becomes infinite."""
    bits = np.float32(value).view(np.int32)
    size = np.int32(bits & 0x7FFFFFFF)
    subnormal = np.int32(np.float32(abs(value) + np.float32(0.5)).view(np.int32) - 0x3F000000)  # The sum rounds it.
    normal = min(np.int32(np.int32(size - 0x38000000 + 0xFFF + ((size >> 13) & 1)) >> 13), np.int32(0x7C00))
    return np.uint16((subnormal if size < 0x38800000 else normal) | ((bits >> 16) & 0x8000))


@jit
def _add_in_float16(
    sums: np.ndarray, at: np.ndarray, values: np.ndarray, weights: np.ndarray, start: np.ndarray, shape: np.ndarray
) -> None:
    """Add a box of `values` × `weights`, of `shape` from `start`, to the bits of float16 `sums` from `at`."""
    for channel in range(len(sums)):
        for z in range(shape[0]):
            for y in range(shape[1]):
                row = sums[channel, at[0] + z, at[1] + y, at[2] : at[2] + shape[2]]
                given = values[channel, start[0] + z, start[1] + y, start[2] :]
                weight = weights[start[0] + z, start[1] + y, start[2] :]
                for x in range(len(row)):
                    row[x] = _to_float16(_from_float16(row[x]) + given[x] * weight[x])
