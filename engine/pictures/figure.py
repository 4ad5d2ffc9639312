"""Sets planes out as a figure, with titles, a scale bar and legends. `znn show` and the report both draw with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from math import ceil, floor, log10
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .colours import Key, Paint, rgb
from .cuts import Cut

UNKNOWN = rgb("#787887")  # The colour of the hatching over voxels that have no label or no result.
_INK = "#1a1a1a"
_UNITS = (("mm", 1e6), ("µm", 1e3), ("nm", 1))


@dataclass(frozen=True)
class Column:
    """The pictures of one volume, one for each cut, under a title and above a legend."""

    title: str
    panels: Sequence[Image.Image]
    legend: Sequence[Key] = field(default_factory=list)


def panel(
    cut: Cut, image: Paint, over: Paint | None = None, known: np.ndarray | None = None, em: int = 14
) -> Image.Image:
    """Draw a plane of an image with the paint `over` it, and hatch what is not `known`.

    `em` is the height of the figure's letters in pixels, which the width of lines follows.
    """
    colours, line = image.colours, max(round(em / 18), 1)
    if over is not None:
        opacity = over.opacity if known is None else over.opacity * known
        colours = colours + (over.colours - colours) * opacity[..., None].astype(np.float32)
    pixels = np.array(Image.fromarray(_bytes(colours)).resize(cut.size, Image.Resampling.BOX))
    rows, columns = (
        ((np.arange(n) + 0.5) * m / n).astype(int) for n, m in zip(pixels.shape, colours.shape[:2], strict=False)
    )
    if over is not None and over.regions is not None:
        y, x = np.nonzero(_edges(over.regions[rows][:, columns], line) & (opacity > 0)[rows][:, columns])
        pixels[y, x] = _bytes(over.colours[rows[y], columns[x]])
    if known is not None and not known.all():
        stripes = np.add.outer(np.arange(len(rows)), np.arange(len(columns))) % (8 * line) < 2 * line
        pixels[stripes & ~known[rows][:, columns]] = _bytes(UNKNOWN)
    return Image.fromarray(pixels)


def figure(
    columns: Sequence[Column], cuts: Sequence[Cut], nanometres: float | None, em: int, caption: str = ""
) -> Image.Image:
    """Set the columns side by side. The cuts are three orthogonal planes, or any number of sections.

    `nanometres` is the length of a voxel along x, if known, and `em` the height of the letters in pixels.
    """
    is_orthogonal, gap, row = cuts[-1].axis > 0, em // 2, 3 * em // 2
    has_names = len(cuts) > 1 or cuts[0].box.start[0] > 0
    names = [f"{'zyx'[cut.axis]} = {cut.box.start[cut.axis]}" * has_names for cut in cuts]
    boxes = _plane_boxes(cuts, names, 1 if len(columns) > 1 else sheet_columns(len(cuts)), em)
    widest = max([10 * em, *(_key_width(key, em) for column in columns for key in column.legend)])
    right, bottom = max(widest, *(box[2] for box in boxes)), max(box[3] for box in boxes)

    # The scale bar and the legends go in the corner that orthogonal planes leave free, or else below the planes.
    corners = [(boxes[2][0] + gap, boxes[1][1])] if is_orthogonal else []
    for x, y in [*corners, (0, bottom + gap)]:
        legends = [_flowed(column.legend, right - x, em) for column in columns]
        end = y + row + max((down + row for legend in legends for _, down in legend), default=0)
        if right - x >= max(widest, scale_bar(cuts[0], nanometres)[0] + 6 * em) and end <= bottom:
            break
    top, stride = gap + 7 * em // 4 * any(column.title for column in columns), right + row
    lines, end = _wrapped(caption, stride * len(columns) - 2 * em, em), top + max(end, bottom)

    picture = Image.new("RGB", (stride * len(columns) - gap, end + row * len(lines) + gap), "white")
    draw = ImageDraw.Draw(picture)
    for number, (column, legend) in enumerate(zip(columns, legends, strict=True)):
        left = gap + number * stride
        draw.text((left, gap), column.title, _INK, _font(em, "-Bold"))
        for (across, down, *_), name, each in zip(boxes, names, column.panels, strict=True):
            picture.paste(each, (left + across, top + down))
            draw.text((left + across, top + down - 2 * em // 5), name, _INK, _font(em), "ls")
        if is_orthogonal:
            _mark_planes(draw, cuts, (left, top + boxes[0][1]), em)
        for (across, down), key in zip(legend, column.legend, strict=True):
            _draw_key(picture, key, left + x + across, top + y + row + down, em)
    _draw_scale_bar(draw, cuts[0], nanometres, (gap + x, top + y + gap), em)
    for number, line in enumerate(lines):
        draw.text((gap, end + row * number + gap // 2), line, "#555555", _font(em))
    return picture


def _plane_boxes(cuts: Sequence[Cut], names: Sequence[str], across: int, em: int) -> list[tuple[int, int, int, int]]:
    """Return the left, top, right and bottom of each plane in a column. Sections are set in rows of `across`."""
    above = 3 * em // 2 * any(names)
    width, height = max(cuts[0].size[0], *(_width(name, em) for name in names)) + em // 2, cuts[0].size[1] + em // 4
    cells = [(0, 0), (1, 0), (0, 1)] if cuts[-1].axis else [divmod(number, across) for number in range(len(cuts))]
    corners = [(column * width, row * (height + above) + above) for row, column in cells]
    return [
        (x, y, x + max(cut.size[0], _width(name, em)), y + cut.size[1])
        for (x, y), cut, name in zip(corners, cuts, names, strict=True)
    ]


def sheet_columns(sections: int) -> int:
    """Return the number of sections in each row of a sheet."""
    return sections if sections < 4 else ceil(sections**0.5)


def unknown_key(label: str) -> Key:
    """Return the legend's entry for hatched voxels."""
    return Key(f"hatched: {label}", np.concatenate([UNKNOWN, rgb("white")] * 3)[:5])


