"""How each kind of volume is coloured over its image, and the legend that says so."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import ImageColor


def rgb(*names: str) -> np.ndarray:
    """Return a row of red, green and blue, from 0 to 1, for each colour such as "#ff8000"."""
    return np.array([ImageColor.getrgb(name) for name in names], np.float32) / 255


# The first seven are after Okabe and Ito, and stay distinct with colour blindness.
_DISTINCT = rgb("#ff9f00", "#38b0ff", "#00c08b", "#f060b8", "#f0e442", "#1f5fe0", "#e8500a", "#9b6bff", "#8fe8e0")
_CHANNELS = rgb("#ff00ff", "#00ff00", "#0080ff", "#ffb000", "#00ffff", "#ff3000")
_AXES = rgb("#6a5cff", "#ffb000", "#ff2090")  # For z, y and x. No mixture of them is grey.
_GREY = rgb("#808080")
_FILL = 0.35  # The opacity within an outline.
_WASH = 0.55  # That of a probability of 1.
_LINE = 0.7  # That of an affinity of 0.
_HOT = 0.9  # That of a heat map's peak.
_MOST_LISTED = 24  # Classes in a legend.


@dataclass(frozen=True)
class Paint:
    """What is laid over one plane of an image."""

    colours: np.ndarray  # Row, column and RGB from 0 to 1, or one colour for all.
    opacity: np.ndarray  # By row and column.
    regions: np.ndarray | None = None  # Whole numbers. Each region that is not clear is outlined in its colour.


@dataclass(frozen=True)
class Key:
    """An entry of a legend: a patch with one or several colours, or with `ends`, a colour bar between two values."""

    label: str
    colours: np.ndarray
    ends: tuple[float, float] | None = None


@dataclass(frozen=True)
class Colouring:
    """A function from a plane's values, by channel, row and column, to its paint, with the legend that explains it."""

    paint: Callable[[np.ndarray], Paint]
    legend: Sequence[Key] = field(default_factory=list)


@dataclass(frozen=True)
class Meaning:
    """What is known of the channels that are to be coloured."""

    sample: np.ndarray  # Some of their values, by channel and voxel.
    classes: Sequence[int] | None = None
    offsets: Sequence[Sequence[int]] | None = None


@dataclass(frozen=True)
class Style:
    """How a task's predictions and targets are coloured."""

    colouring: Callable[[Meaning], Colouring]


def value_range(values: np.ndarray) -> tuple[float, float]:
    """Return the values to draw as black and as white. They leave out the outliers, unless nothing else varies."""
    values = values[np.isfinite(values)].astype(float)
    for share in (0.2, 0) if values.size else ():
        low, high = np.percentile(values, [share, 100 - share]).tolist()
        if high > low:
            return low, high
    return (min(values[0], 0), max(values[0], 0) or 1) if values.size else (0, 1)


def image_colours(
    sample: np.ndarray, contrast: Sequence[float] | None, is_rgb: bool, is_grey: bool, numbers: Sequence[int] = ()
) -> Colouring:
    """Draw an image: a photograph that `is_rgb` as it is, and other channels in a colour each, unless it `is_grey`.

    `contrast` holds the values of black and white. By default, each channel gets its own from the `sample`.
    `numbers` are those of the channels in their file, if they were selected.
    """
    sample = sample[: 3 if is_rgb else len(_CHANNELS)]
    ranges = np.array([contrast or ((0, 255) if is_rgb else value_range(channel)) for channel in sample], float)
    is_plain = len(sample) == 1 or is_grey
    tints = (
        np.eye(3) if is_rgb else np.full((len(sample), 3), 1 / len(sample)) if is_plain else _CHANNELS[: len(sample)]
    )

    def paint(planes: np.ndarray) -> Paint:
        shades = [_scaled(plane, *ends) for plane, ends in zip(planes, ranges, strict=False)]
        return Paint((np.stack(shades, -1) @ tints.astype(np.float32)).clip(0, 1), np.ones(planes.shape[1:]))

    keys = [Key(f"channel {n}", tint[None]) for n, tint in zip(numbers or range(len(tints)), tints, strict=False)]
    return Colouring(paint, [] if is_rgb or is_plain else keys)


def object_colours() -> Colouring:
    """Outline and tint each id above 0 in a colour of its own."""
    key = Key("objects, each in its own colour", _DISTINCT[:4])
    return Colouring(lambda ids: Paint(_id_colours(ids[0]), _FILL * (ids[0] > 0), ids[0]), [key])


def label_colours(classes: Sequence[int], noun: str = "class") -> Colouring:
    """Outline and tint each of the `classes` but the lowest, which is taken for the background."""
    values, colours = np.array(sorted(classes)), _class_colours(len(classes))

    def paint(labels: np.ndarray) -> Paint:
        index = np.searchsorted(values, labels[0]).clip(0, len(values) - 1)
        return Paint(colours[index], _FILL * (index > 0), index)

    return Colouring(paint, _class_keys(sorted(classes), noun))


