"""`segment`: turns a prediction into object ids, by the post-processing of its task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np

from ...datasets.edges import NEAREST
from ...datasets.frames import FRAME
from ...datasets.output.many import each_output, produce
from ...datasets.output.naming import is_one_file
from ...datasets.predictions import recorded_mask, within
from ...datasets.series import Member, Partner, series_files
from ...datasets.volume import Volume, open_volume
from ..base.options import Chosen, checked
from ..base.shared_options import PathName, VolumeLike
from ..errors import InputError
from ..metrics.meaning import holds_labels, without_strays
from ..networks.loading import load_model
from ..parallel import open_executor
from ..parallel.executor import Executor
from ..parallel.forecast import Forecast, forecast_file, total
from ..segmentation.job import Segmentation
from ..segmentation.peaks import PeakSettings
from ..tasks import find_task, get_task
from ..tasks.common.foreign import labels_as_channels, task_of
from .options import SegmentOptions

if TYPE_CHECKING:
    from .peak_search import PeakSearch

Predictions = VolumeLike | Sequence[PathName]


@overload
def segment(
    prediction: VolumeLike, out: None = None, *, dry_run: Literal[False] = False, **options: Unpack[SegmentOptions]
) -> np.ndarray: ...
@overload
def segment(
    prediction: Predictions, out: PathName, *, dry_run: Literal[False] = False, **options: Unpack[SegmentOptions]
) -> None: ...
@overload
def segment(
    prediction: Predictions, out: PathName | None = None, *, dry_run: Literal[True], **options: Unpack[SegmentOptions]
) -> Forecast: ...
@overload
def segment(
    prediction: Predictions, out: PathName | None = None, *, dry_run: bool = False, **options: Unpack[SegmentOptions]
) -> np.ndarray | Forecast | None: ...
@checked
def segment(
    prediction: Predictions, out: PathName | None = None, *, dry_run: bool = False, **options: Unpack[SegmentOptions]
) -> np.ndarray | Forecast | None:
    """Turn a prediction, or a volume of labels, into z,y,x object ids. Return them, or write them to `out`.

    The keywords are the flags of `znn segment`, with `only` for `--class`. A setting that is not given comes from the
    prediction's attributes, which hold those that did best in validation. An array has none, so name the `model` that
    predicted it. The same call again resumes an unfinished `out`. With `dry_run`, it only returns a `Forecast`.

    A heat map gives its peaks: a row of z,y,x for each, a table if `out` ends in `.csv`, or else a ball round each.

    A time-lapse gives t,z,y,x ids. For a pattern, a folder or a list of files, `out` is a folder or has a `*`.
    """
    chosen = Chosen(SegmentOptions, options)
    if chosen.model is not None:
        chosen = Chosen(given=vars(chosen) | {"model": load_model(chosen.model)})
    partners = {"--mask": Partner(chosen.mask, may_be_shared=True)}
    files = series_files(prediction, partners, chosen.axes, folders_are_stacks=is_one_file(out))
    if out is None and len(files) > 1:
        raise InputError(f"There are {len(files)} volumes to segment. Give `out`: a folder, or a name with a * in it.")
    outputs = each_output(files, out, lambda member: [_opened(member.source, chosen)]) if out else [(None, files[0])]
    with open_executor(chosen) as executor:
        job_for = partial(_job, chosen, options, executor)
        if dry_run:
            return total([forecast_file(file, to, job_for, methodcaller("forecast", to)) for to, file in outputs], out)
        results = [produce(file, to, job_for, chosen.overwrite) for to, file in outputs]
    return results[0]


def _job(chosen: Chosen, given: Mapping[str, Any], executor: Executor, member: Member) -> "Segmentation | PeakSearch":
    """Plan the work on one volume. `given` holds only the options that the user gave."""
    volume, mask = _open_prediction(member.source, chosen), member.partners["--mask"]
    mask = recorded_mask(volume, is_needed=False) if mask is None else mask
    task = get_task(chosen.task) if chosen.task else task_of(volume, chosen.offsets)
    settings = task.postprocess(volume, given)
    if not isinstance(settings, PeakSettings):
        return Segmentation(volume, mask, settings, executor)
    if member.time:
        raise InputError(f"Points are found frame by frame. Give the heat map as 'FILE{FRAME}*', and OUT as '*.csv'.")
    from .peak_search import PeakSearch  # Other tasks need none of its libraries.

    return PeakSearch(volume, mask, settings, executor)


def _opened(source: VolumeLike, chosen: Chosen) -> Volume:
    return open_volume(source, chosen.axes, chosen.voxel_size, chosen.channels, len(chosen.offsets or NEAREST))


def _open_prediction(source: VolumeLike, chosen: Chosen) -> Volume:
    """Open what is to be segmented, with what the model knows among its attributes, and labels as one-hot channels."""
    volume, model = within(_opened(source, chosen), chosen.roi), chosen.model
    if model is not None:  # Its settings win, but only the volume knows which channels were selected.
        meaning = {"task": model.task, "classes": model.classes, "offsets": model.offsets}
        meaning = {name: value for name, value in meaning.items() if value is not None}
        volume = replace(volume, attributes={**meaning, **volume.attributes, **model.segmentation})
    task = find_task(volume.attributes.get("task"))
    if not holds_labels(volume, set(), chosen.threshold, is_predicted=bool(task and task.makes_objects)):
        return volume
    if chosen.threshold is not None:
        raise InputError(f"--threshold does not apply to the labels in {volume.name}. Leave it out.")
    return labels_as_channels(without_strays(volume))
