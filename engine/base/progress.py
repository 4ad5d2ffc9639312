"""How long work reports on itself. The engine only logs; the command line decides what is shown."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")
log = logging.getLogger("znn")


def advance(task: str, done: float, total: float | None, detail: str = "") -> None:
    """Report that `done` of `total` units of `task` are finished. A task ends when `done` reaches `total`."""
    log.debug("%s: %s of %s %s", task, done, total, detail, extra={"progress": (task, done, total, detail)})


@contextmanager
def filtered(keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Pass on only the records that `keep` accepts. The innermost of several such blocks sees a record first."""
    log.filters.insert(0, keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


def with_notes_once(tasks: Sequence[tuple[str, Callable[[], Result]]]) -> list[Result]:
    """Do the work on each named file. A note that only repeats another file's is left out, and counted at the end."""
    results: list[Result] = []
    said: set[str] = set()
    repeats = 0

    def is_new(record: logging.LogRecord) -> bool:
        nonlocal repeats
        name = tasks[len(results)][0]
        if record.levelno != logging.INFO or not name:
            return True
        note = record.getMessage().replace(name, "")
        repeats += (is_repeat := note in said)
        said.add(note)
        return not is_repeat

    with filtered(is_new):
        for _, work in tasks:
            results.append(work())
    if repeats:
        log.info(f"Left out {repeats:,} note(s) that say the same of other files.")
    return results
