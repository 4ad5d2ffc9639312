"""What the writers of pyramids share: a result is a folder with an array of chunks for each level."""

from abc import abstractmethod
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from ...engine.base.block_loop import MapUnordered, run_blocks
from ...engine.base.files import copy_permissions, rename, sync
from ...engine.errors import InputError
from ..box import Box, Triple, triple
from .journal import Journal
from .pyramid import averaged, coarser, level_factors
from .writer import Writer

CHUNK = (64, 128, 128)


class PyramidWriter(Writer):
    """Writes the blocks to level 0, and derives the other levels at the end."""

    is_shareable = True
    header: str  # The file in a result's folder that holds its attributes.

    @abstractmethod
    def level_cells(self, number: int, box: Box) -> list[Box]:
        """Return the boxes of whole chunks in which a box of a level is derived."""

    @abstractmethod
    def level_sum(self, number: int, cell: Box) -> int:
        """Return the `voxel_sum` of what is stored in one such box."""

    @abstractmethod
    def derive(self, number: int, cell: Box) -> int:
        """Make a level's chunks in one such box from the level before, and return their `voxel_sum`."""

    @property
    def first_derived(self) -> int:
        """The number of the first level that is not written with the blocks."""
        return 1

    def room(self) -> int:
        return self.layout.wanted_bytes * 4 // 3

    def complete(self, map_unordered: MapUnordered) -> None:
        """Derive each level from the one before, but for the chunks that an earlier run has left whole."""
        for number, factor in list(enumerate(level_factors(self.layout)))[self.first_derived :]:
            journal = Journal(self.folder / f"log{number}")
            logged = journal.cells
            found = run_blocks(None, partial(self.level_sum, number), list(logged), map_unordered)
            whole = {cell for cell in found if found[cell] == logged[cell].output}
            cells = self.level_cells(number, coarser(self.layout.wanted, triple(factor)))
            title = f"Building level {number} of the pyramid"
            run_blocks(title, partial(self.derive, number), cells, map_unordered, whole, journal.record)

    def publish(self) -> None:
        for torn in (*self.scratch.rglob("*.part*"), *self.scratch.rglob("*.__lock")):  # Their writer was killed.
            torn.unlink(missing_ok=True)
        if self.target.exists():
            header = self.target / self.header
            for path in (*self.scratch.rglob("*"), self.scratch):
                if path.is_dir() or header.exists():
                    copy_permissions(self.target if path.is_dir() else header, path)
            rename(self.target, self.folder / f"replaced-{uuid4().hex}")
        rename(self.scratch, self.target)
        sync(self.target.parent)

    @property
    def is_averaged(self) -> bool:
        """Whether levels are averaged. Object ids, which have no channel axis, are subsampled instead."""
        return len(self.layout.shape) == 4

    @cached_property
    def steps(self) -> list[Triple]:
        """The z,y,x factors by which each level is coarser than the one before."""
        return [(1, 1, 1), *(triple(coarse // fine) for fine, coarse in pairwise(level_factors(self.layout)))]

    def source_of(self, number: int, cell: Box) -> Box:
        """Return the voxels of the level before from which a box of a level is derived."""
        step, fine = self.steps[number], coarser(self.layout.box, triple(level_factors(self.layout)[number - 1]))
        return Box.of(np.multiply(cell.shape, step), np.multiply(cell.start, step)).intersect(fine)

    def downsampled(self, voxels: np.ndarray, step: Triple) -> np.ndarray:
        """Return the z,y,x voxels of one channel in the next level."""
        return averaged(voxels, step) if self.is_averaged else voxels[:: step[0], :: step[1], :: step[2]]

    def check_owner(self, stamp: Any, place: object) -> None:
        """Stop a worker that has outlived its command, or that would write to a disk of its own.

        `stamp` is the `znn_job` that it finds with the unfinished result at `place`, or None.
        """
        if stamp is None:
            raise InputError(f"{place} is gone, or a worker cannot see it. Write to a folder that all nodes share.")
        if stamp != self.layout.attributes["znn_job"]:
            raise InputError(f"Another command has taken over {self.place}.")

    def irreplaceable(self, foreign: Path | str) -> InputError:
        """Return the error for something in the result's place that znn did not write."""
        return InputError(
            f"{self.place} exists and holds {foreign}, which znn did not write, so not even --overwrite replaces it. "
            "Move that away, or choose another output."
        )
