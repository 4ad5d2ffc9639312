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
        self._key: tuple = ()
        self._folds: dict[int, Exact] = {}
        self._seen: set[int] = set()  # The folds that were ever made for this key.

    @cached_property
    def fingerprint(self) -> str:
        """The model's fingerprint, without the settings that options may replace."""
        return replace(self.model, normalize=None, patch=None).fingerprint()

    def exact(
        self, shape: Triple, settings: Settings, size: Sequence[int] | None = None, fold: int = 0, keep: bool = False
    ) -> Exact:
        """Return the exact predictor for a volume of `shape`, which is the last one again if nothing has changed.

        Another fold takes the last one's place. With `keep`, a fold that is wanted a second time stays beside it.
        """
        if (key := (shape, settings, size and tuple(size))) != self._key:
            self._key, self._folds, self._seen = key, {}, set()
        if fold not in self._folds:
            if not (keep and fold in self._seen):
                self._folds.clear()  # First, so that its weights are gone before the new ones come.
            self._folds[fold] = Exact((self.model.network, *self.model.folds)[fold], shape, settings, self._arena, size)
            self._seen.add(fold)
        return self._folds[fold]

    def release(self) -> bool:
        """Free everything if the buffers are large, and return whether they were."""
        if large := self._arena.release(_WORTH_KEEPING):
            self._key, self._folds = (), {}
        return large
