"""PNG, JPEG and BMP, each a single section."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from ...engine.errors import InputError
from . import sections
from .planes import Planes
from .stored import Stored, reading

ATTRIBUTES_KEY = "znn"  # Of the text in which a single PNG keeps a result's attributes.
ATTRIBUTES_FILE = "sections.json"  # Where a folder keeps them, out of the reach of paint programs.
Image.MAX_IMAGE_PIXELS = 1 << 31  # Pillow's own limit is below the size of many EM sections.
_EIGHT_BITS = {"1", "L", "LA", "P", "RGB", "RGBA"}  # Pillow's modes that convert to each other without loss.
_DEEP_COLOURS = {"LA;16B": 2, "RGB;16B": 3, "RGBA;16B": 4}  # Pillow would drop the low byte of these channels.


class Picture:
    """A picture's pixels, converted to `mode`. A palette of greys gives the greys, and any other its indices."""

    def __init__(self, path: Path):
        with Image.open(path) as image:
            if image.format == "PNG" and getattr(image, "is_animated", False):
                raise InputError(f"{path} is an animated PNG. Save its frames as a TIFF stack.")
            self.path, self.size, self.mode = path, (image.height, image.width), image.mode
            self.attributes = json.loads(image.info.get(ATTRIBUTES_KEY, "{}"))
            self.deep_channels = _DEEP_COLOURS.get(str(image.tile[0][3]))
            self.palette = np.zeros((0, 3), np.uint8)
            if image.mode == "P" and image.palette:
                layout, entries = image.palette.getdata()  # Asking the image itself would decode it.
                self.palette = np.frombuffer(entries, np.uint8).reshape(-1, len(layout))[:, :3]
        if self.mode == "P" and _is_grey(self.palette):
            self.mode = "L"

    @property
    def _pixel(self) -> np.ndarray:
        if self.deep_channels:
            return np.zeros(self.deep_channels, np.uint16)
        return np.asarray(Image.new(self.mode, (1, 1)))[0, 0, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.size, *self._pixel.shape)

    chunks = shape

    @property
    def dtype(self) -> np.dtype:
        return self._pixel.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if self.deep_channels:
            import imagecodecs

            return imagecodecs.png_decode(self.path.read_bytes())[..., : self.deep_channels][index].copy()
        with Image.open(self.path) as image:
            return np.asarray(image if image.mode == self.mode else image.convert(self.mode))[index].copy()

    def has_colour(self) -> bool:
        if self.mode in ("1", "L", "LA"):
            return False
        with Image.open(self.path) as image:
            return not _is_grey(np.asarray(image.convert("RGBA")))

    def stored(self) -> Stored:
        return Stored(self, "yxc"[: len(self.shape)], attributes=self.attributes, has_alpha=self.mode.endswith("A"))


def _is_grey(colours: np.ndarray) -> bool:
    return bool((colours[..., 1:3] == colours[..., :1]).all())


def read(path: Path, dataset: None) -> Stored:
    """Open one picture as a y,x or y,x,c array, or the folder of sections that a result was written as."""
    if not path.is_dir():
        return Picture(path).stored()
    if not (path / ATTRIBUTES_FILE).exists():
        return sections.read(path, None)
    attributes, count = json.loads((path / ATTRIBUTES_FILE).read_bytes()), len(list(path.glob("c[0-9]*/")))
    if not count:
        return replace(sections.read(path, None), attributes=attributes)
    channels = [sections.read(path / f"c{channel}", None) for channel in range(count)]
    first = channels[0].array
    if any((each.array.shape, each.array.dtype) != (first.shape, first.dtype) for each in channels):
        raise InputError(f"The channels in {path} differ in size or type. Is a section missing from one?")
    array = Planes((count, *first.shape), first.dtype, 1, lambda place, window: channels[place[0]].array[window])
    array.chunks = (1, *first.chunks)
    return Stored(array, "czyx", attributes=attributes, files=[file for each in channels for file in each.files])


def read_alike(paths: Sequence[Path]) -> list[Stored]:
    """Open the sections of one volume in one mode. Editors and optimisers choose each file's mode by what is in it."""
    pictures = []
    for path in paths:
        with reading(str(path)):
            pictures.append(Picture(path))
    modes = {picture.mode for picture in pictures}
    longest = max((picture.palette for picture in pictures), key=len)
    share_indices = all(np.array_equal(each.palette, longest[: len(each.palette)]) for each in pictures)
    is_mixed = len(modes) > 1 or (modes == {"P"} and not share_indices)
    if is_mixed and modes <= _EIGHT_BITS and not any(picture.deep_channels for picture in pictures):
        has_colour = modes <= {"RGB", "RGBA"} or any(picture.has_colour() for picture in pictures)
        mode = ("RGB" if has_colour else "L") + ("A" if modes & {"LA", "RGBA"} else "")
        for picture in pictures:
            picture.mode = mode
    if modes - _EIGHT_BITS == {"I;16"}:  # Other sections of fewer bits could mean their numbers or their brightness.
        return [_deepened_if_black(picture) for picture in pictures]
    return [picture.stored() for picture in pictures]


def _deepened_if_black(picture: Picture) -> Stored:
    if picture.dtype.itemsize > 1 or picture[:, :].any():
        return picture.stored()
    return Stored(np.broadcast_to(np.uint16(0), picture.size), "yx")
