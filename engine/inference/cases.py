"""Folders of nnU-Net's cases, among the files that are to be predicted."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ...datasets.cases import case_name, cases_in, without_later_channels
from ...datasets.series import SeriesFile
from ...datasets.volume import Volume
from ..networks.model import Model
from ..networks.steps import Resample


def takes_cases(model: Model) -> bool:
    """Tell whether a model's inputs may be named `CASE_0000`: nnU-Net's models and their offspring, which resample."""
    return any(isinstance(step, Resample) for step in model.before)


def as_cases(files: Sequence[SeriesFile], open_case: Callable[[str], Volume]) -> list[SeriesFile]:
    """Replace each folder by its cases, and leave out the files that hold a case's later channels."""
    folders = {file.source: cases_in(file.source, open_case) for file in files}
    kept = set(without_later_channels(list(folders), open_case))
    return [
        replace(file, source=source, name=source if folders[file.source] else file.name, stem=case_name(Path(source)))
        for file in files
        if file.source in kept
        for source in folders[file.source] or [file.source]
    ]
