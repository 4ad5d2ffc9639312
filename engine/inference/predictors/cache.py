"""What a `Predictor` keeps between volumes. For a small volume, getting ready costs more than the network does."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ....datasets.box import Triple
from ...networks.model import Model
from ...runtime.arena import Arena
from ...runtime.settings import Settings
from .exact import Exact

_WORTH_KEEPING = 200 << 20  # Bytes of tensors.


class PredictorCache:
    """Holds one model's buffers, its transformed weights, and the graph and plans for the last shape of volume."""

    def __init__(self, model: Model):
        self.model, self._arena = model, Arena()
        self._last: dict[tuple, Exact] = {}

    @cached_property
    def fingerprint(self) -> str:
        """The model's fingerprint, without the settings that options may replace."""
        return replace(self.model, normalize=None, patch=None).fingerprint()

    def exact(self, shape: Triple, settings: Settings, size: Sequence[int] | None = None, fold: int = 0) -> Exact:
        """Return the exact predictor for a volume of `shape`, which is the last one again if nothing has changed."""
        key = shape, settings, size and tuple(size), fold
        if key not in self._last:
            self._last.clear()  # First, so that the transformed weights of two folds are never held together.
            self._last[key] = Exact((self.model.network, *self.model.folds)[fold], shape, settings, self._arena, size)
        return self._last[key]

    def release(self) -> bool:
        """Free everything if the buffers are large, and return whether they were."""
        if large := self._arena.release(_WORTH_KEEPING):
            self._last = {}
        return large
