"""`show`: a picture of an image, with a result and its mistakes laid over it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
from PIL import Image, PngImagePlugin

from ...datasets.box import Box, Triple, triple
from ...datasets.frames import FRAME
from ...datasets.labels import Labels, is_coloured
from ...datasets.placement import Grid, aligned, locate
from ...datasets.placement.grid import Placement
from ...datasets.placement.masks import both, placed_mask
from ...datasets.points.tables import are_points, is_point_table
from ...datasets.predictions import computed_region, recorded_mask
from ...datasets.selection import open_mask, region_of
from ...datasets.series import Member, Partner, SeriesFile, series_files, spread
from ...datasets.stores.url import refuse_url
from ...datasets.volume import Volume, open_volume
from ..base.files import drafting
from ..base.options import Chosen, checked
from ..base.progress import advance, log
from ..base.shared_options import PathName, VolumeLike
from ..errors import InputError
from ..pictures.canvas import Canvas, CutVoxels
from ..pictures.colours import image_colours
from ..pictures.cuts import Cut, Placed, affordable_window, orthogonal_cuts, section_cuts
from ..pictures.figure import figure, sheet_columns, side_by_side
from .layers import result_columns
from .options import ShowOptions
from .results import check_output

_SOFTWARE = "znn show"  # A picture that says it is from this may be replaced.
_DPI = 300
_LARGEST = 8000  # The most pixels that may be asked for.
_MOST_SECTIONS = 100
_MOST_SHOWN = 3  # Of many frames or files.
_CAPTIONS = {"file": "{}", "frame": "Frame {}", "time_s": "{:g} s"}


@checked
def show(
    image: VolumeLike, result: VolumeLike | None = None, out: PathName | None = None, **options: Unpack[ShowOptions]
) -> Image.Image:
    """Draw sections of an image, with a result over them. Each is an address, an array or an open volume.

    The keywords are the flags of `znn show`. Returns the picture, and saves it as a PNG file if `out` is given.
    Of a time-lapse or of many files, the first, the middle and the last stand side by side. With `*` in the
    name of `out`, each gets a file of its own instead, and the last is returned.
    """
    chosen = Chosen(ShowOptions, options)
    _check(chosen, result is not None)
    partners = {
        "result": Partner(result, chosen.result_axes),
        "--truth": Partner(chosen.truth, chosen.truth_axes),
        "--mask": Partner(chosen.mask, may_be_shared=True),
    }
    files = series_files(image, partners, chosen.axes)
    if out and "*" in Path(out).name:
        return _save_each(files, out, chosen)
    path = _checked_path(out, chosen) if out else None
    members = [member for file in spread(files, _MOST_SHOWN) for member in file.members()]
    if max(len(files), len(members)) > _MOST_SHOWN:
        log.info(
            f"Showing the first, the middle and the last. For another, name its file, or its frame as in FILE{FRAME}0. "
            "For a picture of each, put * in the name of --out."
        )
    members = spread(members, _MOST_SHOWN)
    pixels = chosen.pixels // (2 if members[1:] else 1)
    picture = side_by_side([_picture(member, Chosen(given=vars(chosen) | {"pixels": pixels})) for member in members])
    if path:
        _save(picture, path)
    return picture


def _save_each(files: Sequence[SeriesFile], out: PathName, chosen: Chosen) -> Image.Image:
    """Save a picture of each file or frame, with its name or number in place of `*`. Returns the last."""
    refuse_url(out)
    pattern = Path(out)
    for done, file in enumerate(files, 1):
        for member in file.members():
            frame = f"{member.frame:0{len(str(member.time.frames - 1))}}" if member.time else ""
            name = "_".join(filter(None, [file.text, frame])) or "0"
            path = _checked_path(pattern.with_name(pattern.name.replace("*", name)), chosen)
            _save(picture := _picture(member, chosen), path)
        advance("Pictures", done, len(files))
    return picture


def _checked_path(out: PathName, chosen: Chosen) -> Path:
    return check_output(out, ".png", chosen.overwrite or _is_own(Path(out)))


def _save(picture: Image.Image, path: Path) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", _SOFTWARE)
    with drafting(path.resolve()) as draft:
        picture.save(draft, "png", pnginfo=notes, dpi=(_DPI, _DPI), compress_level=3)


def _picture(member: Member, chosen: Chosen) -> Image.Image:
    """Draw one volume. If it is one of many, the caption says which."""
    result, true, mask = member.partners.values()
    volume = open_volume(member.source, chosen.axes, chosen.voxel_size, chosen.channels)
    if points := _points(result, true, chosen):
        result = true = None
    found = None if result is None else open_volume(result, chosen.result_axes, channels=chosen.result_channels)
    if found and chosen.classes:
        found = replace(found, attributes={**found.attributes, "classes": list(chosen.classes)})
    true = None if true is None else open_volume(true, chosen.truth_axes, expected_channels=1)
    grid = Grid.of(volume)
    placed = found and _placed(found, grid, chosen.offset, "--offset", recorded_mask(found, is_needed=False))
    truth = _placed(true, grid, chosen.truth_offset, "--truth-offset", mask, chosen.ignore) if true else None
    sized = [each for each in (volume, found) if each and each.box == volume.box and all(each.geometry.spacing[1:])]
    geometry = (sized[0] if sized else volume).geometry
    sides = geometry.sides if geometry.spacing[0] else geometry.sides[[2, 1, 2]]

    cuts, caption = _cuts(volume, [each for each in (placed, truth) if each], sides, chosen)
    planes = CutVoxels.read(Placed(Labels(volume, volume.unmasked)), cuts)
    is_rgb = volume.shape[0] == 3 and is_coloured(volume) and volume.axes.endswith("c")
    colouring = image_colours(planes.sample, chosen.contrast, is_rgb, bool(found or points), chosen.channels)
    em = max(chosen.pixels // 50, 9)
    canvas = Canvas(cuts, planes, colouring, em)
    if points:
        from .counting import point_columns  # Other pictures need none of its libraries.

        columns = point_columns(canvas, cuts, volume, points[0], points[1], chosen.opacity)
    else:
        columns = result_columns(canvas, cuts, placed, truth, chosen) if placed else [canvas.bare("")]
    nanometres = geometry.spacing[2] if geometry.has_unit else None
    place = (_CAPTIONS[name].format(cell) for name, cell in member.place.items())
    return figure(columns, cuts, nanometres, em, ", ".join(filter(None, [*place, caption])))


def _points(result: VolumeLike | None, truth: VolumeLike | None, chosen: Chosen) -> tuple[VolumeLike | None, ...]:
    """Return the result and the truth if they are points, and else nothing."""
    if not (are_points(result) or is_point_table(truth)):
        return ()
    if not are_points(result) or not (truth is None or are_points(truth)):
        raise InputError("Points are compared only with points. `znn segment` and `znn measure` make tables of them.")
    for name in ("mask", "ignore", "task", "classes", "offset", "truth_offset"):
        if np.size(value := getattr(chosen, name)) and value is not None:
            raise InputError(f"--{name.replace('_', '-')} does not apply to points. Leave it out.")
    return result, truth


def _check(chosen: Chosen, has_result: bool) -> None:
    """Refuse options that are out of range, or that would have no effect."""
    needs = dict.fromkeys(
        ("truth", "task", "classes", "offset", "result_axes", "result_channels"), ("a RESULT", has_result)
    )
    needs |= dict.fromkeys(("mask", "ignore", "truth_offset", "truth_axes"), ("--truth", chosen.truth is not None))
    for name, (needed, is_there) in needs.items():
        value = getattr(chosen, name)
        if not is_there and value is not None and not (name == "ignore" and not value):
            raise InputError(f"--{name.replace('_', '-')} has no effect without {needed}. Give that, or leave it out.")
    if chosen.contrast and not (
        len(chosen.contrast) == 2 and -np.inf < chosen.contrast[0] < chosen.contrast[1] < np.inf
    ):
        raise InputError("--contrast takes the value of black and then a higher one of white, such as 100,4000.")
    if chosen.pixels > _LARGEST or (chosen.sheet or 0) > _MOST_SECTIONS:
        raise InputError(f"--pixels takes at most {_LARGEST}, and --sheet at most {_MOST_SECTIONS}.")


def _is_own(path: Path) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as picture:
        return picture.info.get("Software") == _SOFTWARE
    return False


def _placed(
    volume: Volume,
    grid: Grid,
    offset: Triple | None,
    option: str,
    mask: VolumeLike | None,
    ignored: Sequence[float] = (),
) -> Placed:
    """Lay the computed part of a volume, and its mask, on the voxels of the image. `option` is the offset's flag."""
    placement = locate(volume, grid, offset, remedy=f"Say where it starts in the image with {option} Z,Y,X.")
    region = computed_region(volume)
    box = Placement.upright(region.start).within(placement).covered(volume.crop(region), grid.box)
    if not box.size:
        raise InputError(f"{volume.name} was computed only at {region}, which is outside {grid.name}.")
    known = both(volume.unmasked, None if mask is None else open_mask(mask, volume.box, volume.geometry))
    on_grid = aligned(replace(volume, unmasked=None), placement, box, grid)
    on_grid = replace(on_grid, by_section=volume.by_section)
    return Placed(Labels(on_grid, known and placed_mask(known, placement, box, grid), tuple(ignored)), box.start)