def _mark_planes(draw: ImageDraw.ImageDraw, cuts: Sequence[Cut], corner: tuple[int, int], em: int) -> None:
    """Put a tick on each edge of the section where another plane crosses it."""
    (left, top), (width, height), length = corner, cuts[0].size, em // 3
    y, x = (start + cuts[0].pixel(axis, cuts[axis].box.start[axis] + 0.5) for axis, start in ((1, top), (2, left)))
    for tick in (left - length, y, left - 1, y), (left + width, y, left + width + length - 1, y):
        draw.line(tick, _INK, max(em // 10, 1))
    for tick in (x, top - length, x, top - 1), (x, top + height, x, top + height + length - 1):
        draw.line(tick, _INK, max(em // 10, 1))


def scale_bar(cut: Cut, nanometres: float | None) -> tuple[int, str]:
    """Choose a round length of at most a third of a section's width. Returns its pixels and its label."""
    most = max(cut.box.shape[2] / 3, 1) * (nanometres or 1)
    power = 10.0 ** floor(log10(most))
    length = max(step * power for step in (1, 2, 5) if step == 1 or step * power <= most)
    unit, size = next((each for each in _UNITS if length >= each[1]), _UNITS[-1])
    label = f"{length / size:g} {unit}" if nanometres else f"{length:g} voxel{'s' * (length > 1)}"
    return round(length / (nanometres or 1) * cut.scale[2]), label


def _draw_scale_bar(
    draw: ImageDraw.ImageDraw, cut: Cut, nanometres: float | None, at: tuple[int, int], em: int
) -> None:
    (length, label), (x, y) = scale_bar(cut, nanometres), at
    draw.rectangle((x, y - em // 7, x + max(length, 1) - 1, y + em // 7), "black")
    draw.text((x + length + em // 2, y), label, _INK, _font(em), "lm")


def _flowed(keys: Sequence[Key], width: int, em: int) -> list[tuple[int, int]]:
    """Return the x and y of each key, in rows of this width."""
    places, x, y = [], 0, 0
    for key in keys:
        if x and x + _key_width(key, em) > width:
            x, y = 0, y + 3 * em // 2
        places.append((x, y))
        x += _key_width(key, em) + em
    return places


def _wrapped(text: str, width: int, em: int) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and _width(f"{lines[-1]} {word}", em) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _key_parts(key: Key, em: int) -> tuple[str, int, str]:
    """Return the text before a key's patch, the patch's width, and the text after it."""
    if key.ends is None:
        return "", em, f" {key.label}"
    low, high = (f"{end:,.0f}" if abs(end) >= 100 else f"{end:.3g}" for end in key.ends)
    return f"{key.label}:  {low} ", 5 * em, f" {high}"


def _key_width(key: Key, em: int) -> int:
    before, patch, after = _key_parts(key, em)
    return _width(before, em) + patch + _width(after, em)


def _draw_key(picture: Image.Image, key: Key, x: int, y: int, em: int) -> None:
    (before, patch, after), draw = _key_parts(key, em), ImageDraw.Draw(picture)
    left, blend = x + _width(before, em), Image.Resampling.BILINEAR if key.ends else Image.Resampling.NEAREST
    colours = np.linspace(key.colours[0], key.colours[1], 64) if key.ends and len(key.colours) == 2 else key.colours
    picture.paste(Image.fromarray(_bytes(colours[None])).resize((patch, em), blend), (left, y))
    draw.rectangle((left, y, left + patch - 1, y + em - 1), outline="#555555", width=max(em // 20, 1))
    for text, start in (before, x), (after, left + patch):
        draw.text((start, y + em // 2), text, _INK, _font(em), "lm")


def _edges(regions: np.ndarray, width: int) -> np.ndarray:
    """Tell which pixels lie within `width` of another region."""
    edges = np.zeros(regions.shape, bool)
    for marks, values in (edges, regions), (edges.T, regions.T):
        for step in range(1, width + 1):
            differs = values[step:] != values[:-step]
            marks[step:] |= differs
            marks[:-step] |= differs
    return edges


def _bytes(colours: np.ndarray) -> np.ndarray:
    return np.rint(colours * 255).astype(np.uint8)


def _width(text: str, em: int) -> int:
    return ceil(_font(em).getlength(text))


@cache
def _font(em: int, weight: str = "") -> ImageFont.FreeTypeFont:
    """Load the font that comes with matplotlib, without the time that importing that takes. Pillow's own has no µ."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / f"mpl-data/fonts/ttf/DejaVuSans{weight}.ttf", em)


def side_by_side(figures: Sequence[Image.Image]) -> Image.Image:
    """Set whole figures in a row, on white."""
    if len(figures) == 1:
        return figures[0]
    row = Image.new("RGB", (sum(each.width for each in figures), max(each.height for each in figures)), "white")
    for number, each in enumerate(figures):
        row.paste(each, (sum(before.width for before in figures[:number]), 0))
    return row
