"""PNG, JPEG and BMP, each a single section."""

from pathlib import Path

import numpy as np
from PIL import Image

from .stored import Stored

Image.MAX_IMAGE_PIXELS = 1 << 31  # Pillow's own limit is below the size of many EM sections.


def read(path: Path, dataset: None) -> Stored:
    with Image.open(path) as image:
        array = np.asarray(image)
    return Stored(array, "yxc"[: array.ndim])
