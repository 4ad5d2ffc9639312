"""What the parts of the suite are asked, and what they answer."""

import re
from dataclasses import dataclass
from pathlib import Path

from ...runtime.settings import Settings


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float
    beside: str | None = None  # A peer or a bound,
    other: float | None = None  # and its seconds.

    @property
    def ratio(self) -> float | None:
        """Above 1, znn is the slower."""
        return self.other and self.seconds / self.other


@dataclass(frozen=True)
class Order:
    only: re.Pattern[str]
    repeats: int
    settings: Settings
    folder: Path  # For scratch files.

    def wants(self, name: str) -> bool:
        return bool(self.only.search(name))
