"""Pointwise steps together with the tensors that they read and write."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from math import gcd

import numpy as np

from .compiler import routine, source_digest
from .functions import ACROSS_CHANNELS, FUNCTIONS
from .machine import LINE, Vectors
from .memory import Workspace, address, strides
from .native import view, words
from .pointwise import Step, Walk, sink
from .threads import Task

_FAR_LARGER_THAN_CACHE = 48 << 20
_SUMS_WORTH_SHARING = 1 << 12


@cache
def _collector(dtype: np.dtype) -> int:
    doubles = np.dtype(np.float64)

    def collect(block: int) -> None:
        """Each item has a row of the job: where some totals go, their first slot, the slots, their step, how many."""
        job = words(words(block)[0] + 40 * words(block)[1])
        out, sums, slots, step, size = view(job[0], dtype), view(job[1], doubles), job[2], job[3], job[4]
        for slot in range(1, slots):
            for i in range(size):
                sums[i] += sums[slot * step + i]
                sums[slot * step + i] = 0
        for i in range(size):
            out[i], sums[i] = sums[i], 0

    return routine(collect, dtype)


@cache
def _sources(names: frozenset[str]) -> str:
    return " ".join(source_digest(FUNCTIONS[name]) for name in sorted(names & FUNCTIONS.keys()))


@dataclass(frozen=True)
class Sink:
    """Steps to run over a box of this shape. Steps that give a value come before stores and totals."""

    shape: Sequence[int]
    steps: Sequence[Step]
    arrays: Sequence[np.ndarray]
    widest: Vectors

    @cached_property
    def stored(self) -> int:
        """The numbers of one voxel, with their padding."""
        return self.widest.padded(self.shape[1])

    @cached_property
    def vectors(self) -> Vectors:
        return self.widest.narrowed(self.stored)

    @property
    def voxel(self) -> int:
        """In bytes."""
        return self.stored * self.widest.item

    def used_by(self, *names: str) -> list[int]:
        """The indices of the arrays that steps of these kinds take."""
        return [step[1] for step in self.steps if step[0] in names]

    @property
    def plain(self) -> bool:
        """Whether it only copies its producer's values to one tensor."""
        return len(self.arrays) == 1 and {step[0] for step in self.steps} - {"copy"} == {"tile", "store"}

    def cached_stores(self, scattered: bool = False) -> list[np.ndarray]:
        """The arrays that it writes through the cache."""
        return [] if self._skips_cache(scattered) else [self.arrays[index] for index in self.used_by("store")]

    def walk(self, scattered: bool = False) -> Walk:
        """A convolution's `scattered` tiles are taken a vector at a time, which needs the fewest variants of code."""
        stored, lanes = self.stored, self.widest.lanes
        mixed = self.shape[1] * any(step[0] in ACROSS_CHANNELS for step in self.steps)
        spatial = self.steps[0] == ("tile",) or self.used_by("load")
        if mixed or stored % lanes:
            packs = spatial and (stored < lanes or not (mixed or scattered))
            return Walk(stored, lanes // gcd(stored, lanes) if packs else 1, mixed)
        return Walk(self.widest.span(stored) if spatial and not scattered else lanes, 1, 0)

    def _skips_cache(self, scattered: bool = False) -> bool:
        """Whether this would flush the cache, and fills one line after another, none of which it reads."""
        stored, read = ([self.arrays[index] for index in self.used_by(name)] for name in ("store", "load"))
        pack = self.walk(scattered).pack
        moved = sum(array.nbytes for array in (*stored, *read)) * (1 + scattered)  # A convolution has a source too.
        return moved > _FAR_LARGER_THAN_CACHE and all(
            address(array) not in map(address, read) and strides(array)[-1] * pack % LINE == 0 for array in stored
        )

    def _code(self, walk: Walk) -> int:
        channelled = tuple(array.shape[1] == self.shape[1] for array in self.arrays)
        return sink(self.widest, tuple(self.steps), channelled, walk, _sources(frozenset(s[0] for s in self.steps)))

    def bind(
        self,
        workspace: Workspace,
        slots: int,
        spacing: Sequence[int] = (1, 1, 1),
        ahead: int = 0,
        scattered: bool = False,
    ) -> tuple[int, int, list[Task]]:
        """The routine, its table, and tasks that finish the totals.

        Each slot has totals of its own, in float64, and must see the same boxes in the same order in every run.
        """
        rows = [[workspace.hold(array), 0, *strides(array)] for array in self.arrays]
        jobs = []
        for index in self.used_by("total"):
            out, width = self.arrays[index], self.stored
            sums = np.zeros((slots, len(out), width))
            rows[index] = [workspace.hold(sums), sums.strides[0], sums.strides[1] * (len(out) > 1), 0, 0, 0]
            size = sums[0].size
            run = max(_SUMS_WORTH_SHARING // slots // LINE, 1) * LINE
            jobs += [
                (address(out) + i * out.itemsize, address(sums) + i * 8, slots, size, min(run, size - i))
                for i in range(0, size, run)
            ]
        finish = [Task(_collector(np.dtype(self.vectors.dtype)), workspace.table(jobs), len(jobs))] if jobs else []
        walk = self.walk(scattered)
        header = [self.stored // walk.span, *spacing, ahead, self._skips_cache(scattered)]
        return self._code(walk), workspace.table([*header, *(word for row in rows for word in row)]), finish
