"""What `show` lays over an image: a result, and with a truth, that and the mistakes.

What a volume holds is told from its attributes, or else from the planes that are drawn, so nothing more is read for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...datasets.box import Box
from ...datasets.labels import as_ids, is_coloured
from ...datasets.predictions import FEW, is_mask, is_shaded, likeliest, recorded, stream_block
from ...datasets.volume import Volume, open_volume
from ..base.options import Chosen
from ..base.progress import log
from ..errors import InputError
from ..metrics.contingency import ContingencyTable
from ..metrics.meaning import channel_classes, recorded_classes
from ..pictures import colours
from ..pictures.canvas import Canvas, CutVoxels
from ..pictures.colours import Colouring, Meaning
from ..pictures.cuts import Cut, Placed
from ..pictures.figure import Column
from ..pictures.mistakes import ObjectMistakes, voxel_categories, voxel_colouring
from ..tasks import find_task
from .results import Content, classes_of, recorded_content

JUDGED = 1 << 26  # Up to this many voxels, objects are judged whole. Beyond, they are judged near the planes.
_NEAR = 8  # The voxels on each side of a plane that are near it.
_STYLES = {
    "probabilities": colours.class_colours,
    "channels": colours.affinity_colours,
    "values": colours.value_colours,
}


def result_columns(
    canvas: Canvas, cuts: Sequence[Cut], result: Placed, truth: Placed | None, chosen: Chosen
) -> list[Column]:
    """Draw the result. With a truth, draw that before it, and the mistakes after."""
    found = CutVoxels.read(result, cuts)
    true = truth and CutVoxels.read(truth, cuts)
    if not (content := chosen.task or recorded_content(result.volume)):
        is_image = truth and true and _guess(truth.volume, true.sample)  # A truth that holds no labels.
        content = "values" if is_image else _guess(result.volume, found.sample)
    if content in ("instances", "classes", None):
        result, found = _as_ids(result, found, cuts)
    elif content != "values" and found.values[0].dtype.kind != "f":
        scale = np.float32(255 if "task" in result.volume.attributes or found.sample.max(initial=0) > 1 else 1)
        found = replace(found, values=[each / scale for each in found.values])
    if truth and true and content != "values":
        truth, true = _as_ids(truth, true, cuts)
        true = replace(
            true, known=[known & (each[0] >= 0) for each, known in zip(true.values, true.known, strict=True)]
        )

    def draw(title: str, planes: CutVoxels, colouring: Colouring) -> Column:
        unknown = "no result" if title in ("", "Result") else "unknown"
        return canvas.overlaid(title, planes, colouring, unknown, chosen.opacity)

    if not (truth and true):
        column = draw("", found, _colouring(content, result.volume, found))
        return [canvas.bare("Image"), replace(column, title="Result")] if content == "values" else [column]
    if content == "channels":
        raise InputError(
            f"{result.volume.name} holds no objects to compare with --truth. Make them with `znn segment`."
        )
    content = content or _classes_or_objects(result.volume.name, _values(found), _values(true))
    if content == "values":
        layers = _value_mistakes(found, true)
    elif content == "instances":
        layers = _object_mistakes(result, truth, found, true, cuts)
    else:
        layers = _class_mistakes(result.volume, content == "probabilities", found, true)
    return [draw(title, *layer) for title, layer in zip(("Truth", "Result", "Mistakes"), layers, strict=True)]


def _guess(result: Volume, sample: np.ndarray) -> Content | None:
    """Tell what another program's result holds from a c,n sample. None stands for labels: ids, or else classes."""
    is_bytes = sample.dtype == np.uint8
    shares = sample / 255 if is_bytes and sample.max(initial=0) > 1 else sample
    is_share = bool(((shares >= -1e-4) & (shares <= 1 + 1e-4) | np.isnan(shares)).all())
    if len(sample) > 1:
        if is_share and np.allclose(shares.sum(axis=0)[shares.any(axis=0)], 1, atol=0.02):
            return "probabilities"
        return None if is_coloured(result) else "channels" if is_share else "values"
    is_whole = sample.dtype.kind != "f" or not (sample % 1).any()
    if is_whole and not (len(np.unique(sample)) > FEW and _looks_shaded(sample)):
        return None
    return "probabilities" if is_share else "values"


def _looks_shaded(sample: np.ndarray) -> bool:
    """Tell whether many whole numbers are the shades of an image, which come as single voxels, and not ids."""
    if sample.dtype == np.uint8:
        return is_shaded(open_volume(sample), is_fine=True)
    return bool(np.mean(sample[0, 1:] != sample[0, :-1]) > 0.7)


def _as_ids(placed: Placed, planes: CutVoxels, cuts: Sequence[Cut]) -> tuple[Placed, CutVoxels]:
    """Return a volume and its planes as one channel of integers."""
    if (ids := as_ids(placed.volume)) is placed.volume:
        return placed, planes
    placed = replace(placed, labels=replace(placed.labels, volume=ids))
    return placed, CutVoxels.read(placed, cuts)


def _values(planes: CutVoxels) -> set[int]:
    return set(np.unique(planes.sample).tolist())


def _colouring(content: str | None, result: Volume, planes: CutVoxels) -> Colouring:
    """Choose the colours of a result that has no truth."""
    if content in _STYLES:
        task, classes = find_task(result.attributes.get("task")), None
        if content == "probabilities":
            classes = classes_of(result)
        style = task.picture.colouring if task and content == recorded_content(result) else _STYLES[content]
        return style(Meaning(planes.sample, classes, recorded(result, "offsets")))
    values = _values(planes)
    if content == "classes":
        return colours.label_colours(sorted(values | set(recorded_classes(result) or [0])))
    is_few = content is None and 0 < len(values - {0}) < FEW // 2 and 0 <= min(values) <= max(values) < 2**63
    return colours.label_colours(sorted(values | {0}), "label") if is_few else colours.object_colours()


