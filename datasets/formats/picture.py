"""PNG, JPEG and BMP, each a single section."""

from pathlib import Path

import numpy as np
from PIL import Image

from .stored import Stored

Image.MAX_IMAGE_PIXELS = 1 << 31  # Pillow's own limit is below the size of many EM sections.


class _Picture:
    def __init__(self, path: Path):
        with Image.open(path) as image:
            pixel = np.asarray(Image.new(image.mode, (1, 1)))
            self.shape = self.chunks = (image.height, image.width, *pixel.shape[2:])
        self.path, self.dtype = path, pixel.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with Image.open(self.path) as image:
            return np.asarray(image)[index].copy()


def read(path: Path, dataset: None) -> Stored:
    picture = _Picture(path)
    return Stored(picture, "yxc"[: len(picture.shape)])
