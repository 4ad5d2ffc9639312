"""The types, parsers and options that several commands share, so that a setting is spelt alike in all of them."""

from collections.abc import Sequence, Set
from contextlib import suppress
from os import PathLike
from typing import Annotated, Any, Literal, Protocol, TypedDict, runtime_checkable

from .options import Option

# The panels of `--help` that follow a command's own, in this order.
READING, IMPORTED, MACHINE, WORKERS, ZNN = LAST_PANELS = (
    "Where a file does not say",
    "Models from other tools",
    "Machine",
    "Workers (--memory and --threads then apply to each)",
    "ZNN's config files",
)


@runtime_checkable
class Shaped(Protocol):
    """An array of NumPy, Dask, Zarr, h5py or the like, or an open `Volume`."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


@runtime_checkable
class BoxLike(Protocol):
    """A `datasets.box.Box`."""

    @property
    def slices(self) -> Any: ...


PathName = str | PathLike[str]
VolumeLike = PathName | Shaped
Integers = str | Sequence[int] | Shaped
"""Whole numbers, as in "8,64,64", (8, 64, 64) or an array."""


def numbers(given: Any) -> tuple[float, ...]:
    """Parse a number, text with commas, or a sequence, set or array of numbers. Whole numbers stay exact."""
    given = given.tolist() if hasattr(given, "tolist") else given
    parts = given.split(",") if isinstance(given, str) else given if isinstance(given, Sequence | Set) else [given]
    with suppress(TypeError, ValueError):
        if not any(isinstance(part, bool | bytes) for part in (given, *parts)):
            return tuple(int(part) if str(part).strip().lstrip("+-").isdigit() else float(part) for part in parts)
    raise ValueError("numbers with commas between them")


def integers(given: Any) -> tuple[int, ...]:
    """Parse whole numbers, in the spellings that `numbers` takes."""
    with suppress(ValueError):
        if not any(number % 1 for number in numbers(given)):
            return tuple(map(int, numbers(given)))
    raise ValueError("whole numbers with commas between them")


def position(given: Any) -> tuple[int, ...]:
    """Parse a z,y,x position or offset in voxels."""
    with suppress(ValueError):
        if len(found := integers(given)) == 3:
            return found
    raise ValueError("three whole numbers, Z,Y,X")


def sizes(given: Any) -> tuple[int, ...]:
    """Parse a z,y,x shape in voxels."""
    with suppress(ValueError):
        if min(found := position(given)) > 0:
            return found
    raise ValueError("three sizes above 0 as Z,Y,X")


def offsets(given: Any) -> tuple[tuple[int, ...], ...]:
    """Parse the z,y,x offset of each affinity channel. In text, spaces or semicolons separate them."""
    with suppress(TypeError, ValueError):
        parts = given.strip("; ").split(";" if ";" in given else None) if isinstance(given, str) else given
        if found := tuple(map(position, parts)):
            return found
    raise ValueError("three whole numbers, Z,Y,X, for each channel")


def names(given: Any) -> tuple[str, ...]:
    """Parse names, from text with commas or from a sequence."""
    parts = given.split(",") if isinstance(given, str) else given
    if isinstance(parts, Sequence) and all(isinstance(part, str) for part in parts):
        return tuple(part.strip() for part in parts if part.strip())
    raise ValueError("names with commas between them")


def fold_names(given: Any) -> tuple[str, ...]:
    """Parse the folds of a cross-validation, each once: numbers, or the word `all` for nnU-Net's `fold_all`."""
    given = given.tolist() if hasattr(given, "tolist") else given
    parts = given.replace(",", " ").split() if isinstance(given, str) else given
    found = [str(part) for part in (parts if isinstance(parts, Sequence) else [parts])]
    if found and all(part == "all" or part.isdecimal() for part in found):
        return tuple(dict.fromkeys(found))
    raise ValueError("numbers such as 0,1, or all")


def voxel_sides(given: Any) -> str | tuple[float, ...]:
    """Parse a voxel's z,y,x sides in nm. Text may end in a unit, and is left for `datasets.voxel_size` to read."""
    with suppress(ValueError):
        if isinstance(given, str) or len(given := numbers(given)) == 3:
            return given
    raise ValueError("three numbers above 0, Z,Y,X, in nm or as in '0.5,0.2,0.2um'")


def switch(help: str, panel: str | None = None) -> Option:
    """Declare an option that is off unless it is asked for."""
    return Option(help, panel=panel, default=False)


Threads = Annotated[
    int | None, Option("Cores to use. Default: all that this process was given.", "N", MACHINE, least=1)
]
Dtype = Annotated[
    Literal["float32", "float64"] | None, Option("Arithmetic. Default: float32.", panel=MACHINE, default="float32")
]
Algorithm = Annotated[
    Literal["direct", "winograd", "fft"] | None,
    Option("Force one convolution algorithm. Default: the fastest for each layer.", panel=MACHINE),
]
Profile = Annotated[bool, switch("Print where the time went, with FFT statistics.", MACHINE)]
Overwrite = Annotated[bool, switch("Replace an output that exists.")]
DryRun = Annotated[bool, switch("Forecast time, memory and disk, and write nothing.")]
InputShape = Annotated[Integers | None, Option("The network's input size.", "Z,Y,X", parse=sizes)]
Roi = Annotated[
    str | BoxLike | None, Option("Only this box, counted from 0. Ends may be left out.", "Z0:Z1,Y0:Y1,X0:X1")
]
Folds = Annotated[
    int | str | Sequence[int | str] | None,
    Option("The folds of an nnU-Net to average. Default: every numbered one.", "0,1,...", IMPORTED, fold_names),
]
ChosenOutputs = Annotated[
    int | Integers | None,
    Option("The outputs of an .onnx file or a package to keep, counted from 0.", "0,1,...", IMPORTED, integers),
]
Axes = Annotated[str | None, Option("Its axes in stored order, such as zyxc.", "ORDER", READING)]
Channels = Annotated[int | Integers | None, Option("The channels to use, counted from 0.", "C,...", READING, integers)]


class ReadingOptions(TypedDict, total=False):
    """How to read a volume whose file does not say. These are the keywords of `open_volume`."""

    axes: Axes
    voxel_size: Annotated[
        str | Sequence[float] | Shaped | None,
        Option("In nm, or as in 2,0.5,0.5um. It wins over the file's own.", "Z,Y,X", READING, voxel_sides),
    ]
    channels: Channels


class RegionOptions(TypedDict, total=False):
    """The part of a volume to work on."""

    roi: Roi
    mask: Annotated[
        VolumeLike | None, Option("Only where this volume is not 0. It may have a lower resolution.", "VOL")
    ]


class MachineOptions(TypedDict, total=False):
    """How a network runs. None of these changes a result beyond rounding."""

    threads: Threads
    dtype: Dtype
    algorithm: Algorithm


class WorkerOptions(TypedDict, total=False):
    """The cores, memory and workers of a job that runs block by block."""

    threads: Threads
    memory: Annotated[
        str | float | None,
        Option("The most that a process may take, such as 2GB. Default: half the machine's.", "SIZE", MACHINE),
    ]
    workers: Annotated[int | None, Option("Start this many, here or with --slurm.", "N", WORKERS, least=1)]
    scheduler: Annotated[str | None, Option("Use a Dask cluster that exists.", "ADDRESS", WORKERS)]
    slurm: Annotated[str | None, Option("Submit each worker by sbatch, as in '--time=4:00:00'.", "'OPTIONS'", WORKERS)]
