"""`measure`: a table with a row for each object or class of one or more volumes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from ...datasets.box import Box, triple
from ...datasets.labels import as_ids, is_coloured, listed
from ...datasets.placement import Grid, aligned, locate
from ...datasets.placement.masks import both
from ...datasets.placement.overlay import filled
from ...datasets.predictions import (
    FEW,
    computed_region,
    distinct,
    is_mask,
    recorded_mask,
    sample_blocks,
    sums_to_one,
    within,
)
from ...datasets.selection import open_mask
from ...datasets.series import Member, Partner, SeriesFile, map_members, series_files
from ...datasets.volume import Volume, open_volume
from ..base.options import Chosen, checked
from ..base.progress import log, with_notes_once
from ..base.shared_options import PathName, VolumeLike
from ..errors import InputError
from ..metrics.meaning import recorded_classes, without_strays
from ..metrics.morphometry.blocks import LabelledRegion, sum_objects
from ..metrics.morphometry.columns import Space, Table, intensity_columns, shape_columns, size_columns
from ..metrics.morphometry.meshes import marching_cubes, write_mesh
from ..metrics.morphometry.summary import PlacedTable, summarise, with_places
from ..metrics.morphometry.sums import ObjectSums
from ..metrics.morphometry.tables import from_rows, joined, write_csv
from ..parallel import open_executor
from ..parallel.executor import Executor
from ..segmentation.components import as_objects
from .options import MeasureOptions
from .results import check_output, recorded_content, winning_classes


class Measurements(dict[str, np.ndarray]):
    """A table, as an array for each column's name. `pandas.DataFrame` takes it as it is."""

    summary: list[dict[str, Any]]
    """The rows that `znn measure` prints: for each volume and then for all, the count and size of what was found."""


@checked
def measure(
    objects: VolumeLike | Sequence[PathName], out: PathName | None = None, **options: Unpack[MeasureOptions]
) -> Measurements:
    """Measure each object of a volume of ids, or each class of a class map or of class probabilities.

    `objects` is an address, an array or an open volume, or for many a pattern, a folder or a list. The
    keywords are the flags of `znn measure`. Returns the table, and saves it as a CSV file if `out` is given.
    """
    chosen = Chosen(MeasureOptions, options)
    partners = {
        "--image": Partner(chosen.image, chosen.image_axes, may_be_shared=True),
        "--mask": Partner(chosen.mask, may_be_shared=True),
    }
    files = series_files(objects, partners, chosen.axes)
    outputs = [check_output(path, ".csv", chosen.overwrite) if path else None for path in (out, chosen.summary)]
    if outputs[0] and outputs[1] and outputs[0].resolve() == outputs[1].resolve():
        raise InputError(f"The summary would replace the table {out}. Give --summary another name.")
    if chosen.mesh_ids and not chosen.meshes:
        raise InputError("--mesh-ids chooses among meshes. Name their folder with --meshes.")
    if chosen.meshes:
        marching_cubes()
    if len(files) > 1 and chosen.image is not None and files[0].partners["--image"] is files[-1].partners["--image"]:
        log.warning("Every volume is measured on one image. For an image each, give --image as a pattern too.")
    for file in files[1:]:  # A bad file shows now, and not after the work on the others.
        _open_objects(_members(file, is_quiet=True)[0], chosen)
    with open_executor(chosen) as executor:
        by_file = with_notes_once([(file.name, partial(_measure_file, chosen, executor, file)) for file in files])
    tables = [table for each in by_file for table in each]
    if len({"id" in table for _, table in tables}) > 1:
        raise InputError("Some of these volumes hold objects and some classes. Measure them apart, or give --task.")
    result = Measurements(with_places(tables))
    result.summary = summarise(tables)
    for path, table in zip(outputs, (result, from_rows(result.summary)), strict=True):
        if path:
            write_csv(path, table)
    return result


def _measure_file(chosen: Chosen, executor: Executor, file: SeriesFile) -> list[PlacedTable]:
    return map_members(partial(_measure_volume, chosen, executor), _members(file))


