"""One run of the suite, and the rows that it measures."""

import logging
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.progress import advance, filtered
from ...runtime.settings import Settings
from ..baselines.timing import best_seconds

PATIENCE = 0.1  # Seconds for each repeat: a row that is slower than this gets fewer runs.
Figures = tuple[float, str | None, float | None]  # A `Timing` without its name.


@dataclass(frozen=True)
class Timing:
    """One row of the suite: the seconds that znn takes, and those of what it is compared with."""

    name: str
    seconds: float
    beside: str | None = None  # The name of another library, or of a lower bound.
    other: float | None = None  # The seconds of that.

    @property
    def ratio(self) -> float | None:
        """The time of znn divided by the other. Above 1, znn is the slower."""
        return self.other and self.seconds / self.other


@dataclass(frozen=True)
class Order:
    """One run of the suite: which rows to time, how often, and where."""

    only: re.Pattern[str]
    repeats: int
    options: Mapping[str, Any]  # The `MachineOptions` that were given.
    folder: Path  # For scratch files.

    @property
    def settings(self) -> Settings:
        return Settings(**self.options)

    def wants(self, name: str) -> bool:
        """Tell whether the row of this name is to be timed."""
        return bool(self.only.search(name))

    def best(self, run: Callable[[], object]) -> float:
        """Return the seconds of the fastest of several warm calls."""
        return best_seconds(run, self.repeats, PATIENCE * self.repeats)

    def fresh(self, name: str) -> Path:
        """Return a path for a result, in a folder that has just been emptied."""
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        (self.folder / "out").mkdir()
        return self.folder / "out" / name

    def time(self, part: str, rows: Mapping[str, Callable[[], Figures]]) -> list[Timing]:
        """Measure the rows that are wanted, without the messages of what is timed."""
        wanted = {name: row for key, row in rows.items() if self.wants(name := f"{part}/{key}")}
        timings = []
        for done, (name, row) in enumerate(wanted.items()):
            advance(f"Timing {part}", done, len(wanted), name)
            with filtered(_is_error):
                timings.append(Timing(name, *row()))
        advance(f"Timing {part}", len(wanted), len(wanted))
        return timings


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
