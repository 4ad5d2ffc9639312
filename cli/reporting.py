"""Shows the engine's messages and progress on stderr while a command runs."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from ..engine.base.progress import log
from .display import printable

LINE_EVERY = 10.0  # Seconds between lines of progress when stderr is a log.


class _Detail(TimeRemainingColumn):
    """What a task says of itself, such as its own estimate of the time left. If it says nothing, ours."""

    def render(self, task: Task) -> Text:
        return Text(task.fields["detail"]) if task.fields["detail"] else super().render(task)


class _Reporter(logging.Handler):
    """Shows the engine's log. Progress becomes bars on a terminal, and a line now and then elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True)
        columns = (TextColumn("{task.description}", markup=False), BarColumn(20), TaskProgressColumn(), _Detail())
        self.bars = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=2, redirect_stdout=False
        )
        self.tasks: dict[str, TaskID] = {}
        self.shown: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            name, done, total, detail = progress
            (self.bar if self.console.is_terminal else self.line)(printable(name), done, total, printable(detail))
        elif record.levelno >= logging.INFO:
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            self.console.print(Text.assemble((prefix, "yellow"), printable(record.getMessage())), soft_wrap=True)

    def bar(self, name: str, done: float, total: float | None, detail: str) -> None:
        if name not in self.tasks:
            self.tasks[name] = self.bars.add_task(name, total=total, detail=detail)
            self.bars.start()
        self.bars.update(self.tasks[name], completed=done, total=total, detail=detail)
        if total is not None and done >= total:
            self.bars.remove_task(self.tasks.pop(name))
        if not self.tasks:
            self.bars.stop()

    def line(self, name: str, done: float, total: float | None, detail: str) -> None:
        now = time.monotonic()
        if total is not None and done >= total:
            self.shown.pop(name, None)
            return
        if now - self.shown.setdefault(name, now - LINE_EVERY + 1) >= LINE_EVERY:
            self.shown[name] = now
            share = f": {done / total:.0%}" if total else ""
            self.console.print(Text(f"{name}{share} {detail}".rstrip()), soft_wrap=True)


@contextmanager
def reporting() -> Iterator[None]:
    reporter, level = _Reporter(), log.level
    log.addHandler(reporter)
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        if reporter.tasks:
            reporter.bars.stop()
        log.removeHandler(reporter)
        log.setLevel(level)