def _members(file: SeriesFile, is_quiet: bool = False) -> list[Member]:
    """Return a file's volume or its frames. Objects that name no time axis follow that of their image.

    They then have its shape, as a 2D time-lapse's labels in a plain stack do, or are one volume for all its frames.
    """
    members, image = file.members(is_quiet), file.partners["--image"]
    if image.source is None or members[0].time or getattr(members[0].source, "frame", None) is not None:
        return members
    partners = {"objects": Partner(file.source, file.axes, may_be_shared=True), "--mask": file.partners["--mask"]}
    led = replace(file, source=image.source, axes=image.axes, partners=partners).members(is_quiet=True)
    if led[0].time and not is_quiet:
        log.info("The --image is a time-lapse, so each frame is measured. If it is none, say so with --image-axes.")
    return [
        replace(each, source=each.partners["objects"], partners=each.partners | {"--image": each.source})
        for each in led
    ]


def _open_objects(member: Member, chosen: Chosen) -> tuple[Volume, Volume | None]:
    """Open the objects and their image. Objects with no voxel size take that of an image of their shape."""
    volume = within(open_volume(member.source, chosen.axes, chosen.voxel_size), chosen.roi)
    if (image := member.partners["--image"]) is None:
        if chosen.channels or chosen.offset or chosen.image_axes:
            raise InputError("--channels, --offset and --image-axes describe the --image, but there is none.")
        return volume, None
    opened = open_volume(image, chosen.image_axes, channels=chosen.channels)
    if chosen.offset:
        if not opened.box.contains(box := volume.box.shift(chosen.offset)):
            raise InputError(f"{volume.name} would lie at {box}, outside {opened.name}. Check --offset.")
        opened = opened.crop(box)
    if not Space.of(volume).is_metric and volume.box == opened.box and any(opened.geometry.spacing):
        volume = replace(volume, geometry=opened.geometry)
    return volume, opened


def _image_on(image: Volume, objects: Volume, is_placed: bool) -> Volume:
    """Return the image on the voxels of the objects."""
    if is_placed:
        return image
    grid, region = Grid.of(objects), computed_region(objects)
    remedy = "If the objects were cut out of the image, say where with --offset Z,Y,X."
    placement = locate(image, grid, remedy=remedy)
    if not (covered := placement.covered(image, grid.box)).contains(region):
        raise InputError(f"{image.name} covers only {covered} of {objects.name}. Measure that part, with --roi.")
    return aligned(image, placement, grid.box, grid, discrete=False)


def _labels(volume: Volume, task: str | None) -> tuple[Volume, str | None]:
    """Read a volume as one channel of whole numbers, and tell whether they are "classes" or "instances", if known."""
    content = recorded_content(volume)
    if content in ("channels", "values"):
        remedy = "Make objects of it with `znn segment`." if content == "channels" else "It can be the --image."
        raise InputError(f"{volume.name} holds {volume.attributes['task']}, not objects or classes. {remedy}")
    if content == "probabilities" or (content is None and _holds_probabilities(volume)):
        if task == "instances":
            raise InputError(f"{volume.name} holds probabilities. Make objects of them with `znn segment`.")
        log.info(f"{volume.name} holds probabilities, so each voxel counts for its likeliest class.")
        return winning_classes(volume), "classes"
    return as_ids(volume), task or content


def _holds_probabilities(volume: Volume) -> bool:
    """Tell whether another program's result holds class probabilities, and not labels as numbers or as colours."""
    if volume.shape[0] == 1:
        return volume.dtype.kind == "f" and any(value % 1 > 0 for value in distinct(volume, FEW))
    is_classes = _may_be_shares(volume) and sums_to_one(volume)
    if not (is_classes or is_coloured(volume)):
        raise InputError(
            f"The {volume.shape[0]} channels of {volume.name} do not sum to 1, so they are no classes. If they are "
            "affinities, make objects of them with `znn segment`. If they are an image, give it as --image. If they "
            "are sections or frames, say so with --axes."
        )
    return is_classes


def _may_be_shares(volume: Volume) -> bool:
    """Tell, from a sample, whether the values could be probabilities: up to 1, or up to 255 as bytes."""
    return volume.dtype == np.uint8 or all(
        -0.01 < each.min() <= each.max() < 1.01 or is_mask(set(np.unique(each))) for each in sample_blocks(volume)
    )


