"""What a timing process is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import join

import numpy as np


@dataclass(frozen=True)
class Job:
    peer: str
    folder: str
    shape: Sequence[int]  # Of the input, without its channels: batch, z, y, x; or batch, y, x for a 2D network.
    mode: str
    threads: int
    repeats: int
    channels_last: bool = False
    bfloat16: bool = False

    @property
    def model_path(self) -> str:
        return join(self.folder, "model.h5")

    @property
    def onnx_path(self) -> str:
        return join(self.folder, "network.onnx")

    def image(self, channels: int) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((self.shape[0], channels, *self.shape[1:]), np.float32)
