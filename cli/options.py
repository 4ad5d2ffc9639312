"""Options that several commands share."""

from typing import Annotated, Any, Literal

import typer

MACHINE, ZNN, _WORKERS = "Machine", "ZNN's config files", "Workers (--memory and --threads then apply to each)"


def option(panel: str | None, metavar: str | None, text: str, *names: str, **checks: Any) -> Any:
    """An option in a panel of `--help`. Panels appear in the order of their first options."""
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **checks)


Threads = Annotated[int | None, option(MACHINE, "N", "Cores to use. Default: all that this process was given.", min=1)]
Dtype = Annotated[Literal["float32", "float64"] | None, option(MACHINE, None, "Arithmetic. Default: float32.")]
Algorithm = Annotated[
    Literal["direct", "winograd", "fft"] | None,  # Spelt out, since the engine's list would import Numba.
    option(MACHINE, None, "Force one convolution algorithm. Default: the fastest for each layer."),
]
Profile = Annotated[bool, option(MACHINE, None, "Print where the time went, with FFT statistics.", "--profile")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an output that exists.")]
Memory = Annotated[
    str | None, option(MACHINE, "SIZE", "The most that a process may take, such as 2GB. Default: half the machine's.")
]
Roi = Annotated[
    str | None, typer.Option(metavar="Z0:Z1,Y0:Y1,X0:X1", help="Only this box, counted from 0. Ends may be left out.")
]
Mask = Annotated[
    str | None, typer.Option(metavar="VOL", help="Only where this volume is not 0. It may have a lower resolution.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Forecast time, memory and disk, and write nothing.")]
Workers = Annotated[int | None, option(_WORKERS, "N", "Start this many, here or with --slurm.", min=1)]
Scheduler = Annotated[str | None, option(_WORKERS, "ADDRESS", "Use a Dask cluster that exists.")]
Slurm = Annotated[str | None, option(_WORKERS, "'OPTIONS'", "Submit each worker by sbatch, as in '--time=4:00:00'.")]


def numbers(text: str | None, kind: type, flag: str) -> list | None:
    try:
        return None if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise typer.BadParameter(f"give {wanted} with commas between them, not '{text}'.", param_hint=flag) from None


def triple(text: str | None, flag: str) -> tuple[int, int, int] | None:
    """Parse Z,Y,X sizes."""
    match numbers(text, int, flag):
        case None:
            return None
        case [z, y, x] if min(z, y, x) > 0:
            return z, y, x
    raise typer.BadParameter(f"give three sizes above 0 as Z,Y,X, not '{text}'.", param_hint=flag)
