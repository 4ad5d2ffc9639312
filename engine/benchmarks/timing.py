"""The one way that anything here is timed."""

from collections.abc import Callable
from timeit import repeat


def best_seconds(run: Callable[[], object], repeats: int) -> float:
    """The best of several runs, after one that compiles and warms."""
    run()
    return min(repeat(run, number=1, repeat=repeats))
