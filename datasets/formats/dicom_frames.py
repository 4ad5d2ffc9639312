"""The frames of one DICOM file: where each lies in the patient, and how its pixels are decoded."""

import struct
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels import as_pixel_options, get_decoder, pixel_array
from pydicom.uid import UID, ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian, JPEGExtended12Bit

from ...engine.errors import InputError

_PIXEL_KEYWORDS = {0x08: "FloatPixelData", 0x09: "DoubleFloatPixelData", 0x10: "PixelData"}  # In group 7FE0.
_PIXEL_TYPES = (b"OB", b"OW", b"OF", b"OD", b"UN")  # Some files leave the type out although their syntax has it.
# The functional groups in which an enhanced multi-frame file keeps what a plain file has at its top level.
_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "MREchoSequence",
)
# What orders the frames at one position in time, the most telling first.
_TIME_KEYWORDS = (
    "TemporalPositionIndex",
    "TemporalPositionIdentifier",
    "TriggerTime",
    "AcquisitionNumber",
    "InstanceNumber",
)


class PixelData:
    """The pixels of one file. Its header is read once, because that of a multi-frame file can take a second."""

    def __init__(self, path: Path, header: Any, position: int, element: bytes):
        """`element` is the first bytes of the element that holds the pixels, at `position` in the file."""
        plain = {(True, True): ImplicitVRLittleEndian, (False, True): ExplicitVRLittleEndian}
        stated = header.file_meta.get("TransferSyntaxUID")
        self.syntax: UID = stated or plain.get(header.original_encoding, ExplicitVRBigEndian)
        self.path, self.options = path, as_pixel_options(header)
        self.count = int(self.options["number_of_frames"])
        self.shape = (int(header.Rows), int(header.Columns), int(header.get("SamplesPerPixel") or 1))
        is_implicit, is_little = element[4:6] not in _PIXEL_TYPES, header.original_encoding[1]
        self.start, keyword = position + (8 if is_implicit else 12), "PixelData"
        if not self.syntax.is_deflated:
            if len(element) < 8:
                raise EOFError("it ends before its pixels")
            keyword = _PIXEL_KEYWORDS[struct.unpack_from("<H" if is_little else ">H", element, 2)[0]]
        self.options |= {"pixel_keyword": keyword, "pixel_vr": "OW" if is_implicit else element[4:6].decode("latin-1")}
        kind = "ui"[header.get("PixelRepresentation") or 0] if keyword == "PixelData" else "f"
        self.dtype = np.dtype(f"{kind}{max(header.BitsAllocated // 8, 1)}")

    def check(self) -> None:
        """Refuse a file that is cut short, or whose compression no installed library unpacks."""
        is_deep_jpeg = self.syntax == JPEGExtended12Bit and self.dtype.itemsize > 1  # Only a GPL plugin unpacks it.
        if is_deep_jpeg or not get_decoder(self.syntax).is_available:
            import_module("gdcm")
            raise InputError(f"{self.path} is compressed as {self.syntax.name}. Unpack it with gdcmconv --raw.")
        if not (self.syntax.is_compressed or self.syntax.is_deflated):
            samples = 2 if self.options["photometric_interpretation"] == "YBR_FULL_422" else self.shape[2]
            bits = self.count * self.shape[0] * self.shape[1] * samples * self.options["bits_allocated"]
            if self.path.stat().st_size < self.start + bits // 8:
                raise EOFError("it is shorter than its header says")

    def decoded(self, index: int) -> np.ndarray:
        """Return the stored numbers of a frame as y,x and colours, which are red, green and blue."""
        if self.syntax.is_deflated:  # The whole file is one stream.
            return pixel_array(pydicom.dcmread(self.path), index=index).reshape(self.shape)
        with self.path.open("rb") as file:
            file.seek(self.start)
            return get_decoder(self.syntax).as_array(file, index=index, **self.options)[0].reshape(self.shape)