def _cuts(image: Volume, layers: Sequence[Placed], sides: np.ndarray, chosen: Chosen) -> tuple[list[Cut], str]:
    """Choose the planes, through the middle of what all layers cover. The text says which part is shown, if not all."""
    whole = common = region_of(chosen.roi, image.box)
    for layer in layers:
        if not (common := common.intersect(layer.box)).size:
            raise InputError(f"{layer.volume.name} lies at {layer.box}, away from the result or from --roi.")
    centre = chosen.at or triple(np.add(common.start, common.stop) // 2)
    if not whole.contains(Box.of((1, 1, 1), centre)):
        raise InputError(f"--at must lie within {whole}. It is Z,Y,X in voxels, counted from 0.")
    window = whole
    if chosen.roi is None:
        if layers and not chosen.at:  # A small result is shown with some of its surroundings, and not lost in them.
            window = common.grow(np.maximum(common.shape, 64)).intersect(whole)
        if chosen.sheet:
            window = Box.spanning([common.ranges[0], *window.ranges[1:]])
        window = affordable_window(window, centre, sides, [image, *(each.volume for each in layers)], chosen.sheet)
        if window.shape[1:] != whole.shape[1:] or (window != whole and not chosen.sheet):
            log.info(f"Showing {window} of {image.name}. Choose another part with --at or --roi.")
    pixels = chosen.pixels // (1 if chosen.truth is None else 2)
    if chosen.sheet:
        across = sheet_columns(min(chosen.sheet, window.shape[0])) if chosen.truth is None else 1
        cuts = section_cuts(window, chosen.sheet, sides, pixels // across)
    else:
        cuts = orthogonal_cuts(window, centre, sides, pixels)
    is_whole = window == image.box or (chosen.sheet and window.shape[1:] == image.box.shape[1:])
    return cuts, "" if is_whole else f"Voxels {window}"
