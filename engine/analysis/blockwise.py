"""Segmentation on a fixed grid of blocks, so that neither memory nor threads change the result.

Each block is cut into fragments, and then yields the contacts of its fragments with each other and with those of its
neighbours. Both steps leave a note for each block, from which a later run carries on. Only the graph of all fragments
is ever whole in memory.
"""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

import numpy as np

from ...datasets.box import Box
from ...datasets.volume import Volume
from ..networks.model import write_atomically
from ..progress import advance
from .comparison import computed_region
from .edges import ends
from .fragments import Method, connected, is_nearest
from .graph import Contacts, FragmentGraph

BLOCK = (128, 128, 128)
CONTEXT = 6  # Voxels round a block that its watershed sees.

Arrays = dict[str, np.ndarray]


class Notes:
    """Arrays kept for each block: in a folder, where they outlast a kill, or else in memory."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.held: dict[str, Arrays] = {}

    def ensure(self, name: str, compute: Callable[[], Arrays]) -> None:
        if self.folder is None:
            self.held[name] = compute()
        elif not (self.folder / name).exists():
            content = io.BytesIO()
            np.savez_compressed(content, allow_pickle=False, **compute())
            self.folder.mkdir(exist_ok=True)
            write_atomically(self.folder / name, content.getvalue())

    def read(self, name: str, *keys: str) -> list[np.ndarray]:
        if self.folder is None:
            return [self.held[name][key] for key in keys]
        with np.load(self.folder / name) as arrays:
            return [arrays[key] for key in keys]


class Fragments:
    """The fragments of a whole prediction, numbered from 1, and their `graph`. Making one does the work."""

    def __init__(self, prediction: Volume, method: Method, threads: int = 1, folder: Path | None = None) -> None:
        self.prediction, self.method, self.threads, self.notes = prediction, method, threads, Notes(folder)
        self.region, self.reading = computed_region(prediction), Lock()
        self.blocks = list(self._blocks_in(self.region))
        self._each("Finding fragments", "fragments", self._cut)
        notes = (self.notes.read(_name("fragments", block), "sizes", "peaks") for block in self.blocks)
        sizes, peaks = zip(*notes, strict=True)
        self.before = dict(zip(self.blocks, np.cumsum([0, *map(len, sizes)]).tolist(), strict=False))
        self._each("Measuring contacts", "contacts", self._contacts)
        contacts = Contacts.joined(
            [Contacts(*self.notes.read(_name("contacts", block), *Contacts._fields)) for block in self.blocks]
        )
        self.graph = FragmentGraph(np.concatenate([[0], *sizes]), np.concatenate([[0], *peaks]), contacts)

    def read(self, box: Box) -> np.ndarray:
        """The fragment of each z,y,x voxel, or 0 where there is none."""
        ids = np.zeros(box.shape, np.int32)
        for block in self._blocks_in(box):
            part = block.intersect(box)
            local = self.notes.read(_name("fragments", block), "ids")[0][part.relative_to(block).slices]
            ids[part.relative_to(box).slices] = np.where(local, local + np.int32(self.before[block]), 0)
        return ids

    def _blocks_in(self, box: Box) -> Iterator[Box]:
        """The blocks of the grid that a box meets, cut to the computed region."""
        grid = box.grow(np.mod(box.start, BLOCK), np.mod(np.negative(box.stop), BLOCK))
        blocks = (block.intersect(self.region) for block in grid.blocks(BLOCK))
        return (block for block in blocks if block.intersect(box).size)

    def _each(self, task: str, kind: str, compute: Callable[[Box], Arrays]) -> None:
        def work(block: Box) -> None:
            self.notes.ensure(_name(kind, block), lambda: compute(block))

        with ThreadPoolExecutor(self.threads) as pool:
            for done, _ in enumerate(pool.map(work, self.blocks), 1):
                if self.notes.folder:
                    advance(task, done, len(self.blocks))

    def _voxels(self, box: Box) -> np.ndarray:
        with self.reading:  # Not every format's reader can be shared by threads.
            return self.prediction.read(box)

    def _cut(self, block: Box) -> Arrays:
        outer = block.grow((0 if self.method.flat else CONTEXT, CONTEXT, CONTEXT)).intersect(self.region)
        ids, inside = (each[block.relative_to(outer).slices] for each in self.method.fragments(self._voxels(outer)))
        ids = connected(ids, self.method.flat)
        sizes = np.bincount(ids.ravel())
        peaks = np.zeros(len(sizes), np.float32)
        np.maximum.at(peaks, ids.ravel(), inside.ravel())
        return {"ids": ids.astype(np.min_scalar_type(len(sizes))), "sizes": sizes[1:], "peaks": peaks[1:]}

    def _contacts(self, block: Box) -> Arrays:
        """The edges stored in this block's voxels that join two fragments."""
        offsets = np.array(self.method.offsets)
        outer = block.grow(-offsets.min(axis=0).clip(None, 0), offsets.max(axis=0).clip(0)).intersect(self.region)
        ids = self.read(outer)
        owned = np.zeros(outer.shape, bool)
        owned[block.relative_to(outer).slices] = True
        owned &= ids != 0
        parts = []
        for affinity, offset in zip(self.method.affinities(self._voxels(outer)), offsets, strict=True):
            if self.method.sections and offset[0]:
                continue
            here, there = ends(outer.shape, offset)
            crosses = (ids[here] != ids[there]) & owned[here] & (ids[there] != 0)
            parts.append(
                Contacts.of(ids[here][crosses], ids[there][crosses], affinity[here][crosses], is_nearest(offset))
            )
        return Contacts.joined(parts)._asdict()


def _name(kind: str, block: Box) -> str:
    return "{}-{}-{}-{}.npz".format(kind, *block.start)