@dataclass(frozen=True)
class Frame:
    """One picture. Lengths are in mm, and vectors are x,y,z in DICOM's world (LPS). What is unknown is empty or 0."""

    pixels: PixelData
    index: int  # Within its file.
    series_number: int
    kind: tuple[Any, ...]  # All that the frames of one volume share, but for their orientation.
    identity: tuple[Any, ...]  # The same for two copies of one frame.
    position: tuple[float, ...]  # Of the first pixel's centre.
    orientation: tuple[float, ...]  # The directions of x and of y.
    spacing: tuple[float, float, float]  # z,y,x. That of z counts only if no positions give it.
    rescale: tuple[float, float]  # The slope and the intercept.
    order: tuple[float, ...]  # Sorts frames that their positions do not.
    is_film: bool  # Its file's frames follow each other in time.
    refusal: str  # Why the frame cannot be read as part of a volume, with the remedy, if it cannot.


def frames_of(path: Path) -> list[Frame]:
    """Read a file's header. A file that is no image, such as a report or a DICOMDIR, has no frames."""
    with path.open("rb") as file:
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        position, element = file.tell(), file.read(12)
    if "Rows" not in header or "BitsAllocated" not in header:
        if "Image Storage" in UID(header.file_meta.get("MediaStorageSOPClassUID") or "").name:
            raise EOFError("it ends before its pixels")
        return []
    pixels = PixelData(path, header, position, element)
    shared, own = header.get("SharedFunctionalGroupsSequence") or [], header.get("PerFrameFunctionalGroupsSequence")
    return [_frame(pixels, i, header, [*(own[i : i + 1] if own else ()), *shared]) for i in range(pixels.count)]


def _frame(pixels: PixelData, index: int, header: Any, groups: list[Any]) -> Frame:
    """Describe a frame by its functional groups, and by the file's header where those are silent."""
    places = [*(group[name][0] for group in groups for name in _GROUPS if group.get(name)), header]

    def numbers(*keywords: str) -> tuple[float, ...]:
        values = (place.get(keyword) for keyword in keywords for place in places)
        return tuple(np.ravel(next((each for each in values if each not in (None, "")), [])).astype(float).tolist())

    def number(*keywords: str) -> float:
        return (*numbers(*keywords), 0.0)[0]

    position, orientation = numbers("ImagePositionPatient"), numbers("ImageOrientationPatient")
    is_film = "FrameTime" in header or "FrameTimeVector" in header
    if len(position) != 3 or len(orientation) != 6 or not np.cross(orientation[:3], orientation[3:]).any():
        position = orientation = ()
    elif offsets := numbers("GridFrameOffsetVector"):  # A dose grid states the position of its first frame alone.
        position = tuple(position + np.cross(orientation[:3], orientation[3:]) * (offsets[index] - offsets[0]))
    elif pixels.count > 1 and not groups and not is_film:
        position = orientation = ()
    image_type = tuple(np.ravel(header.get("ImageType") or []).tolist())
    y, x = (*numbers("PixelSpacing", "ImagerPixelSpacing"), 0.0, 0.0)[:2]
    refusal = ""
    if "MOSAIC" in image_type:
        refusal = "is a Siemens mosaic, with many sections in each picture. Convert it to NIfTI with dcm2niix."
    elif header.get("Modality") == "SEG":
        refusal = "is a DICOM segmentation. Open it in Slicer, and save it as .seg.nrrd."
    echo = number("EchoNumbers", "EffectiveEchoTime")
    return Frame(
        pixels,
        index,
        int(number("SeriesNumber")),
        (str(header.get("SeriesInstanceUID")), echo, image_type, pixels.shape, round(y, 3), round(x, 3)),
        (header.get("SOPInstanceUID") or pixels.path, number("InstanceNumber"), index, position),
        position,
        orientation,
        (abs(number("SpacingBetweenSlices", "SliceThickness")), y, x),
        (number("RescaleSlope", "DoseGridScaling") or 1.0, number("RescaleIntercept")),
        (*map(number, _TIME_KEYWORDS), index),
        is_film,
        refusal,
    )
