"""`znn export`: write a model as ONNX, or as a bioimage.io package."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..engine.base.shared_options import Overwrite
from ..engine.commands.export_options import PackageOptions
from .options import with_options


@with_options(PackageOptions)
def export(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A run folder, or any other model that znn infer takes.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The .onnx file, or the .zip of a bioimage.io package.")],
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Write a model as ONNX or a bioimage.io package, to run it on a GPU or in another tool."""
    from ..engine.commands import export as exporting

    exporting.export(model, out, overwrite, **options)
