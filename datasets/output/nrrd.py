"""NRRD results."""

import gzip
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import numpy as np

from ..formats.stored import pack_attributes, reading
from ..geometry import MILLIMETRE, Geometry
from .metadata import own_attributes
from .stacks import StackWriter

_RAS_TO_LPS = np.array([-1, -1, 1])


class NrrdWriter(StackWriter):
    """Writes one file as ITK does: in LPS and mm, with a vector of channels at each voxel. Integers are gzipped."""

    def room(self) -> int:
        with reading(f"Writing {self.target}"):
            import_module("nrrd")  # Without it, the result could not be read or recognised again.
        return super().room()

    def convert(self, path: Path) -> None:
        from ..formats.nrrd import ATTRIBUTES_KEY

        layout, count = self.layout, len(self.channels)
        dtype = layout.dtype.newbyteorder("<")
        sizes = [*[count][: count > 1], *layout.box.shape[::-1]]
        fields = {
            "type": {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name),
            "dimension": len(sizes),
            "sizes": " ".join(map(str, sizes)),
            "kinds": "vector " * (count > 1) + "domain domain domain",
            "endian": "little",
            "encoding": "raw" if dtype.kind == "f" else "gzip",
            **_space(layout.geometry, count > 1),
        }
        lines = ["NRRD0004", *(f"{key}: {value}" for key, value in fields.items())]
        lines.append(f"{ATTRIBUTES_KEY}:={pack_attributes(own_attributes(layout)).decode()}")
        with path.open("wb") as file:
            file.write("\n".join([*lines, "", ""]).encode())
            with nullcontext(file) if dtype.kind == "f" else gzip.GzipFile("", "wb", 1, file, mtime=0) as stream:
                for section in zip(*[self.planes(self.channels)] * count, strict=True):
                    stream.write(np.stack(section, -1, dtype=dtype).data)


def _space(geometry: Geometry, has_channels: bool) -> dict[str, str]:
    """Return the fields that place the volume in space, which are none if nothing is known."""
    if not (any(geometry.spacing) or geometry.origin or geometry.direction):
        return {}
    is_measured = geometry.has_unit and any(geometry.spacing)
    columns = geometry.affine[2::-1].T * _RAS_TO_LPS / (MILLIMETRE if is_measured or geometry.nifti else 1) + 0
    z, y, x, origin = (f"({','.join(map(repr, column))})" for column in columns.tolist())
    return {
        "space": "left-posterior-superior",
        "space directions": "none " * has_channels + f"{x} {y} {z}",
        "space origin": origin,
        **({"space units": '"mm" "mm" "mm"'} if is_measured else {}),
    }
