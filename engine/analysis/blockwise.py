"""Segmentation on a fixed grid of blocks, so that neither memory nor threads change the result.

Each block is cut into fragments, and then yields the contacts of its fragments with each other and with those of its
neighbours. Both steps leave a note for each block, from which a later run carries on. Only the graph of all fragments
is ever whole in memory, and only while they merge.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from threading import Lock
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from ...datasets.box import Box
from ...datasets.output.layout import Spread
from ...datasets.volume import Volume
from ..errors import InputError
from ..networks.model import write_atomically
from ..progress import advance
from .comparison import computed_region
from .edges import ends
from .fragments import Method, connected, is_nearest
from .graph import Contacts, FragmentGraph, check_memory

BLOCK = (128, 128, 128)
CONTEXT = 6  # Voxels round a block that its watershed sees.
MOST_FRAGMENTS = (1 << 31) - 1
FILES = Lock()  # Not every format's reader or writer can be shared by threads.

Arrays = dict[str, np.ndarray]


class Notes:
    """Arrays kept for each block: in a folder, where they outlast a kill, or else in memory."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.held: dict[str, Arrays] = {}

    def has(self, name: str) -> bool:
        return name in self.held if self.folder is None else (self.folder / name).exists()

    def write(self, name: str, arrays: Arrays) -> None:
        if self.folder is None:
            self.held[name] = arrays
            return
        content = io.BytesIO()
        with ZipFile(content, "w", ZIP_DEFLATED, compresslevel=1) as archive:  # NumPy's own level is slow.
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w") as file:
                    np.save(file, array, allow_pickle=False)
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.folder / name, content.getvalue())

    def read(self, name: str, *keys: str) -> list[np.ndarray]:
        if self.folder is None:
            return [self.held[name][key] for key in keys]
        with np.load(self.folder / name) as arrays:
            return [arrays[key] for key in keys]


class Fragments:
    """The fragments of a whole prediction, numbered from 1. Making one does the work, through `spread`."""

    def __init__(
        self, prediction: Volume, method: Method, spread: Spread, folder: Path | None = None, mask: Volume | None = None
    ) -> None:
        self.prediction, self.method, self.mask, self.notes = prediction, method, mask, Notes(folder)
        self.region = computed_region(prediction)
        self.blocks = list(self._blocks_in(self.region))
        self._each(spread, "Finding fragments", "fragments", self._cut)
        counts = np.cumsum([0, *(len(self._note(block, "sizes")) for block in self.blocks)]).tolist()
        self.before, self.count = dict(zip(self.blocks, counts, strict=False)), counts[-1]
        if self.count >= MOST_FRAGMENTS:
            raise InputError(f"There are over {MOST_FRAGMENTS:,} fragments. Segment parts of the volume with --roi.")
        self._each(spread, "Measuring contacts", "contacts", self._contacts)

    def graph(self, floor: float = 0, memory: float = np.inf) -> FragmentGraph:
        check_memory(self.count, 0, memory)
        sizes, peaks = (
            np.concatenate([np.zeros(1, np.uint8), *(self._note(block, key) for block in self.blocks)])
            for key in ("sizes", "peaks")
        )
        parts = self._parts if self.notes.folder else [Contacts.joined(list(self._parts()))].copy
        return FragmentGraph(sizes, peaks, parts, floor, memory)

    def _parts(self) -> Iterator[Contacts]:
        """A pair may be noted by the blocks of both its fragments. It is put together at the later one."""
        starts, waiting = np.array(list(self.before.values())), defaultdict(list)
        for number, block in enumerate(self.blocks):
            noted = Contacts(*self.notes.read(_name("contacts", block), *Contacts._fields))
            homes = np.searchsorted(starts, noted.second) - 1
            for home in {number, *np.unique(homes).tolist()}:
                waiting[home].append(noted.select(homes == home))
            whole = Contacts.joined(waiting.pop(number))
            yield whole.select(whole.faces > 0)

    def _note(self, block: Box, key: str) -> np.ndarray:
        return self.notes.read(_name("fragments", block), key)[0]

    def read(self, box: Box) -> np.ndarray:
        """The fragment of each z,y,x voxel, or 0 where there is none."""
        ids = np.zeros(box.shape, np.int32)
        for block in self._blocks_in(box):
            part = block.intersect(box)
            local = self._note(block, "ids")[part.relative_to(block).slices]
            ids[part.relative_to(box).slices] = np.where(local, local + np.int32(self.before[block]), 0)
        return ids

    def _blocks_in(self, box: Box) -> Iterator[Box]:
        """The blocks of the grid that a box meets, cut to the computed region."""
        blocks = (block.intersect(self.region) for block in box.snap(BLOCK).blocks(BLOCK))
        return (block for block in blocks if block.intersect(box).size)

    def _each(self, spread: Spread, task: str, kind: str, compute: Callable[[Box], Arrays]) -> None:
        pending = [block for block in self.blocks if not self.notes.has(_name(kind, block))]
        for done, _ in enumerate(spread(partial(self._work, kind, compute), pending), 1):
            if self.notes.folder:
                advance(task, len(self.blocks) - len(pending) + done, len(self.blocks))

    def _work(self, kind: str, compute: Callable[[Box], Arrays], block: Box) -> None:
        self.notes.write(_name(kind, block), compute(block))

    def _cut(self, block: Box) -> Arrays:
        outer = block.grow((0 if self.method.flat else CONTEXT, CONTEXT, CONTEXT)).intersect(self.region)
        wanted = _read(self.mask, block)[0] if self.mask else np.True_
        if not wanted.any():
            return {"ids": np.zeros(block.shape, np.uint8), "sizes": np.zeros(0, int), "peaks": np.zeros(0, np.float32)}
        cut = self.method.fragments(_read(self.prediction, outer))
        ids, inside = (each[block.relative_to(outer).slices] for each in cut)
        ids *= wanted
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
        if not owned.any():
            return Contacts.of(ids[owned], ids[owned], np.zeros(0), True)._asdict()
        parts = []
        for affinity, offset in zip(self.method.affinities(_read(self.prediction, outer)), offsets, strict=True):
            if self.method.sections and offset[0]:
                continue
            here, there = ends(outer.shape, offset)
            crosses = (ids[here] != ids[there]) & owned[here] & (ids[there] != 0)
            parts.append(
                Contacts.of(ids[here][crosses], ids[there][crosses], affinity[here][crosses], is_nearest(offset))
            )
        return Contacts.joined(parts)._asdict()


def block_bytes(prediction: Volume, method: Method) -> int:
    """The memory that the work on one block takes."""
    reach = np.maximum(np.ptp([(0, 0, 0), *method.offsets], axis=0), 2 * CONTEXT)
    voxels = np.minimum(BLOCK + reach, computed_region(prediction).shape).prod()
    return int(voxels * (90 + 8 * prediction.shape[0]))


def _read(volume: Volume, box: Box) -> np.ndarray:
    with FILES:
        return volume.read(box)


def _name(kind: str, block: Box) -> str:
    return "{}-{}-{}-{}.npz".format(kind, *block.start)
