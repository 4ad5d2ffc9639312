"""`znn info`: show what znn sees in a volume, a network or a model."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any

import typer

from ..datasets.box import sizes_text
from ..engine.base.shared_options import ReadingOptions
from .display import printable, show_json, show_table
from .options import Json, with_options


@with_options(ReadingOptions)
def info(
    subject: Annotated[str, typer.Argument(metavar="VOL|NET|MODEL", help="A volume, a network or a trained model.")],
    json: Json = False,
    **options: Any,
) -> None:
    """Show what znn sees in a volume, a network or a model."""
    from ..engine.commands.info import describe

    facts: dict[str, Any] = dict(describe(subject, **options))
    (show_json if json else _show_network if "layers" in facts else _show_volume)(facts)


def _show_volume(facts: dict[str, Any]) -> None:
    from ..datasets.geometry import unit_for

    unit, length = unit_for(facts["spacing"]) if facts["unit"] else ("with no unit", 1)
    depth, kind, count = facts["shape"][1], facts["label_kind"], facts["label_count"]
    labels = {"classes": f"{count} classes: {facts['label_values']}", "instances": f"objects, with {count} ids"}
    lines = {
        "first file": facts.get("file"),
        "time-lapse": "frames" in facts and _time_lapse(facts["frames"], facts["frame_interval"]),
        "dataset": facts["dataset"] and f"/{facts['dataset']}",
        "shape": f"{sizes_text(facts['shape'])} (c,z,y,x), stored as {facts['axes'].replace('?', '1')}",
        "type": facts["dtype"],
        "voxel size": _voxel_size(facts["voxel_size"]) or _partial_spacing(facts["spacing"], unit, length),
        "origin": facts["origin"] and f"{_numbers([each / length for each in facts['origin']])} {unit} (z,y,x)",
        "direction": facts["direction"] and _directions(facts["direction"]),
        **facts["attributes"],
        "as labels": labels.get(kind, "task" not in facts["attributes"] and "no: it looks like an image"),
        "blank sections": _runs(facts["blank_sections"]) or "none",
        "NaN or infinite": facts["not_finite"] and f"{facts['not_finite']:,} voxels",
        "sampled": facts["is_sampled"] and f"from {facts['sections_read']} of {depth} sections",
    }
    _show_lines(lines)
    rows = [
        (channel, *("-" if value is None else f"{value:.6g}" for value in each.values()))
        for channel, each in enumerate(facts["intensities"])
    ]
    show_table(("channel", "min", "max", "mean", "std"), rows)
    if "volumes" in facts:
        print()
        places = [key for key in ("file", "frame") if any(key in each for each in facts["volumes"])]
        rows = [(*(each.get(key, "") for key in places), *_in_brief(each)) for each in facts["volumes"]]
        show_table((*places, "c,z,y,x", "type", "min", "max"), rows)


def _time_lapse(frames: int, interval: float | None) -> str:
    return f"{frames:,} frames, {f'{interval:g} s apart' if interval else 'at an unknown interval'}. Below is the first"


def _in_brief(facts: dict[str, Any]) -> tuple[str, ...]:
    """Return a volume's shape, its type and the range of all its channels."""
    ends = [each[end] for each in facts["intensities"] for end in ("min", "max") if each[end] is not None]
    return sizes_text(facts["shape"]), facts["dtype"], *(f"{end(ends):.6g}" if ends else "-" for end in (min, max))


def _show_network(facts: dict[str, Any]) -> None:
    rows = [
        (
            layer["name"],
            layer["type"],
            ", ".join(layer["inputs"]),
            " ".join(f"{key}={value}".replace(" ", "") for key, value in layer["settings"].items()),
            *(f"{layer[key]:,}" if layer[key] else "" for key in ("channels", "parameters", "multiply_adds")),
        )
        for layer in facts["layers"]
    ]
    show_table(("layer", "type", "from", "settings", "channels", "parameters", "multiply-adds"), rows)
    print()
    model = facts.get("model", {})
    tiling = (
        "blended patches" if facts["patch_statistics"] or model.get("fixed_size") or model.get("window") else "exact"
    )
    lines = {
        **{key: ", ".join(f"{name} ({n})" for name, n in facts[key].items()) for key in ("inputs", "outputs")},
        **{key: f"{sizes_text(facts[key])} (z,y,x)" for key in ("field_of_view", "stride", "smallest_input")},
        "padded": "yes" if facts["padded"] else "no",
        "tiling": "whole sections, in order" if facts["recurrent"] else tiling,
        "parameters": f"{facts['parameters']:,}",
        "cost": f"{facts['multiply_adds']:,} multiply-adds a voxel",
    }
    in_steps = dict.fromkeys(("before", "after", "window", "folds", "previous"))
    _show_lines(lines | model | in_steps | {"voxel_size": _voxel_size(model.get("voxel_size"))})
    if any(map(model.get, ("before", "after", "window"))):
        print("steps")
        for name, settings in _steps(model):
            print(printable(f"  {name:<16} {settings}".rstrip()))
        print()


def _steps(model: dict[str, Any]) -> list[tuple[str, str]]:
    """Return a row for all that a model does to a volume, in order, from the first stage of a cascade on."""
    earlier = model["previous"] and [*_steps(model["previous"]), ("(next stage)", "")]
    network = {"type": "network", "folds": model["folds"], "patch": model["patch"], **(model["window"] or {})}
    return (earlier or []) + [
        (step["type"], _text({key: value for key, value in step.items() if key != "type" and _is_set(value)}))
        for step in (*model["before"], network, *model["after"])
    ]


def _is_set(value: Any) -> bool:
    return value is not None and value is not False and value != ()


def _show_lines(lines: dict[str, Any]) -> None:
    for name, value in lines.items():
        if value:
            print(printable(f"{name.replace('_', ' '):<16} {_text(value)}"))
    print()


def _voxel_size(sizes: Sequence[float] | None) -> str | None:
    from ..datasets.geometry import voxel_text

    return f"{voxel_text(sizes)} (z,y,x)" if sizes else None


def _partial_spacing(spacing: Sequence[float | None], unit: str, length: float) -> str:
    sides = "×".join(f"{side / length:.7g}" if side else "?" for side in spacing)
    return f"unknown; the file has {sides} {unit} (z,y,x)" if any(spacing) else "unknown"


def _directions(vectors: Sequence[Sequence[float]]) -> str:
    return "; ".join(f"{axis} along {_numbers(vector, 4)}" for axis, vector in zip("zyx", vectors, strict=True))


def _numbers(values: Sequence[float], decimals: int = 6) -> str:
    return ", ".join(f"{round(value, decimals) + 0:.10g}" for value in values)


def _text(value: Any, is_nested: bool = False) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{key.replace('_', ' ')} {_text(each, True)}" for key, each in value.items())
    elif isinstance(value, list | tuple):
        text = ", ".join(_text(each, True) for each in value)
    else:
        return f"{value:.5g}" if isinstance(value, float) else str(value)
    return f"({text})" if is_nested and len(value) != 1 else text


def _runs(numbers: list[int]) -> str:
    """Abbreviate consecutive numbers, as in 3, 7-9."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
