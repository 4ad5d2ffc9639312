"""MRC and CCP4 maps."""

from pathlib import Path

import mrcfile
from mrcfile.gzipmrcfile import GzipMrcFile
from mrcfile.utils import data_dtype_from_header, data_shape_from_header

from .stored import Mapped, Stored, nanometres


def read(path: Path, dataset: None) -> Stored:
    with mrcfile.open(path, header_only=True, permissive=True) as file:
        header, gzipped = file.header, isinstance(file, GzipMrcFile)
    shape, dtype = data_shape_from_header(header), data_dtype_from_header(header)
    if dtype == "int8" and header.dmax > 127:  # IMOD long wrote unsigned bytes in the mode for signed ones.
        dtype = "uint8"
    array = Mapped(path, header.nbytes + int(header.nsymbt), shape, dtype, gzipped=gzipped)
    order = [int(header.maps), int(header.mapr), int(header.mapc)]
    axes = "".join(" xyz"[axis] for axis in order) if sorted(order) == [1, 2, 3] else "zyx"
    sizes = [float(header.cella[axis]) / max(int(header[f"m{axis}"]), 1) for axis in axes]
    spacing = [] if sizes == [1, 1, 1] else [nanometres(size, "angstrom") for size in sizes]  # 1 is left by default.
    return Stored(array, f"t{axes}"[-len(shape) :], spacing[-len(shape) :])
