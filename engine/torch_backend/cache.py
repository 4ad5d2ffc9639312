"""What is kept between calls: copies of each model's weights, their packed forms, programs, and working memory.

Dynamo passes weights as inputs, and uses one graph for all models of a class, so none of this can belong to a graph.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from torch.utils.weak import WeakIdKeyDictionary

from ..kernels.conv.launches import WeightCache
from ..kernels.machine import Vectors
from ..runtime.arena import Arena
from ..runtime.program import Program


class _SharedArena(Arena):
    """An arena for many programs, which keeps a constant's packed forms for as long as the constant lives."""

    def __init__(self) -> None:
        super().__init__()
        self._packed = WeakIdKeyDictionary()

    def constants(self, values: Sequence[np.ndarray], vectors: Vectors) -> list[tuple[np.ndarray, WeightCache]]:
        new = [value for value in values if value not in self._packed]
        for value, packed in zip(new, Arena().constants(new, vectors), strict=True):
            self._packed[value] = packed
        return [self._packed[value] for value in values]


@dataclass
class _Snapshot:
    """A weight as the last call saw it."""

    content: bytearray
    layout: tuple
    array: np.ndarray  # The content, in znn's order of axes.
    changes: int  # The number of calls in a row that found it changed.


class ModelCache:
    """Holds one model's weights and programs, for one call at a time."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.programs = WeakKeyDictionary[object, tuple[object, Program]]()  # By segment, with what each was made for.
        self._snapshots: dict[Hashable, _Snapshot] = {}

    def constant(
        self, key: Hashable, weight: np.ndarray, arrange: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray | None:
        """Return an arranged copy of a weight, which is the same object for as long as the weight is unchanged.

        Every byte is compared, since PyTorch keeps no count of changes through `.data` or NumPy. A weight that keeps
        changing gives None: to feed it costs less than a new program for each call.
        """
        order = sorted(range(weight.ndim), key=weight.strides.__getitem__, reverse=True)
        stored = np.asarray(weight.transpose(order), order="C")  # Channels-last weights too need no copy.
        layout, last = (weight.dtype, weight.shape, order), self._snapshots.get(key)
        if last and last.layout == layout and last.content == stored.data:  # A bytearray compares by memcmp.
            last.changes = 0
            return last.array
        content = bytearray(stored.data)
        copy = np.frombuffer(content, weight.dtype).reshape(stored.shape).transpose(np.argsort(order))
        now = self._snapshots[key] = _Snapshot(content, layout, arrange(copy), last.changes + 1 if last else 0)
        return now.array if now.changes < 2 else None


_IDLE: list[WeakIdKeyDictionary] = []  # A table of caches by owner, for each call that has run at one time.


@contextmanager
def borrowed_cache(owner: object) -> Iterator[ModelCache]:
    """Lend the cache of the model that `owner` belongs to. It is freed with `owner`.

    Calls that follow one another share one arena, whatever their models. Calls that overlap share nothing.
    """
    caches = WeakIdKeyDictionary()
    with suppress(IndexError):
        caches = _IDLE.pop()
    try:
        if owner not in caches:
            caches[owner] = ModelCache(next((each.arena for each in caches.values()), None) or _SharedArena())
        yield caches[owner]
    finally:
        _IDLE.append(caches)
