"""The axes and geometry in OME-Zarr's `multiscales`, in versions 0.1 to 0.6 of the OME-NGFF specification."""

from typing import Any

import numpy as np

from ..geometry import Geometry
from .conventions import axis_letter
from .units import axis_aligned, seconds

_Json = dict[str, Any]


def read_level(multiscale: _Json, path: str) -> tuple[str, Geometry, float | None]:
    """Return the letters of the axes, the geometry and the frame interval in seconds of the level stored at `path`.

    Before version 0.3 the axes were always tczyx, and before 0.4 bare names. Since 0.6 they belong to the named
    coordinate system that a transformation leads to.
    """
    level: _Json = next((each for each in multiscale["datasets"] if each["path"] == path), {})
    steps, further = level.get("coordinateTransformations", []), multiscale.get("coordinateTransformations", [])
    named = world = multiscale.get("axes", "tczyx")
    if systems := {system["name"]: system["axes"] for system in multiscale.get("coordinateSystems", [])}:
        intrinsic = _system(steps[0], "output") if steps else None
        named = world = systems.get(intrinsic, next(iter(systems.values())))
        further = [
            step
            for step in further
            if _system(step, "input") == intrinsic and _system(step, "output") in systems and _flattened([step])
        ][:1]
        world = systems[_system(further[0], "output")] if further else world
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in named]
    letters = "".join(
        axis_letter(axis["type"] if axis.get("type") in ("channel", "time") else axis["name"]) for axis in axes
    )
    flat = _flattened(steps + further) if steps else []
    if not flat or len(world) != len(axes) or any(len(numbers) != len(axes) for _, numbers in flat):
        return letters, Geometry(), None
    scale, shift = np.ones(len(axes)), np.zeros(len(axes))
    for kind, numbers in flat:
        scale, shift = (scale * numbers, shift * numbers) if kind == "scale" else (scale, shift + numbers)
    is_placed = any(kind == "translation" for kind, _ in flat)
    units = [axis.get("unit") if isinstance(axis, dict) else None for axis in world]
    interval = seconds(scale[letters.index("t")], units[letters.index("t")]) if "t" in letters else None
    return letters, axis_aligned(letters, scale.tolist(), units, shift.tolist() if is_placed else None), interval


def _system(step: _Json, end: str) -> str | None:
    """Return the name of the coordinate system at a transformation's "input" or "output"."""
    reference = step.get(end)
    return reference.get("name") if isinstance(reference, dict) else reference


def _flattened(steps: list[_Json]) -> list[tuple[str, list[float]]]:
    """List the scales and translations in the order in which they apply. The list is empty if there is another kind."""
    flat: list[tuple[str, list[float]]] = []
    waiting = steps[::-1]
    while waiting:
        step = waiting.pop()
        if kind := next((kind for kind in ("scale", "translation") if kind in step), None):
            flat.append((kind, step[kind]))
        elif step.get("type") in ("sequence", "identity"):
            waiting += step.get("transformations", [])[::-1]
        else:
            return []
    return flat
