"""PNG results, for paint programs: one file for a single picture, and else a folder of numbered sections."""

import json
import re
from pathlib import Path
from uuid import uuid4

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ...engine.base.files import copy_permissions, rename, sync
from ...engine.errors import InputError
from ..formats.picture import ATTRIBUTES_FILE, ATTRIBUTES_KEY
from .metadata import own_attributes
from .stacks import StackWriter

_OWN_NAMES = re.compile(rf"(c\d+/)?(\d+\.png|\.DS_Store|Thumbs\.db)|c\d+|{re.escape(ATTRIBUTES_FILE)}")


class PngWriter(StackWriter):
    """Writes 8-bit or 16-bit grey pictures. With several channels, each has a subfolder: `c0`, `c1` and so on."""

    def room(self) -> int:
        if self.layout.dtype.kind == "f":
            raise InputError(
                f"PNG holds only whole numbers, so {self.address} cannot hold this result. Add --uint8 for "
                "probabilities or --labels for classes, or write .tif."
            )
        return super().room()

    def check_replaceable(self) -> None:
        names = (path.relative_to(self.target).as_posix() for path in self.target.rglob("*"))
        foreign = next((name for name in names if not _OWN_NAMES.fullmatch(name)), None)
        if self.target.is_dir() and (foreign or not (self.target / ATTRIBUTES_FILE).exists()):
            raise InputError(
                f"{self.target} is a folder with {foreign or 'sections'} that znn did not write, so not even "
                "--overwrite replaces it. Move that away, or choose another output."
            )

    def publish(self) -> None:
        if self._is_one_picture and not self.target.is_dir():
            return super().publish()
        draft = self.folder / f"draft-{uuid4().hex}"
        self.convert(draft)
        for path in (*draft.rglob("*"), draft):
            sync(path)
        if self.target.exists():
            if self.target.is_dir() == draft.is_dir():
                copy_permissions(self.target, draft)
            rename(self.target, self.folder / f"replaced-{uuid4().hex}")
        rename(draft, self.target)
        sync(self.target.parent)

    @property
    def _is_one_picture(self) -> bool:
        return len(self.channels) == self.layout.box.shape[0] == 1

    def convert(self, path: Path) -> None:
        self.value_range(0, np.iinfo(np.uint16).max)
        dtype = np.uint8 if self.layout.dtype.itemsize == 1 else np.uint16
        attributes = json.dumps(own_attributes(self.layout))
        if self._is_one_picture:
            (text := PngInfo()).add_text(ATTRIBUTES_KEY, attributes)
            Image.fromarray(next(self.planes([0])).astype(dtype)).save(path, "PNG", pnginfo=text)
            return
        digits = max(len(str(self.layout.box.shape[0] - 1)), 4)
        for channel in self.channels:
            folder = path / f"c{channel}" if len(self.channels) > 1 else path
            folder.mkdir(parents=True)
            for z, plane in enumerate(self.planes([channel])):
                Image.fromarray(plane.astype(dtype)).save(folder / f"{z:0{digits}}.png", compress_level=1)
        (path / ATTRIBUTES_FILE).write_text(attributes)
