"""`znn segment`: turns a prediction into object ids."""

from typing import Annotated, Any

import typer

from ..engine.base.shared_options import DryRun
from ..engine.commands.options import SegmentOptions
from .forecast import show_forecasts
from .options import with_options


@with_options(SegmentOptions)
def segment(
    predictions: Annotated[
        list[str],
        typer.Argument(metavar="PREDICTION...", help="Affinities, probabilities, distances or a heat map, or labels."),
    ],
    out: Annotated[
        str,
        typer.Argument(
            metavar="OUT",
            help="The ids, in a format of znn infer's, or points as .csv. For many, a folder or 'NAME*'.",
        ),
    ],
    dry_run: DryRun = False,
    **options: Any,
) -> None:
    """Turn a prediction into separate objects, or points. The same command again resumes its work."""
    from ..engine.commands import segment as api

    if dry_run:
        show_forecasts([api.segment(predictions, out, dry_run=True, **options)])
    else:
        api.segment(predictions, out, **options)
