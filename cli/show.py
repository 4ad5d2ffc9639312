"""`znn show`: a picture of an image and a result."""

from typing import Annotated, Any

import typer

from ..engine.commands.options import ShowOptions
from .options import with_options


@with_options(ShowOptions)
def show(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="The volume to draw.")],
    out: Annotated[str, typer.Option(metavar="PICTURE.png", help="Where to save the picture.")],
    result: Annotated[
        str | None, typer.Argument(metavar="[RESULT]", help="Probabilities, classes, objects or points to lay over it.")
    ] = None,
    **options: Any,
) -> None:
    """Draw sections of an image, with a result and its mistakes laid over them."""
    from ..engine.commands import show as api

    api.show(image, result, out, **options)
