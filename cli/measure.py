"""`znn measure`: a table of objects or classes."""

from typing import Annotated, Any

import typer

from ..engine.commands.options import MeasureOptions
from .display import show_json, show_table
from .options import Json, with_options

_MOST_SHOWN = 200  # Rows of the summary. A longer one shows its start and its end.


@with_options(MeasureOptions)
def measure(
    objects: Annotated[
        list[str],
        typer.Argument(metavar="OBJECTS...", help="Object ids, a mask, a class map or class probabilities."),
    ],
    out: Annotated[str, typer.Argument(metavar="OUT.csv", help="The table, with a row for each object or class.")],
    json: Json = False,
    **options: Any,
) -> None:
    """Count objects, and tabulate their volume, surface, shape, position and intensity."""
    from ..engine.commands import measure as api

    table = api.measure(objects, out, **options)
    if json:
        show_json({"rows": len(table["voxels"]), "summary": table.summary})
        return
    summary = _in_readable_units(table.summary)
    rows = [[*map(_text, row.values())] for row in summary]
    if rows:
        names = [_heading(name) for name in summary[0]]
        if len(rows) > _MOST_SHOWN:
            rows[_MOST_SHOWN // 2 : -_MOST_SHOWN // 2] = [["..."]]
        if "id" in table and len(rows) == 1:
            show_table([names[0], rows[0][0]], zip(names[1:], rows[0][1:], strict=True))
        else:
            show_table(names, rows)


def _in_readable_units(summary: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turn µm into mm in sizes such as those of organs, which come to 10 mm³ or 10 mm² or more."""
    for column, factor in ("volume_um3", 1e9), ("area_um2", 1e6):
        if any(row.get(column, 0) >= 10 * factor for row in summary):
            return [
                {
                    name.replace("_um", "_mm"): value and value / factor if name.endswith(column) else value
                    for name, value in row.items()
                }
                for row in summary
            ]
    return summary


def _heading(name: str) -> str:
    return (
        name.replace("time_s", "time, s")
        .replace("_um3", ", µm³")
        .replace("_um2", ", µm²")
        .replace("_mm3", ", mm³")
        .replace("_mm2", ", mm²")
        .replace("_", " ")
        .capitalize()
    )


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return "n/a" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
