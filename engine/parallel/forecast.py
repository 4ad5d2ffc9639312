"""What a dry run says of a command that works block by block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ...datasets.box import Triple
from ...datasets.output import Inputs, disk_needed
from ...datasets.output.timelapse import VolumeJob
from ...datasets.series import Member, SeriesFile

WRITTEN_A_SECOND = 5e8  # Bytes. A dry run writes nothing, so this is assumed.
_Job = TypeVar("_Job", bound=VolumeJob)


@dataclass(frozen=True)
class Forecast:
    """The time, memory and disk that a command would need to write `output`."""

    output: str
    block: Triple  # The z,y,x shape of a block, in voxels.
    blocks: int
    seconds: float  # For all blocks, finished or not.
    memory: int  # Bytes at the peak, in each process.
    disk: int  # Bytes at the peak, if nothing compresses.
    free: int  # Bytes that are free on the output's disk.


def forecast_file(
    file: SeriesFile, out: str | None, job_for: Callable[[Member], _Job], estimate: Callable[[_Job], Forecast]
) -> Forecast:
    """Return the `estimate` for a file's volume. For a time-lapse, every frame is taken to be like the first."""
    first = file.members()[0]
    job = job_for(first)
    if out:
        Inputs(job.inputs).protect_from(out)
    one = estimate(job)
    if not first.time:
        return one
    frames, disk = first.time.frames, disk_needed(out, replace(job.layout, time=first.time))[0] if out else 0
    seconds = one.seconds * frames + disk / 2 / WRITTEN_A_SECOND  # Joining the frames writes them once more.
    return replace(one, blocks=one.blocks * frames, seconds=seconds, disk=disk)


def total(forecasts: Sequence[Forecast], out: object) -> Forecast:
    """Return the forecast for writing several results to `out`, one after another."""
    if len(forecasts) == 1:
        return forecasts[0]
    sums: dict[str, Any] = {
        name: sum(getattr(each, name) for each in forecasts) for name in ("blocks", "seconds", "disk")
    }
    return replace(max(forecasts, key=lambda each: each.memory), output=str(out), **sums)
