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
Memory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The most that a process may take, such as 2GB. Default: half of the machine's."),
]
Roi = Annotated[
    str | None, typer.Option(metavar="Z0:Z1,Y0:Y1,X0:X1", help="Only this box, in voxels. Ends may be left out.")
]
Mask = Annotated[
    str | None, typer.Option(metavar="VOL", help="Only where this volume is not 0. It may have a lower resolution.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Forecast time, memory and disk, and write nothing.")]

_CLUSTER = "Workers (--memory and --threads then apply to each)"
Workers = Annotated[
    int | None, typer.Option(min=1, help="Start this many, here or with --slurm.", rich_help_panel=_CLUSTER)
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use a Dask cluster that exists.", rich_help_panel=_CLUSTER)
]
Slurm = Annotated[
    str | None,
    typer.Option(
        metavar="'SBATCH OPTIONS'",
        help="Submit each worker as a job, as in '--time=4:00:00'.",
        rich_help_panel=_CLUSTER,
    ),
]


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
