"""The results of a series: one for each file, in which a time-lapse keeps its time axis."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from ...engine.base.progress import log
from ...engine.base.shared_options import PathName
from ..series import Member, SeriesFile, map_members
from ..volume import Volume
from .naming import name_outputs
from .protection import Inputs
from .timelapse import VolumeJob, write_frames


def each_output(
    files: Sequence[SeriesFile], out: PathName, inputs_of: Callable[[Member], Iterable[Volume | Path]]
) -> Iterator[tuple[str, SeriesFile]]:
    """Yield the address of each output with its input, once all have been checked.

    `inputs_of` opens all that a volume's result is made from. So a bad file shows before the work on the others, and
    no output can replace the input of another.
    """
    outputs = name_outputs(files, out)
    if len(outputs) > 1:
        inputs = Inputs(each for file in outputs.values() for each in inputs_of(file.members(is_quiet=True)[0]))
        for output in outputs:
            inputs.protect_from(output)
    for number, (output, file) in enumerate(outputs.items(), 1):
        if len(outputs) > 1:
            log.info(f"Volume {number} of {len(outputs)}: {file.source}")
        yield output, file


def produce(
    file: SeriesFile, out: PathName | None, job_for: Callable[[Member], VolumeJob], overwrite: bool
) -> np.ndarray | None:
    """Run the job for a file's volume or for each of its frames. Write the result, or return it with time first."""
    members = file.members()
    if not members[0].time:
        return job_for(members[0]).run(out, overwrite)
    if out is not None:
        write_frames(out, members, file.axes, job_for, overwrite)
        return None
    return np.stack(map_members(lambda member: cast(np.ndarray, job_for(member).run(None, overwrite)), members))