def class_colours(meaning: Meaning, among: Sequence[int] = ()) -> Colouring:
    """Colour class probabilities: the surer the likeliest class, the stronger its colour. The lowest stays clear.

    The colours are those that `label_colours` gives to these classes together with the ones that they are `among`.
    """
    classes = list(meaning.classes or range(max(len(meaning.sample), 2)))
    every, own = sorted({*classes, *among}), np.array(classes[-len(meaning.sample) :])  # One channel is the second's.
    order = np.argsort(own)[len(own) > 1 :]
    colours = _class_colours(len(every))[np.searchsorted(every, own[order]).clip(1)]
    keys = (
        [_ramp(f"probability of class {own[order[0]]}", colours[0])] if len(order) == 1 else _class_keys(every, "class")
    )

    def paint(planes: np.ndarray) -> Paint:
        probabilities = np.nan_to_num(planes[order]).clip(0, 1)
        return Paint(colours[probabilities.argmax(0)], _WASH * probabilities.max(0))

    return Colouring(paint, keys)


def heat_colours(meaning: Meaning) -> Colouring:
    """Colour a heat map of points, which is strongest at the centre of each object."""
    colour = _DISTINCT[0]
    key = Key("nearness to a point", _over_grey(Paint(colour, np.array([0, _HOT]))), (0, 1))
    return Colouring(lambda planes: Paint(colour, _HOT * np.nan_to_num(planes[0]).clip(0, 1)), [key])


def affinity_colours(meaning: Meaning) -> Colouring:
    """Colour the boundaries, where the affinity with a nearest neighbour is low, by the axis that they lie across."""
    offsets = np.abs(np.eye(3, dtype=int) if meaning.offsets is None else meaning.offsets)[: len(meaning.sample)]
    nearest = np.flatnonzero(offsets.sum(1) == offsets.sum(1).min())
    axes = offsets[nearest].argmax(1)
    colours = _AXES[axes]
    keys = [Key(f"low affinity along {'zyx'[axis]}", each[None]) for axis, each in zip(axes, colours, strict=True)]
    keys += [Key("along all", colours.mean(0, keepdims=True))] * (len(keys) > 1)
    return Colouring(lambda planes: _mixed(1 - planes[nearest], colours, 1 - planes[nearest].min(0), _LINE), keys)


def value_colours(meaning: Meaning) -> Colouring:
    """Draw the first channel of a restored image in grey, and in place of the image."""
    low, high = value_range(meaning.sample[0])
    key = Key("value", rgb("black", "white"), (low, high))
    return Colouring(image_colours(meaning.sample[:1], (low, high), is_rgb=False, is_grey=True).paint, [key])


def signed_colours(label: str, low: float, high: float) -> Colouring:
    """Draw the first channel in blue where it is negative, and in orange where positive, up to `low` and `high`."""
    colours = _DISTINCT[[1, 0]]

    def paint(planes: np.ndarray) -> Paint:
        strengths = np.stack([planes[0] / low, planes[0] / high]).clip(0, 1)
        return _mixed(strengths, colours, strengths.max(0))

    steps = np.linspace(low, high, 64)[None, None]
    return Colouring(paint, [Key(label, _over_grey(paint(steps))[0], (low, high))])


def category_colours(colours: np.ndarray, opacities: Sequence[float], labels: Sequence[str]) -> Colouring:
    """Tint categories from 1 upwards, which are a plane's first channel. Its second has the regions to outline."""
    table, strengths = np.concatenate([_GREY, colours]), np.array([0, *opacities])
    keys = [Key(label, colour[None]) for label, colour in zip(labels, colours, strict=True) if label]
    return Colouring(lambda planes: Paint(table[planes[0]], strengths[planes[0]], planes[1]), keys)


def _scaled(plane: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.nan_to_num((plane - np.float64(low)) / (high - low)).clip(0, 1).astype(np.float32)


def _mixed(weights: np.ndarray, colours: np.ndarray, strength: np.ndarray, most: float = _WASH) -> Paint:
    """Mix the channels' colours in proportion to their weights, with an opacity of `strength` times `most`."""
    weights = np.nan_to_num(weights).clip(0, 1).astype(np.float32)
    mixture = np.tensordot(weights / np.maximum(weights.sum(0), 1e-6), colours, (0, 0))
    return Paint(mixture, most * np.nan_to_num(strength).clip(0, 1))


def _over_grey(paint: Paint) -> np.ndarray:
    return _GREY + (paint.colours - _GREY) * paint.opacity[..., None]


def _ramp(label: str, colour: np.ndarray) -> Key:
    return Key(label, _over_grey(Paint(colour, np.array([0, _WASH]))), (0, 1))


def _class_colours(count: int) -> np.ndarray:
    return np.concatenate([_GREY, _DISTINCT, _id_colours(np.arange(count))])[:count]


def _class_keys(classes: Sequence[int], noun: str) -> list[Key]:
    colours = _class_colours(len(classes))
    if len(classes) > _MOST_LISTED:
        return [Key(f"{len(classes)} values, each in its own colour", colours[1:5])]
    keys = [Key(f"{noun} {value}", colour[None]) for value, colour in zip(classes[1:], colours[1:], strict=True)]
    return [Key(f"{noun} {classes[0]} (clear)", rgb("white")), *keys]


def _id_colours(ids: np.ndarray) -> np.ndarray:
    """Return a bright RGB colour for each id, and clearly different ones for nearby ids."""
    step = (ids.astype(np.uint64) % np.uint64(9973)).astype(np.float32)[..., None]
    hue = (np.abs((step * np.float32(0.381966) + np.array([0.1, 0.7667, 0.4333], np.float32)) % 1 * 6 - 3) - 1).clip(
        0, 1
    )
    return 1 - (1 - hue) * (0.95 - 0.4 * (step * np.float32(0.2929) % 1))
