"""MRC results, after the MRC2014 standard."""

from importlib import import_module
from pathlib import Path

import numpy as np

from ...engine.errors import InputError
from ..formats.stored import pack_attributes, reading
from .metadata import own_attributes
from .stacks import StackWriter

_MODES = {"int16": 1, "float32": 2, "uint16": 6}
_EXACT_IN_FLOAT32 = 1 << 24
_VOLUME, _VOLUME_STACK = 1, 401  # Values of `ispg`.
_LINE = 80  # Bytes. An extended header of text is made of such lines.
_ANGSTROM = 0.1  # nm


class MrcWriter(StackWriter):
    """Writes a volume, or a stack with a volume for each channel. znn's attributes go in the extended header."""

    def room(self) -> int:
        with reading(f"Writing {self.target}"):
            import_module("mrcfile")
        if self.target.suffix.lower() == ".gz":
            raise InputError(f"znn writes no gzipped MRC. Leave .gz out of {self.address}.")
        return super().room() + self.layout.nbytes * (self.layout.dtype.itemsize == 1)

    def convert(self, path: Path) -> None:
        layout, dtype = self.layout, self._stored_type()
        attributes = own_attributes(layout) | {"dtype": layout.dtype.name}
        extended = (len(pack_attributes(attributes)) // _LINE + 2) * _LINE  # With a line to spare for the summary.
        header = self._header(dtype, extended)
        low, high, total, squares = np.inf, -np.inf, 0.0, 0.0
        with path.open("wb") as file:
            file.seek(header.nbytes + extended)
            for channel in self.channels:
                for plane in self.planes([channel]):
                    file.write(plane.astype(dtype, "C", copy=False).data)
                    values = plane.ravel().astype(float)
                    low, high = min(low, plane.min()), max(high, plane.max())
                    total, squares = total + values.sum(), squares + np.einsum("i,i", values, values)
            count = layout.box.size * len(self.channels)
            header["dmin"], header["dmax"], header["dmean"] = low, high, total / count  # IMOD's contrast needs them.
            header["rms"] = np.sqrt(max(squares / count - (total / count) ** 2, 0))
            attributes["summary"] = [header[name].item() for name in ("mode", "dmax", "dmean")]
            file.seek(0)
            file.write(header.tobytes() + pack_attributes(attributes).ljust(extended))

    def _stored_type(self) -> np.dtype:
        """Return a type of MRC's that holds every value. Bytes are widened, as programs disagree about their sign."""
        if self.layout.dtype.kind == "f":
            return np.dtype("<f4")
        low, high = self.value_range(-_EXACT_IN_FLOAT32, _EXACT_IN_FLOAT32)
        fitting = (name for name in ("<u2", "<i2") if np.iinfo(name).min <= low and high <= np.iinfo(name).max)
        return np.dtype(next(fitting, "<f4"))

    def _header(self, dtype: np.dtype, extended: int) -> np.ndarray:
        """Return the header, but for its statistics. `extended` is the bytes between it and the voxels."""
        from mrcfile.dtypes import HEADER_DTYPE

        geometry, (depth, rows, columns), count = self.layout.geometry, self.layout.box.shape, len(self.channels)
        header = np.zeros((), HEADER_DTYPE.newbyteorder("<"))
        is_measured = geometry.has_unit and any(geometry.spacing)
        sides = geometry.sides / _ANGSTROM if is_measured else np.ones(3)  # 1 Å stands for an unknown size.
        fields = {
            **{"nx": columns, "ny": rows, "nz": depth * count, "mx": columns, "my": rows, "mz": depth},
            **{"mapc": 1, "mapr": 2, "maps": 3, "mode": _MODES[dtype.name], "nversion": 20141},
            **{"map": b"MAP ", "machst": [0x44, 0x44, 0, 0], "exttyp": b"MRCO", "nsymbt": extended},
            "ispg": _VOLUME if count == 1 else _VOLUME_STACK,
            "cella": tuple((sides * self.layout.box.shape)[::-1]),
            "cellb": (90, 90, 90),
            "origin": tuple(np.divide(geometry.offset, _ANGSTROM)[::-1] * is_measured),
        }
        for name, value in fields.items():
            header[name] = value
        return header
