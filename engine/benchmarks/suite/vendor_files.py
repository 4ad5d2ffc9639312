"""Made-up files in the vendors' formats, which their libraries only read. Each has just the fields that readers need.

Voxel sizes are z,y,x in µm.
"""

import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

VOXEL_SIZE = (2.0, 0.25, 0.25)
_CZI_TYPES = {("uint8", 1): 0, ("uint16", 1): 1, ("float32", 1): 2, ("uint8", 3): 3, ("uint16", 3): 4}


class CziTile(NamedTuple):
    """One subblock of a CZI file."""

    start: Mapping[str, int]  # Along any of the axes X, Y, Z, C, T, S, M and so on.
    pixels: np.ndarray  # y,x, or y,x and blue, green, red.
    compression: int = 0
    packed: bytes | None = None  # The pixels after that compression.
    zoom: int = 1  # Above 1, it belongs to a coarser level of the pyramid.


def save_czi(path: Path, tiles: Iterable[CziTile], size: Sequence[float] = VOXEL_SIZE) -> None:
    """Write a CZI file of these subblocks."""
    with path.open("wb") as file:

        def segment(name: str, content: bytes) -> int:
            position = file.tell()
            file.write(struct.pack("<16sqq", f"ZISRAW{name}".encode(), len(content), len(content)) + content)
            return position

        segment("FILE", bytes(512))
        entries = []
        for tile in tiles:
            sides = dict(zip("YX", tile.pixels.shape, strict=False))
            starts = {"X": 0, "Y": 0, "Z": 0, "C": 0, "T": 0, **tile.start}
            kind = _CZI_TYPES[tile.pixels.dtype.name, np.atleast_3d(tile.pixels).shape[2]]
            entry = struct.pack(
                "<2siqiiB5xi", b"DV", kind, file.tell(), 0, tile.compression, tile.zoom > 1, len(starts)
            )
            for axis, start in starts.items():
                length = sides[axis] * tile.zoom if axis in sides else 1
                entry += struct.pack("<4siifi", axis.encode(), start, length, 0, sides.get(axis, 1))
            voxels = tile.packed or tile.pixels.tobytes()
            segment("SUBBLOCK", struct.pack("<iiq", 0, 0, len(voxels)) + entry.ljust(240, b"\0") + voxels)
            entries.append(entry)
        sides_xml = "".join(
            f'<Distance Id="{axis}"><Value>{side * 1e-6}</Value></Distance>'
            for axis, side in zip("ZYX", size, strict=True)
        )
        xml = f"<ImageDocument><Metadata><Scaling><Items>{sides_xml}</Items></Scaling></Metadata></ImageDocument>"
        metadata = segment("METADATA", struct.pack("<i252x", len(xml)) + xml.encode())
        directory = segment("DIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
        file.seek(32)
        file.write(struct.pack("<i48xqq", 1, directory, metadata))


def _nd2_xml(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"<{name}>{''.join(_nd2_xml(*item) for item in value.items())}</{name}>"
    kind = {bool: "bool", int: "lx_int32", float: "double"}[type(value)]
    return f'<{name} runtype="{kind}" value="{value}"/>'


def save_nd2(path: Path, voxels: np.ndarray, size: Sequence[float] = VOXEL_SIZE, compressed: bool = False) -> None:
    """Write an ND2 file from an array of time, stage position, z, y, x, channel and colour. A size of 0 is unknown."""
    times, positions, depth, rows, columns, channels, colours = voxels.shape
    frames, bits = voxels.reshape(-1, *voxels.shape[3:]), 8 * voxels.itemsize
    experiment: dict[str, Any] = {}
    loops: list[tuple[int, int, dict[str, Any]]] = [
        (4, depth, {"dZStep": float(size[0])}),
        (2, positions, {"Points": {f"p{i}": {"dPosX": 100.0 * i} for i in range(positions)}}),
        (1, times, {"dStart": 0.0, "dPeriod": 1.0, "dDuration": 1.0}),
    ]
    for kind, count, settings in loops:
        if count > 1:
            inner = {"ppNextLevelEx": {"next": experiment}} if experiment else {}
            experiment = {"eType": kind, "uLoopPars": {"uiCount": count, **settings}, **inner}
    plane = {"uiCompCount": colours, "pFluorescentProbe": {"m_uiColor": 0}}
    planes = {"uiCount": channels, "sPlaneNew": {f"a{i}": plane for i in range(channels)}}
    described = {
        "ImageAttributesLV!": {
            **{"uiWidth": columns, "uiHeight": rows, "uiWidthBytes": frames[0, 0].nbytes, "uiComp": channels * colours},
            **{"uiBpcInMemory": bits, "uiBpcSignificant": bits, "uiSequenceCount": len(frames)},
            "eCompression": 0 if compressed else 2,
        },
        "ImageMetadataLV!": experiment,
        "ImageMetadataSeqLV|0!": {"bCalibrated": size[2] > 0, "dCalibration": float(size[2]), "sPicturePlanes": planes},
    }
    with path.open("wb") as file:

        def chunk(name: str, content: bytes, room: int = 4072) -> bytes:
            """Write a chunk, and return its entry in the file's map."""
            entry = name.encode() + struct.pack("<QQ", file.tell(), len(content))
            file.write(struct.pack("<IIQ", 0x0ABECEDA, room, len(content)) + name.encode().ljust(room, b"\0") + content)
            return entry

        chunk("ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32)
        entries = [chunk(name, _nd2_xml("variant", fields).encode()) for name, fields in described.items()]
        for number, frame in enumerate(frames):
            pixels = zlib.compress(frame.tobytes()) if compressed else frame.tobytes()
            entries.append(chunk(f"ImageDataSeq|{number}!", bytes(8) + pixels))
        end = b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", file.tell())
        chunk("ND2 FILEMAP SIGNATURE NAME 0001!", b"".join(entries) + end)


def save_lif(path: Path, series: Mapping[str, tuple[str, np.ndarray]], size: Sequence[float] = VOXEL_SIZE) -> None:
    """Write a LIF file. Each series has letters of `mtzcyx` for its axes, with `s` last for blue, green and red."""
    elements, blocks = "", b""
    for number, (name, (axes, voxels)) in enumerate(series.items()):
        channels, dimensions = [(0, 0)], ""
        for axis, length, stride in zip(axes, voxels.shape, voxels.copy().strides, strict=True):
            if axis in "cs":
                channels = [(3 - i if axis == "s" else 0, i * stride) for i in range(length)]
                continue
            step = dict(zip("zyx", size, strict=True)).get(axis, 1) * 1e-6
            dimensions += (
                f'<DimensionDescription DimID="{" xyzt     m".index(axis)}" NumberOfElements="{length}" Unit="m" '
                f'Origin="{10 * step}" Length="{(length - 1) * step}" BytesInc="{stride}" BitInc="0"/>'
            )
        described = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="{tag}" Resolution="{8 * voxels.itemsize}" Min="0" Max="1" '
            f'NameOfMeasuredQuantity="" Unit="" LUTName="" IsLUTInverted="0" BytesInc="{offset}" BitInc="0"/>'
            for tag, offset in channels
        )
        block = f"MemBlock_{number}"
        elements += (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{described}</Channels><Dimensions>'
            f'{dimensions}</Dimensions></ImageDescription></Image></Data><Memory Size="{voxels.nbytes}" '
            f'MemoryBlockID="{block}"/></Element>'
        )
        blocks += struct.pack("<IIBQBI", 0x70, 14 + 2 * len(block), 0x2A, voxels.nbytes, 0x2A, len(block))
        blocks += block.encode("utf-16-le") + voxels.tobytes()
    project = f'<Element Name="Project"><Children>{elements}</Children></Element>'
    xml = f'<LMSDataContainerHeader Version="2">{project}</LMSDataContainerHeader>'
    path.write_bytes(struct.pack("<IIBI", 0x70, 5 + 2 * len(xml), 0x2A, len(xml)) + xml.encode("utf-16-le") + blocks)


def save_imaris(path: Path, levels: Sequence[np.ndarray], size: Sequence[float] = VOXEL_SIZE, image: str = "") -> None:
    """Add an image to an Imaris file from the t,c,z,y,x array of each level. A second `image` is named "1"."""

    def describe(group: h5py.Group, **values: object) -> None:
        group.attrs.update({key: np.frombuffer(str(value).encode(), "S1") for key, value in values.items()})

    chunks = (8, 64, 64)
    with h5py.File(path, "a") as file:
        for number, level in enumerate(levels):
            for t, c in np.ndindex(level.shape[:2]):
                group = file.create_group(f"DataSet{image}/ResolutionLevel {number}/TimePoint {t}/Channel {c}")
                padded = np.pad(level[t, c], [(0, rest) for rest in np.negative(level.shape[2:]) % chunks])
                group.create_dataset("Data", data=padded, chunks=chunks, compression=2)
                describe(group, **dict(zip(("ImageSizeZ", "ImageSizeY", "ImageSizeX"), level.shape[2:], strict=True)))
        info = file.create_group(f"DataSetInfo{image}/Image")
        for axis, letter, length, side in zip("210", "ZYX", levels[0].shape[2:], size, strict=True):
            describe(info, Unit="um", **{letter: length, f"ExtMin{axis}": 10, f"ExtMax{axis}": 10 + length * side})


def save_dicom(path: Path, pixels: np.ndarray, number: int, **fields: Any) -> None:
    """Write the axial section with this number, 2 mm from the last. `fields` add to its header or replace parts."""
    from pydicom import Dataset, uid

    header: Any = Dataset()
    header.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    header.update(
        {
            **{"SOPClassUID": uid.CTImageStorage, "SeriesInstanceUID": "1.2.3", "SeriesNumber": 1},
            **{"InstanceNumber": number, "PixelSpacing": [0.5, 0.25], "ImagePositionPatient": [-7, 11, 2 * number]},
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            **fields,
        }
    )
    header.save_as(path, enforce_file_format=True)
