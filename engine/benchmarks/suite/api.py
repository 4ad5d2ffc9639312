"""Running the suite."""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from ...errors import InputError, suggest
from ...runtime.settings import Settings
from .commands import time_commands
from .formats import time_formats
from .layers import time_layers
from .rows import Order, Timing

PARTS = {"layers": time_layers, "commands": time_commands, "formats": time_formats}


def bench_suite(
    parts: Sequence[str] = (), only: str | None = None, repeats: int = 5, settings: Settings | None = None
) -> list[Timing]:
    """Time the rows of these parts, or of all, whose names hold a match of the regular expression `only`."""
    for part in parts:
        if part not in PARTS:
            raise InputError(f"'{part}' is no part of the suite. {suggest(part, PARTS)}")
    try:
        pattern = re.compile(only or "")
    except re.error as error:
        raise InputError(f"'{only}' is no regular expression: {error}. Try one such as 'conv.*large'.") from error
    with TemporaryDirectory(prefix="znn-bench-") as folder:
        order = Order(pattern, repeats, settings or Settings(), Path(folder))
        timings = [timing for part in parts or PARTS for timing in PARTS[part](order)]
    if not timings:
        raise InputError(f"No row's name matches '{only}'. They are such as layers/conv/strided/large/backward.")
    return timings