def _classes_or_objects(name: str, found: set[int], true: set[int]) -> str:
    """Choose how to compare labels that record nothing, by the values that are seen in them and in their truth."""
    is_classes = (is_mask(found) and len(true) <= 2) or (found == true and len(true) < FEW)
    taken, other = ("classes", "instances") if is_classes else ("objects", "classes")
    log.info(f"{name} is compared with the truth as {taken}. If that is wrong, give --task {other}.")
    return "classes" if is_classes else "instances"


_Compared = list[tuple[CutVoxels, Colouring]]
"""The truth, the result and the mistakes, each with its colouring."""


def _combined(true: CutVoxels, found: CutVoxels, combine: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> CutVoxels:
    """Return a function of the first channels of a truth and a result, which is known where both are."""
    values = [combine(first[0], second[0]) for first, second in zip(true.values, found.values, strict=True)]
    return CutVoxels(values, list(map(np.logical_and, true.known, found.known)))


def _value_mistakes(found: CutVoxels, true: CutVoxels) -> _Compared:
    shared = colours.value_colours(Meaning(true.sample))
    errors = _combined(true, found, lambda truth, result: np.subtract(result, truth, dtype=float)[None])
    most = colours.value_range(np.abs(errors.sample))[1]
    return [(true, shared), (found, shared), (errors, colours.signed_colours("result − truth", -most, most))]


def _class_mistakes(result: Volume, is_probability: bool, found: CutVoxels, true: CutVoxels) -> _Compared:
    seen = _values(true)
    if is_probability:
        named = recorded_classes(result)
        classes = classes_of(result) if named else channel_classes(result, seen, None)
        winners = [np.take(classes, likeliest(each) if len(each) > 1 else each[0] > 0.5) for each in found.values]
    else:
        classes = sorted(_values(found) | set(recorded_classes(result) or [0]))
        winners = [each[0] for each in found.values]
    if is_mask(set(classes)) and is_mask(seen) and max(seen, default=0):  # One may be 0 and 1, and the other 0 and 255.
        classes, winners = [max(seen) * bool(each) for each in classes], [max(seen) * (each > 0) for each in winners]
    every = sorted({*classes, *seen})
    labelled = colours.label_colours(every)
    styled = colours.class_colours(Meaning(found.sample, classes), every) if is_probability else labelled
    labels = replace(found, values=[each[None] for each in winners])
    wrong = _combined(true, labels, partial(voxel_categories, background=every[0]))
    return [(true, labelled), (found if is_probability else labels, styled), (wrong, voxel_colouring(len(every)))]


def _object_mistakes(
    result: Placed, truth: Placed, found: CutVoxels, true: CutVoxels, cuts: Sequence[Cut]
) -> _Compared:
    """Judge the objects. A mask stands for its connected parts, but if it is too large for that, for its voxels."""
    common, objects = result.box.intersect(truth.box), colours.object_colours()
    is_whole = common.size <= JUDGED

    def may_be_mask(planes: CutVoxels) -> bool:  # `_as_objects` looks at the whole volume, and leaves ids as they are.
        return len(_values(planes) - {0}) <= 1 if is_whole else is_mask(_values(planes))

    if (may_be_mask(found) and recorded_content(result.volume) != "instances") or may_be_mask(true):
        if not is_whole:
            wrong = _combined(true, found, lambda truth, result: voxel_categories(truth > 0, result > 0, 0))
            return [(true, objects), (found, objects), (wrong, voxel_colouring(2))]
        result, truth = _as_objects(result, common), _as_objects(truth, common)
        found, true = CutVoxels.read(result, cuts), CutVoxels.read(truth, cuts)
    near = (cut.box.grow(np.eye(3, dtype=int)[cut.axis] * _NEAR).intersect(common) for cut in cuts)
    boxes = [block for box in ([common] if is_whole else near) if box.size for block in box.blocks(stream_block(box))]

    def count(box: Box) -> ContingencyTable:
        (true_ids, is_labelled), (found_ids, is_computed) = truth.read(box), result.read(box)
        return ContingencyTable.of(true_ids[0], found_ids[0], is_labelled & is_computed & (true_ids[0] >= 0))

    table = ContingencyTable.total(map(count, boxes or [Box.of((1, 1, 1), common.start)]))
    if not len(table.count):
        raise InputError(f"No voxel of {truth.volume.name} is left to compare. Check --mask, --ignore and --at.")
    if not is_whole:
        log.info(
            f"Objects are judged by their parts within {_NEAR} voxels of the planes. `znn eval` scores them whole."
        )
    mistakes = ObjectMistakes(table)
    true_ids, found_ids = zip(*map(mistakes.renumbered, true.values, found.values), strict=True)
    layers = [(replace(true, values=true_ids), objects), (replace(found, values=found_ids), objects)]
    return [*layers, (_combined(true, found, mistakes.categories), mistakes.colouring(is_counted=is_whole))]


def _as_objects(placed: Placed, box: Box) -> Placed:
    """Return the part of a volume in `box`, with an id for each connected part if it is a mask."""
    from ..segmentation.components import as_objects  # Other pictures need none of its libraries.

    labels, inner = placed.labels, box.relative_to(placed.box)
    ids = as_objects(labels.volume.crop(inner), labels.ignored)
    return Placed(replace(labels, volume=ids, mask=labels.mask and labels.mask.crop(inner)), box.start)
