"""Pointwise steps together with the tensors that they read and write."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from .compiler import routine, source_digest
from .functions import ACROSS_CHANNELS, FUNCTIONS
from .machine import LINE, Vectors
from .memory import Workspace, address, strides
from .native import view, words
from .pointwise import Step, sink
from .threads import Task

_FAR_LARGER_THAN_CACHE = 24 << 20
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
    def vectors(self) -> Vectors:
        return self.widest.narrowed(self.widest.padded(self.shape[1]))

    @property
    def count(self) -> int:
        return self.vectors.count(self.shape[1])

    def used_by(self, *names: str) -> list[int]:
        """The indices of the arrays that steps of these kinds take."""
        return [step[1] for step in self.steps if step[0] in names]

    def _passes_cache(self) -> bool:
        """Whether all that is stored is large, whole lines, and not where something is read."""
        read = {address(self.arrays[index]) for index in self.used_by("load")}
        return all(
            array.nbytes > _FAR_LARGER_THAN_CACHE
            and address(array) not in read
            and not any(n % LINE for n in (address(array), *strides(array)))
            for array in (self.arrays[index] for index in self.used_by("store"))
        )

    def _code(self) -> int:
        channels, spatial = self.shape[1], self.steps[0] == ("tile",) or self.used_by("load")
        channelled = tuple(array.shape[1] == channels for array in self.arrays)
        names = frozenset(step[0] for step in self.steps)
        mixed = channels if names & ACROSS_CHANNELS.keys() else 0
        pack = self.widest.lanes // self.vectors.lanes if spatial else 1
        return sink(self.vectors, tuple(self.steps), channelled, mixed, pack, _sources(names))

    def bind(
        self, workspace: Workspace, slots: int, spacing: Sequence[int] = (1, 1, 1), ahead: int = 0
    ) -> tuple[int, int, list[Task]]:
        """The routine, its table, and tasks that finish the totals.

        Each slot has totals of its own, in float64, and must see the same boxes in the same order in every run.
        """
        rows = [[workspace.hold(array), 0, *strides(array)] for array in self.arrays]
        jobs = []
        for index in self.used_by("total"):
            out, width = self.arrays[index], self.count * self.vectors.lanes
            sums = np.zeros((slots, len(out), width))
            rows[index] = [workspace.hold(sums), sums.strides[0], sums.strides[1] * (len(out) > 1), 0, 0, 0]
            size = sums[0].size
            run = max(_SUMS_WORTH_SHARING // slots // LINE, 1) * LINE
            jobs += [
                (address(out) + i * out.itemsize, address(sums) + i * 8, slots, size, min(run, size - i))
                for i in range(0, size, run)
            ]
        finish = [Task(_collector(np.dtype(self.vectors.dtype)), workspace.table(jobs), len(jobs))] if jobs else []
        header = [self.count, *spacing, ahead, self._passes_cache()]
        return self._code(), workspace.table([*header, *(word for row in rows for word in row)]), finish
