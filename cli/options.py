"""Options that several commands share."""

from typing import Annotated, Literal

import typer

Threads = Annotated[int | None, typer.Option(min=1, help="Cores to use. Default: all that this process was given.")]
Dtype = Annotated[Literal["float32", "float64"] | None, typer.Option(help="Arithmetic. Default: float32.")]
Algorithm = Annotated[
    Literal["direct", "winograd", "fft"] | None,
    typer.Option(help="Force one convolution algorithm. Default: the fastest for each layer."),
]
Profile = Annotated[bool, typer.Option("--profile", help="Print where the time went, with FFT statistics.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an output that exists.")]


def triple(text: str | None, option: str) -> tuple[int, int, int] | None:
    """Parse the Z,Y,X sizes of an option."""
    if text is None:
        return None
    try:
        z, y, x = (int(part) for part in text.split(","))
        if min(z, y, x) > 0:
            return z, y, x
    except ValueError:
        pass
    raise typer.BadParameter(f"give three sizes above 0 as Z,Y,X, not '{text}'.", param_hint=option)
