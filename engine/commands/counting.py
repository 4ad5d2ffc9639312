"""What `evaluate` and `show` do with points."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...datasets.box import Box
from ...datasets.formats.units import nanometres
from ...datasets.labels import Labels
from ...datasets.placement.masks import both
from ...datasets.points.drawing import Balls
from ...datasets.points.placing import open_points
from ...datasets.points.tables import are_points
from ...datasets.points.width import SIGMAS_IN_RADIUS, measure_sigma
from ...datasets.predictions import computed_region, recorded_mask
from ...datasets.selection import open_mask, region_of
from ...datasets.volume import Volume, open_volume
from ..base.options import Chosen
from ..errors import InputError
from ..metrics.instances import matching_scores
from ..metrics.points import match_points
from ..metrics.scores import Evaluation
from ..parallel.executor import Executor
from ..pictures.canvas import Canvas, CutVoxels
from ..pictures.colours import category_colours, rgb
from ..pictures.cuts import Cut, Placed
from ..pictures.figure import Column
from ..tasks.points import TASK
from .options import EvaluateOptions
from .peak_search import PeakSearch

_COLOURS = rgb("#ff9f00", "#00c08b", "#f040c0", "#2f8fff")  # Any point, and one that is matched, false or missed.
_OPACITY = 0.25
_ANYWHERE = Box.of((1 << 40,) * 3)


def score_points(prediction: Any, truth: Any, given: Mapping[str, Any]) -> Evaluation:
    """Match the peaks of a heat map, or the points of a table, with the true points. `given` are the user's options.

    Only points within the region and the masks count. A found point without a partner is forgiven if it is near a true
    one beyond them.
    """
    chosen = Chosen(EvaluateOptions, given)
    if not are_points(truth):
        raise InputError("The truth must be a table of points. `znn measure` makes one of the centres of objects.")
    for name in ("classes", "membrane", "offset", "ignore", *["threshold"] * are_points(prediction)):
        if given.get(name) not in (None, ()):
            raise InputError(f"--{name} does not apply to a table of points. Leave it out.")
    heat = None if are_points(prediction) else open_volume(prediction, chosen.axes, channels=chosen.channels)
    if heat and heat.attributes.get("task") == "instances":
        raise InputError(f"{heat.name} holds objects. Score the table of their centres that `znn measure` makes.")
    image = heat if chosen.image is None else open_volume(chosen.image, None if heat else chosen.axes)
    if heat and image and heat.box != image.box:
        raise InputError(f"{heat.name} and {image.name} differ in shape. Give the --image that was predicted.")
    true = open_points(truth, image)
    region, mask = region_of(chosen.roi, image.box if image else _ANYWHERE), None
    if chosen.mask is not None:
        if not image:
            raise InputError("To place --mask among tables of points, give the --image that they belong to.")
        mask = open_mask(open_volume(chosen.mask, chosen.truth_axes, expected_channels=1), image.box, image.geometry)
    if heat:
        settings = TASK.postprocess(heat, {"threshold": chosen.threshold} if chosen.threshold is not None else {})
        found, sigma = PeakSearch(heat, None, settings, Executor()).peaks()[:, :3], settings.sigma
        made_with, region = recorded_mask(heat, is_needed=mask is None), region.intersect(computed_region(heat))
        mask = both(mask, made_with and open_mask(made_with, heat.box, heat.geometry))
    else:
        found, sigma = open_points(prediction, image), None
    if chosen.distance is not None:
        distance = _distance(chosen.distance, image)
    elif image:
        distance = np.multiply(sigma or _sigma(image, true, found), SIGMAS_IN_RADIUS)
    else:
        raise InputError("Give the --distance within which points match, or the --image to measure their radius in.")
    is_known = _is_within(true, region, mask)
    found = found[_is_within(found, region, mask)]
    is_matched = match_points(found, true[is_known], distance) >= 0
    forgiven = int((match_points(found[~is_matched], true[~is_known], distance) >= 0).sum())
    scores = matching_scores(int(is_known.sum()), len(found) - forgiven, int(is_matched.sum()))
    return {"task": "points", **scores, "distance_voxels": distance.round(6).tolist()}


def _sigma(image: Volume, *choices: np.ndarray) -> Sequence[float]:
    """Measure the sigma at the first of these sets of points that is not empty."""
    return next((measure_sigma([(image, points)]) for points in choices if len(points)), (1, 1, 1))


def _distance(given: Any, image: Volume | None) -> np.ndarray:
    """Return the z,y,x radii in voxels for three such numbers, or for one length in pixel widths or with a unit."""
    text = given.strip() if isinstance(given, str) else ",".join(map(str, np.ravel(given)))
    digits = text.rstrip("µμ abcdefghijklmnopqrstuvwxyz")
    unit, geometry = text[len(digits) :].strip(), image.geometry if image else None
    sides = np.ones(3)
    if geometry and all(geometry.spacing[1:]):
        sides = np.array([side or geometry.sides[2] for side in geometry.spacing])
    try:
        radii, length = np.array(digits.split(","), float), nanometres(1, unit) if unit else sides[2]
        if not length or len(radii) not in (1, 3) or not (radii > 0).all() or not np.isfinite(radii).all():
            raise ValueError
    except ValueError:
        raise InputError(f"--distance takes pixels as 6, a length as 2um, or Z,Y,X in voxels, not '{text}'.") from None
    if unit and not (geometry and geometry.has_unit and all(geometry.spacing[1:])):
        raise InputError(f"--distance {text} needs a voxel size. Give an --image that has one, or voxels as Z,Y,X.")
    return radii if len(radii) == 3 and not unit else radii * length / sides


def _is_within(points: np.ndarray, region: Box, mask: Volume | None) -> np.ndarray:
    """Tell which points lie in a region, and where a mask is set."""
    voxels = np.rint(points).astype(int)
    is_within = ((voxels >= region.start) & (voxels < region.stop)).all(axis=1)
    if mask:
        rows = np.flatnonzero(is_within)
        is_within[rows] = [each.any() for each in mask.read_each(Box.of((1, 1, 1), voxels[row]) for row in rows)]
    return is_within


def point_columns(
    canvas: Canvas, cuts: Sequence[Cut], image: Volume, result: Any, truth: Any, opacity: float
) -> list[Column]:
    """Draw a ring round each point, as wide as the distance of a match. With a truth, draw that and the mistakes."""
    found, true = open_points(result, image), np.zeros((0, 3)) if truth is None else open_points(truth, image)
    distance = np.multiply(_sigma(image, true, found), SIGMAS_IN_RADIUS)

    def column(title: str, kinds: Mapping[str, np.ndarray], colours: np.ndarray) -> Column:
        balls = Balls(np.concatenate(list(kinds.values())), distance.tolist())
        categories = np.repeat(np.arange(len(kinds) + 1), [1, *map(len, kinds.values())])
        ids = balls.volume(balls.ids, title, image)
        planes = CutVoxels.read(Placed(Labels(ids)), cuts)
        planes = replace(planes, values=[np.concatenate([categories[each], each]) for each in planes.values])
        names = [f"{name} ({len(points):,})" for name, points in kinds.items()]
        colouring = category_colours(colours, [_OPACITY] * len(kinds), names)
        return canvas.overlaid(title, planes, colouring, strength=opacity)

    if truth is None:
        return [column("", {"points": found}, _COLOURS[:1])]
    partners = match_points(found, true, distance)
    is_matched = partners >= 0
    kinds = {"matched": found[is_matched], "false": found[~is_matched]}
    kinds["missed"] = np.delete(true, partners[is_matched], axis=0)
    return [
        column("Truth", {"points": true}, _COLOURS[:1]),
        column("Result", {"points": found}, _COLOURS[:1]),
        column("Mistakes", kinds, _COLOURS[1:]),
    ]