def _measure_volume(chosen: Chosen, executor: Executor, member: Member) -> PlacedTable:
    """Return the table of one volume with its place in the series, and save its meshes."""
    (volume, intensities), mask = _open_objects(member, chosen), member.partners["--mask"]
    intensities = intensities and _image_on(intensities, volume, is_placed=bool(chosen.offset))
    region, space = computed_region(volume), Space.of(volume)
    if not space.is_metric:
        log.info(f"{volume.name} has no voxel size, so it is measured in voxels. For µm, give --voxel-size.")
    if chosen.meshes and len(space.axes) < 3:
        raise InputError(f"{volume.name} is a single section, which has no meshes. Leave out --meshes.")
    mask = recorded_mask(volume, is_needed=False) if mask is None else mask
    known = both(volume.unmasked, None if mask is None else open_mask(mask, volume.box, volume.geometry))
    ids, content = _labels(filled(volume), chosen.task)
    labelled = LabelledRegion(ids, region, known, intensities, is_classes=content == "classes")
    sums, measured = sum_objects(labelled, space.stencil, executor)
    if content is None and _may_be_mask(sums) and (parts := as_objects(binary := without_strays(ids))) is not binary:
        # Its parts are kept in a temporary folder, which workers on other machines cannot read.
        parted = replace(labelled, ids=parts)
        found, _ = sum_objects(parted, space.stencil, Executor(chosen.threads, chosen.memory))
        if len(found.ids) > 1 or 255 in sums.ids:  # A lone object keeps its id.
            labelled, sums = parted, found
    elif content is None:
        _question_objects(volume.name, sums, region)
    if chosen.meshes:
        name = member.file + ("" if member.frame is None else f"_t{member.frame}")
        _write_meshes(Path(chosen.meshes), name, labelled, sums, space, chosen)

    table = size_columns(sums, space, measured)
    if not labelled.is_classes:
        table = {"id": sums.ids.astype(np.uint64)} | table | shape_columns(sums, space, region)
    if intensities:
        channels = chosen.channels or range(intensities.shape[0])
        table |= intensity_columns(sums, [f"_c{channel}" if len(channels) > 1 else "" for channel in channels])
    return member.place, _with_classes(table, sums.ids, recorded_classes(ids) or []) if labelled.is_classes else table


def _may_be_mask(sums: ObjectSums) -> bool:
    """Tell whether all voxels above 0 have one value, or nearly all are 255."""
    return len(sums.ids) == 1 or sums.count[sums.ids == 255].sum() > 0.9 * sums.count.sum()


def _question_objects(name: str, sums: ObjectSums, region: Box) -> None:
    """Say so if the values that were measured as objects may be classes, or the shades of an image."""
    spans = (sums.high - sums.low + 1)[:, :3].prod(axis=1)
    if 1 < len(spans) < FEW:
        log.info(f"Each value of {name} but 0 is taken for one object. If they are classes, give --task classes.")
    elif len(spans) >= FEW and np.median(spans) > region.size / 2:
        log.warning(f"Each value of {name} is taken for one object, but they are scattered as an image's are.")
    elif len(spans) >= FEW and np.median(sums.count) <= 2:
        log.warning(
            f"Most objects of {name} have only one or two voxels. Labels get such false values if they are saved as "
            "JPEG, or resized with interpolation."
        )


def _with_classes(table: Table, found: np.ndarray, expected: list[int]) -> Table:
    """Return a table with the class of each row, and a row of no voxels for each `expected` class that is absent."""
    absent = np.setdiff1d(np.array(expected, np.int64), found.astype(np.int64))
    sizes = {name: np.zeros(len(absent), each.dtype) for name, each in table.items() if "intensity" not in name}
    table = joined([{"class": found.astype(np.int64), **table}, {"class": absent, **sizes}])
    return {name: column[np.argsort(table["class"])] for name, column in table.items()}


def _write_meshes(
    folder: Path, name: str, labelled: LabelledRegion, sums: ObjectSums, space: Space, chosen: Chosen
) -> None:
    """Save a mesh for each chosen id, or for all but 0. Those of one volume among many have its `name` in theirs."""
    rows = {value: row for row, value in enumerate(sums.ids.tolist())}
    if absent := [value for value in chosen.mesh_ids or () if value not in rows]:
        log.warning(f"{labelled.ids.name} has no {listed(absent)}, so there is no mesh of that.")
    prefix = re.sub(r"[/\\:]+", "_", name).lstrip("._") + "_" * bool(name)
    paths = {value: folder / f"{prefix}{value}.obj" for value in chosen.mesh_ids or filter(None, rows) if value in rows}
    for path in paths.values():
        check_output(path, ".obj", chosen.overwrite)
    for value, path in paths.items():
        bounds = Box(triple(sums.low[rows[value], :3]), triple(sums.high[rows[value], :3] + 1))
        write_mesh(path, labelled, value, bounds, space)
    log.info(f"Saved {len(paths):,} meshes in {folder}.")
