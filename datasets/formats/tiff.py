"""TIFF: plain stacks, ImageJ hyperstacks, OME-TIFF and BigTIFF."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import tifffile

from ...engine.errors import InputError
from ..geometry import Geometry, vector
from . import imagej
from .mapped import Mapped
from .pages import Pages, check_whole
from .stored import Stored, choose_dataset, unpack_attributes
from .units import axis_aligned, position, seconds

ATTRIBUTES_TAG = 65234  # A private tag, in which znn keeps its attributes.
_MOST_PLANES = 1 << 24  # tifffile makes a list with an entry for each plane that OME's XML promises.
_METRIC = {3: "cm", 4: "mm", 5: "um"}  # Values of the tag ResolutionUnit.
_COARSEST = 1e4  # nm. A larger pixel in the plain tags is a printer's or a screen's.
_ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


def volumes(path: Path) -> dict[str, tuple[int, ...]]:
    """List the series by their numbers, with their shapes."""
    with _open(path) as file:
        return _shapes(file)


def _shapes(file: tifffile.TiffFile) -> dict[str, tuple[int, ...]]:
    return {str(number): each.shape for number, each in enumerate(file.series)}


def read(path: Path, dataset: str | None) -> Stored:
    """Open the series with the number `dataset`, or else the only one."""
    file = _open(path)
    shapes = _shapes(file)
    number = int(dataset if dataset in shapes else choose_dataset(path, dataset, shapes))
    series, first, metadata = file.series[number], file.pages.first, file.imagej_metadata or {}
    _check_complete(file, series)
    axes, interval = _axes(series), seconds(metadata.get("finterval"), metadata.get("tunit", "sec"))
    if series.kind == "ome":
        geometry = _ome_geometry(pixels := _ome_pixels(file)[number])
        interval = seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))
    elif "unit" in metadata or metadata.keys() & {"xorigin", "yorigin", "zorigin"}:
        geometry = imagej.geometry(first, metadata, "z" in (axes or "z"))
    else:
        geometry = _plain_geometry(series.keyframe)
    attributes = unpack_attributes([str(first.tags.valueof(ATTRIBUTES_TAG)).encode()])
    others = {Path(page.parent.filehandle.path) for page in series if page} if series.is_multifile else set()
    has_alpha = "S" in series.axes and any(sample in _ALPHA for sample in series.keyframe.extrasamples[-1:])
    if series.dataoffset is not None and not series.is_multifile:
        array: Any = Mapped(path, series.dataoffset, series.shape, series.dtype.newbyteorder(file.byteorder))
        file.close()
    else:
        array = Pages(file, series)
    files = [path, *sorted(others - {path.resolve()})]
    array = imagej.calibrated(array, metadata)
    return Stored(array, axes, geometry, attributes, dataset, files, has_alpha=has_alpha, interval=interval)


def _open(path: Path) -> tifffile.TiffFile:
    """Open a file. Sections that tifffile appended one by one, each as a series of its own, make one stack."""
    file = tifffile.TiffFile(path)
    for pixels in _ome_pixels(file):
        if prod(int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT") > _MOST_PLANES:
            raise InputError(f"{path} claims to have over {_MOST_PLANES:,} planes. Is its OME header damaged?")
    if file.is_shaped and len(file.series) > 1 and all(each.axes == "YX" for each in file.series):
        file.close()
        return tifffile.TiffFile(path, is_shaped=False)
    return file


def _check_complete(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> None:
    """Refuse a truncated file, which tifffile would pass off as a volume with fewer sections."""
    metadata, colours = file.imagej_metadata or {}, series.keyframe.samplesperpixel
    promised = metadata.get("images", 1) * series.keyframe.size
    if metadata.get("channels") == colours:  # Bio-Formats counts each colour of a page as an image.
        promised //= colours
    if series.size < promised or (series.dataoffset is None and any(page is None for page in series)):
        raise EOFError("some of its sections are missing")
    check_whole(file.pages[-1])
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if series.kind != "imagej" and file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        raise EOFError("its list of pages breaks off")


def _axes(series: tifffile.TiffPageSeries) -> str | None:
    axes = series.axes
    if axes.count("Q") > 1 or (series.kind == "shaped" and axes == "QSYX"):
        return None
    if series.kind == "shaped" and axes == "SYX":  # tifffile stores three or four sections as colour planes.
        return "?yx"
    return axes.translate(str.maketrans("IQS", "ZZC")).lower()


def _plain_geometry(page: tifffile.TiffPage) -> Geometry:
    """Read the pixel size that some microscopes put in the resolution tags. Dots per inch never count."""
    if page.resolutionunit not in _METRIC:
        return Geometry()
    steps = [1 / density if density else 0 for density in page.resolution]
    geometry = axis_aligned("xy", steps, [_METRIC[page.resolutionunit]] * 2)
    return geometry if geometry.sides.max() < _COARSEST else Geometry()


def _ome_pixels(file: tifffile.TiffFile) -> list[ElementTree.Element]:
    try:
        return ElementTree.fromstring(file.ome_metadata or "<none/>").findall("{*}Image/{*}Pixels")
    except ElementTree.ParseError:  # tifffile then reads the pages as a plain stack.
        return []


def _ome_geometry(pixels: ElementTree.Element) -> Geometry:
    """Read OME's geometry, whose origin is the position of the first plane.

    By the schema, sizes default to µm and positions to no unit.
    """
    steps = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in "ZYX"]
    geometry = axis_aligned("zyx", steps, [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "ZYX"])
    plane = pixels.find("{*}Plane[@TheZ='0']")
    if plane is None:
        return geometry
    origin = [position(float(plane.get(f"Position{axis}", "nan")), plane.get(f"Position{axis}Unit")) for axis in "ZYX"]
    return geometry if origin == [None] * 3 else replace(geometry, origin=vector(each or 0 for each in origin))
